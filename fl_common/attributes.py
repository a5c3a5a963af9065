"""Restoring whatever Python state a module holds: counters, lists, hooks, metrics, generators."""

import copy
import pickle
import random
import sys
from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from io import IOBase
from operator import is_not
from pathlib import Path
from types import GeneratorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fl_common.lightning_internals import LIGHTNINGS_OWN
from fl_common.torch_internals import gradient_hooks, is_persistent

Setting = bool | int | float | str | None
Settings = dict[tuple[str, str], Setting]  # by the path of the owner and the attribute's name
# By its kind, its owner's path and its name there: a value, and whether it was on a GPU.
ChangedValues = dict[tuple[str, str, str | int], tuple[Any, bool]]
UNSTORABLE = object()

# Links to the outside, such as files, threads, loggers and the Trainer, are not part of the model.
OUTSIDE_PACKAGES = sys.stdlib_module_names - {"__main__"} | {
    "torch", "numpy", "pandas", "lightning", "pytorch_lightning", "lightning_fabric", "wandb", "tensorboard",
    "fl_lightning",
}  # fmt: skip
OUTSIDE_CLASSES = {
    "Trainer",
    "Logger",
    "LightningDataModule",
    "Dataset",
    "DataLoader",
    "Thread",
    "IOBase",
    "Enum",
    "type",
}


def is_part_of_the_model(value: Any) -> bool:
    if isinstance(value, nn.Module | nn.Parameter | Optimizer | LRScheduler | SimpleNamespace | Namespace):
        return True
    if isinstance(value, Tensor) or not hasattr(value, "__dict__"):
        return False
    bases = {kind.__name__ for kind in type(value).__mro__}
    is_outside = type(value).__module__.partition(".")[0] in OUTSIDE_PACKAGES and "Callback" not in bases
    return not (is_outside or bases & OUTSIDE_CLASSES)


