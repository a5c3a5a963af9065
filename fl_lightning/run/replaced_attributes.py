"""Of what a callback assigns to the module's attributes, clients get only numbers, flags and strings."""

import dis
import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn
from torchmetrics import Metric

from fl_common.attributes import Attributes
from fl_common.errors import UserError
from fl_common.lightning_internals import LIGHTNINGS_OWN
from fl_common.torch_internals import has_forward_pre_hooks
from fl_lightning.core.working_model import WorkingModel

CURE = (
    "Callbacks run on the server, and clients would keep the old value. Assign a number, a bool or a string, or copy "
    "the value into a parameter or a persistent buffer. If clients do not need the value, store it on the callback."
)


def check_clients_miss_nothing(callback: str, before: Attributes, working: WorkingModel) -> None:
    """`before` is the module as it was before the callback's hook ran."""
    layers = {id(vars(layer)): layer for layer in working.module.modules()}
    on_layers = [(path, name, owner) for path, name, owner in before.added() if _holds_attributes(path, owner, layers)]
    for path, name, owner in (*before.replaced(), *on_layers):
        layer, value = layers.get(id(owner)), owner[name]
        if name in LIGHTNINGS_OWN or (layer is not None and _is_computed_by(layer, name)):
            continue
        if not _is_emptied(value, f"{path}/{name}", working):
            attribute = _dotted(f"{path}/{name}")
            raise UserError(f"{callback} assigns a {type(value).__name__} to the module's {attribute}. {CURE}")
    metrics = tuple(f"{name}." for name, layer in working.module.named_modules() if isinstance(layer, Metric))
    for path, value in before.edited().items():
        if not _dotted(path).startswith(metrics) and not _is_emptied(value, path, working):
            raise UserError(f"{callback} changes the module's {_dotted(path)}. {CURE}")


def _holds_attributes(path: str, owner: dict[Any, Any], layers: Mapping[int, nn.Module]) -> bool:
    """And not, for example, a layer's hooks."""
    return id(owner) in layers or path.endswith("/_modules")


def _is_emptied(value: Any, path: str, working: WorkingModel) -> bool:
    """As a list of a validation's outputs, which clients get empty anyway."""
    return isinstance(value, list | dict | set) and not value and working.fresh.was_empty(path)


def _dotted(path: str) -> str:
    return ".".join(part for part in path.split("/") if part not in ("", "_modules", "_buffers"))


def _is_computed_by(layer: nn.Module, name: str) -> bool:
    """A callback that only runs the model or reads a metric replaces such values: a cache, or a weight that a hook
    derives, as under pruning. Each client computes them for itself."""
    if isinstance(layer, Metric) or (has_forward_pre_hooks(layer) and name.startswith("weight")):
        return True
    methods = ["forward"]
    for method in methods:
        if not inspect.isfunction(function := inspect.getattr_static(type(layer), method, None)):
            continue
        for instruction in dis.get_instructions(inspect.unwrap(function)):
            if instruction.opname == "STORE_ATTR" and instruction.argval == name:
                return True
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and instruction.argval not in methods:
                methods.append(instruction.argval)
    return False
