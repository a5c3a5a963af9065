"""Putting back whatever Python state a module holds: counters, lists, hooks, metrics, generators."""

import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import IOBase
from operator import is_not
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fl_common.torch_internals import gradient_hooks, is_persistent

Setting = bool | int | float | str | None
Settings = dict[tuple[str, str], Setting]  # by the path of the owner and the attribute's name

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


def _is_part_of_the_model(value: Any) -> bool:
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

    def __init__(self, module: nn.Module) -> None:
        self._dicts: dict[str, tuple[dict[Any, Any], dict[Any, Any]]] = {}  # each with its saved content, by path
        self._collections: list[tuple[Any, list[Any]]] = []
        self.tensors: dict[str, tuple[Tensor, Tensor]] = {}  # that are neither parameters nor persistent buffers
        self.iterators: list[str] = []  # the paths of what cannot be put back
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self._generators: list[tuple[Any, Any]] = []
        self._gradient_hooks = [(p, [dict(hooks or {}) for hooks in gradient_hooks(p)]) for p in module.parameters()]
        seen = {
            id(buffer)
            for layer in module.modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if is_persistent(layer, name)
        }
        waiting: deque[tuple[str, Any]] = deque([("", module)])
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
            self._collections.append((value, list(value)))
        if isinstance(value, list | deque | tuple):
            return enumerate(value)
        if _is_part_of_the_model(value):
            return self._save(path, vars(value))
        if isinstance(value, Tensor) and value.is_leaf and value.layout == torch.strided and not value.is_meta:
            self.tensors[path] = value, value.detach().clone()
        elif type(value) is np.ndarray and value.flags.writeable:
            self._arrays.append((value, value.copy()))
        elif isinstance(value, torch.Generator | np.random.Generator | np.random.RandomState | random.Random):
            self._generators.append((value, _state_of(value)))
        elif isinstance(value, Iterator) and not isinstance(value, IOBase):
            self.iterators.append(path)
        return ()

    def restore(self) -> None:
        for live, saved in self._dicts.values():
            if (live or saved) and _differs(live, saved):
                live.clear()
                live.update(saved)
        for collection, items in self._collections:
            if len(collection) != len(items) or any(map(is_not, collection, items)):
                collection.clear()
                (collection.update if isinstance(collection, set) else collection.extend)(items)
        for parameter, saved_hooks in self._gradient_hooks:
            for hooks, saved in zip(gradient_hooks(parameter), saved_hooks, strict=True):
                if hooks is not None and hooks != saved:
                    hooks.clear()
                    hooks.update(saved)
        for tensor, value in self.tensors.values():
            if not torch.equal(tensor, value):
                with torch.inference_mode():  # which may write into any tensor
                    tensor.copy_(value)
        for array, values in self._arrays:
            array[...] = values
        for generator, state in self._generators:
            _set_state(generator, state)

    def changes(self) -> tuple[Settings, list[str]]:
        """Since the snapshot: the numbers, flags and texts that were set, and the names of other rebound attributes."""
        settings: Settings = {}
        others = []
        for path, (live, saved) in self._dicts.items():
            for name, value in live.items() if _differs(live, saved) else ():
                if name == "training" or (name in saved and value is saved[name]):
                    continue
                if isinstance(value, Setting) and isinstance(name, str):
                    settings[path, name] = value
                elif name in saved and not path.endswith("/_buffers"):
                    others.append(str(name))
        return settings, others

    def amend(self, settings: Settings) -> None:
        for (path, name), value in settings.items():
            if path in self._dicts:
                self._dicts[path][1][name] = value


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