class Attributes:
    """A snapshot of all that a module holds but the values of its parameters and persistent buffers. Nothing is
    replaced by a copy: each container is refilled, so whatever points at it stays right."""

    def __init__(self, module: nn.Module, others: Mapping[str, Any] | None = None, without: Iterable[Any] = ()) -> None:
        """`others` are further objects to take along, by the names that their paths begin with. The objects in
        `without` are left alone."""
        self._dicts: dict[str, tuple[dict[Any, Any], dict[Any, Any]]] = {}  # each with its saved content, by path
        self._collections: dict[str, tuple[Any, list[Any]]] = {}
        self.tensors: dict[str, tuple[Tensor, Tensor]] = {}  # that are neither parameters nor persistent buffers
        self.iterators: list[str] = []  # the paths of what cannot be restored
        self._arrays: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._generators: dict[str, tuple[Any, Any]] = {}
        shaped = [parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter)]
        self._gradient_hooks = [(p, [dict(hooks or {}) for hooks in gradient_hooks(p)]) for p in shaped]
        seen = {
            id(buffer)
            for layer in module.modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if is_persistent(layer, name)
        }
        self._persistent = set(seen)
        seen.update(map(id, without))
        waiting: deque[tuple[str, Any]] = deque([("", module), *(others or {}).items()])
        while waiting:
            path, value = waiting.popleft()
            if id(value) not in seen:
                seen.add(id(value))
                members = self._save(path, value)
                waiting.extend((f"{path}/{key}", item) for key, item in members if not isinstance(item, Setting))

    def _save(self, path: str, value: Any) -> Any:
        """Returns the value's members, each with its key."""
        if isinstance(value, dict):
            self._dicts[path] = value, dict(value)
            return value.items()
        if isinstance(value, list | set | deque):
            self._collections[path] = value, list(value)
        if isinstance(value, list | deque | tuple):
            return enumerate(value)
        if is_part_of_the_model(value):
            return self._save(path, vars(value))
        if isinstance(value, Tensor) and value.is_leaf and value.layout == torch.strided and not value.is_meta:
            if not self.is_view_of_a_parameter(value):
                self.tensors[path] = value, value.detach().clone()
        elif type(value) is np.ndarray and value.flags.writeable:
            self._arrays[path] = value, value.copy()
        elif isinstance(value, torch.Generator | np.random.Generator | np.random.RandomState | random.Random):
            self._generators[path] = value, _state_of(value)
        elif isinstance(value, Iterator) and not isinstance(value, IOBase) and not _is_exhausted(value):
            self.iterators.append(path)
        return ()

    def is_view_of_a_parameter(self, tensor: Tensor) -> bool:
        """Such as `weight.data`. A copy of it would no longer follow the weight."""
        return tensor.untyped_storage() in self._parameters_memory

    @cached_property
    def _parameters_memory(self) -> set[Any]:
        # Not by address, since asking for that would copy a base that shares its memory.
        plain = [own for own, _ in self._gradient_hooks if type(own) is nn.Parameter and own.layout == torch.strided]
        return {parameter.untyped_storage() for parameter in plain}

    def restore(self) -> None:
        for live, saved in self._dicts.values():
            if (live or saved) and _differs(live, saved):
                live.clear()
                live.update(saved)
        for collection, items in self._collections.values():
            if _has_other_items(collection, items):
                _refill(collection, items)
        for parameter, saved_hooks in self._gradient_hooks:
            for hooks, saved in zip(gradient_hooks(parameter), saved_hooks, strict=True):
                if hooks is not None and hooks != saved:
                    hooks.clear()
                    hooks.update(saved)
        for tensor, value in self.tensors.values():
            if tensor.shape != value.shape:
                tensor.data = value.clone()
            elif not torch.equal(tensor, value):
                with torch.inference_mode():  # which may write into any tensor
                    tensor.copy_(value)
        for array, values in self._arrays.values():
            array[...] = values
        for generator, state in self._generators.values():
            _set_state(generator, state)

    def holds_the_same_objects(self) -> bool:
        """Whether nothing has been set, added or removed since the snapshot."""
        if any(_differs(live, saved) for live, saved in self._dicts.values() if live or saved):
            return False
        return not any(_has_other_items(collection, items) for collection, items in self._collections.values())

    def changes(self) -> tuple[Settings, list[str]]:
        """Since the snapshot: the numbers, flags and texts that were set, and the names of other rebound attributes."""
        settings = {(path, name): live[name] for path, name, live in self._assigned() if _is_setting(name, live[name])}
        return settings, [str(name) for _, name, _ in self.replaced()]

    def replaced(self) -> list[tuple[str, Any, dict[Any, Any]]]:
        """Those other rebound attributes, each as its owner's path, its name and the dict that holds it."""
        return [
            (path, name, live)
            for path, name, live in self._assigned()
            if name in self._dicts[path][1] and not _is_setting(name, live[name]) and not path.endswith("/_buffers")
        ]

    def added(self) -> list[tuple[str, Any, dict[Any, Any]]]:
        """In the same form, the new entries that are no numbers, flags or texts."""
        return [
            (path, name, live)
            for path, name, live in self._assigned()
            if name not in self._dicts[path][1] and not _is_setting(name, live[name])
        ]

    def edited(self) -> dict[str, Any]:
        """By path, the lists, arrays and tensors whose content has changed, and the replaced non-persistent buffers."""
        found = {path: value for _, path, value in self._changed_in_place()}
        for path, name, live in self._assigned():
            if path.endswith("/_buffers") and f"{path}/{name}" in self.tensors:
                found[f"{path}/{name}"] = live[name]
        return found

    def _changed_in_place(self) -> Iterator[tuple[str, str, Any]]:
        """Each as its kind, its path and the live object."""
        for path, (collection, items) in self._collections.items():
            if _has_other_items(collection, items):
                yield "items", path, collection
        for path, (tensor, value) in self.tensors.items():
            if tensor.shape != value.shape or not torch.allclose(tensor, value, 0, 0, equal_nan=True):
                yield "tensor", path, tensor
        for path, (array, values) in self._arrays.items():
            if array.tobytes() != values.tobytes():
                yield "array", path, array

    def _assigned(self) -> Iterator[tuple[str, Any, dict[Any, Any]]]:
        for path, (live, saved) in self._dicts.items():
            for name, value in live.items() if _differs(live, saved) else ():
                if name != "training" and (name not in saved or value is not saved[name]):
                    yield path, name, live

    def was_empty(self, path: str) -> bool:
        """Whether the snapshot has an empty list, set or dict there."""
        entry = self._dicts.get(path) or self._collections.get(path)
        return entry is not None and not entry[1]

    def amend(self, settings: Settings) -> None:
        for (path, name), value in settings.items():
            if path in self._dicts:
                self._dicts[path][1][name] = value

    @property
    def paths(self) -> list[str]:
        """Of the objects and dicts that it holds."""
        return list(self._dicts)

    def changed_values(
        self, leave_out: Callable[[Any, Any], bool] = lambda before, after: False
    ) -> tuple[ChangedValues, list[str]]:
        """Since the snapshot: copies of the values that have changed, and the paths of those that no file can hold.
        `leave_out` is asked about each value that has been assigned."""
        changed = self.changed_objects(leave_out)
        lost = [key for key, (value, _) in changed.items() if not is_storable(value)]
        return storable_part(changed), [f"{path}/{name}".strip("/") for _, path, name in lost]

    def changed_objects(self, leave_out: Callable[[Any, Any], bool]) -> ChangedValues:
        """The same values, together with those that no file can hold. These are not copied."""
        return {
            key: (copied_if_storable(value), is_storable(value) and _is_on_a_gpu(value))
            for key, value in self.changed_without_copying(leave_out).items()
        }

    def changed_without_copying(self, leave_out: Callable[[Any, Any], bool]) -> dict[tuple[str, str, str | int], Any]:
        found: dict[tuple[str, str, str | int], Any] = {}
        for path, (live, saved) in self._dicts.items():
            if not live or "/_forward_" in path:  # torch's notes on hooks have ids that hold only in this process
                continue
            for name, value in live.items() if _differs(live, saved) else ():
                is_replaced_buffer = id(saved.get(name)) in self._persistent
                before = saved.get(name, UNSTORABLE)
                is_new = value is not before and not leave_out(before, value)
                if is_new and not isinstance(name, str | int):  # as in the state of an optimiser
                    found["entry", path, ""] = UNSTORABLE
                elif is_new and name not in LIGHTNINGS_OWN and not is_replaced_buffer:
                    found["entry", path, name] = value
        for kind, path, value in self._changed_in_place():
            found[kind, path, ""] = list(value) if kind == "items" else value
        for path, (generator, state) in self._generators.items():
            if pickle.dumps(_as_arrays(_state_of(generator))) != pickle.dumps(_as_arrays(state)):
                found["generator", path, ""] = _state_of(generator)
        return {key: value for key, value in found.items() if is_storable(value) or not _is_a_link(value)}

    def take_values(self, changed: ChangedValues, device: torch.device) -> None:
        """Write what `changed_values` gave, in another process perhaps, into the live objects."""
        for (kind, path, name), (value, was_on_a_gpu) in changed.items():
            if value is UNSTORABLE:
                continue
            if is_storable(value):
                value = move_data_to_device(copied_if_storable(value), device if was_on_a_gpu else torch.device("cpu"))
            if kind == "entry" and path in self._dicts:
                self._dicts[path][0][name] = value
            elif kind == "items" and path in self._collections:
                _refill(self._collections[path][0], value)
            elif kind == "tensor" and path in self.tensors:
                self.tensors[path][0].data = value
            elif kind == "array" and path in self._arrays:
                self._arrays[path][0][...] = value
            elif kind == "generator" and path in self._generators:
                _set_state(self._generators[path][0], value)


