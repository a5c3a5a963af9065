"""Of what a callback assigns to the module's attributes, clients get only numbers, flags and strings."""

import dis
import inspect

from torch import nn
from torchmetrics import Metric

from fl_common.attributes import Attributes
from fl_common.errors import UserError
from fl_common.lightning_internals import LIGHTNINGS_OWN
from fl_common.torch_internals import has_forward_pre_hooks
from fl_lightning.core.working_model import WorkingModel


def check_clients_miss_nothing(callback: str, before: Attributes, working: WorkingModel) -> None:
    """`before` is the module as it was before the callback's hook ran."""
    layers = {id(vars(layer)): layer for layer in working.module.modules()}
    for path, name, owner in before.replaced():
        layer, value = layers.get(id(owner)), owner[name]
        is_emptied = isinstance(value, list | dict | set) and not value and working.fresh.was_empty(f"{path}/{name}")
        if is_emptied or name in LIGHTNINGS_OWN or (layer is not None and _is_computed_by(layer, name)):
            continue
        attribute = ".".join(part for part in f"{path}/{name}".split("/") if part not in ("", "_modules"))
        raise UserError(
            f"{callback} assigns a {type(value).__name__} to the module's {attribute}. Callbacks run on the server, "
            "and clients would keep the old value. Assign a number, a bool or a string, or copy the value into a "
            "parameter or a persistent buffer. If clients do not need the value, store it on the callback."
        )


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