def storable_part(changed: ChangedValues) -> ChangedValues:
    return {key: (value, is_on_a_gpu) for key, (value, is_on_a_gpu) in changed.items() if is_storable(value)}


def is_storable(value: Any) -> bool:
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.layout == torch.strided
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    if type(value) in (dict, OrderedDict):
        return all(map(is_storable, (*value, *value.values())))
    if type(value) in (list, tuple, set):
        return all(map(is_storable, value))
    return isinstance(value, Setting | Path)


def _is_setting(name: Any, value: Any) -> bool:
    return isinstance(value, Setting) and isinstance(name, str)


def _is_exhausted(iterator: Iterator[Any]) -> bool:
    return isinstance(iterator, GeneratorType) and iterator.gi_frame is None


def _is_a_link(value: Any) -> bool:
    """A hook, a device or a way to the outside, which whoever made it makes again."""
    if isinstance(value, nn.Module | Tensor):
        return isinstance(value, nn.Parameter)
    if isinstance(value, torch.device):
        return True
    return callable(value) or bool({kind.__name__ for kind in type(value).__mro__} & OUTSIDE_CLASSES)


def copied_if_storable(value: Any) -> Any:
    return copy.deepcopy(apply_to_collection(value, Tensor, Tensor.detach)) if is_storable(value) else value


def _as_arrays(value: Any) -> Any:
    return apply_to_collection(value, Tensor, Tensor.numpy)


def _is_on_a_gpu(value: Any) -> bool:
    devices: list[bool] = []
    apply_to_collection(value, Tensor, lambda tensor: devices.append(tensor.is_cuda))
    return any(devices)


def _refill(collection: Any, items: list[Any]) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)


def _has_other_items(collection: Any, items: list[Any]) -> bool:
    return len(collection) != len(items) or any(map(is_not, collection, items))


def _differs(live: Mapping[Any, Any], saved: Mapping[Any, Any]) -> bool:
    return live.keys() != saved.keys() or any(map(is_not, live.values(), saved.values()))


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


@contextmanager
def restoring_attributes(module: nn.Module) -> Iterator[Attributes]:
    attributes = Attributes(module)
    try:
        yield attributes
    finally:
        attributes.restore()
