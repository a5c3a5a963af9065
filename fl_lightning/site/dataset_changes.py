"""What epoch hooks do to a client's training datasets, such as drawing a new subset, is that client's state.

Left in the datasets, the changes would stay with one worker, and be lost on resume.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fl_common.attributes import is_storable
from fl_common.steps import overrides
from fl_lightning.data.shard import Shard

EPOCH_HOOKS = ("on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end", "on_validation_end")


def datasets_of(shard: Shard) -> list[Any]:
    """Those of its loaders, and the datasets that they wrap."""
    found = [member.source if member.loader is None else member.loader.dataset for member in shard.members]
    for dataset in found:
        for value in getattr(dataset, "__dict__", {}).values():
            is_list_of_datasets = isinstance(value, list | tuple) and value and isinstance(value[0], Dataset)
            for inner in value if is_list_of_datasets else [value]:
                if isinstance(inner, Dataset) and not any(inner is known for known in found):
                    found.append(inner)
    return [dataset for dataset in found if hasattr(dataset, "__dict__")]


class _Attribute:
    """One attribute as it was. The content of lists, dicts and vectors counts too; a table of samples is too large."""

    def __init__(self, dataset: Any, name: str) -> None:
        self._attributes, self._name = vars(dataset), name
        self._exists, self._value = name in self._attributes, self._attributes.get(name)
        self._content: Any = None
        if isinstance(self._value, list | dict):
            self._content = copy.copy(self._value)
        elif isinstance(self._value, Tensor | np.ndarray) and self._value.ndim == 1:
            self._content = self._value.clone() if isinstance(self._value, Tensor) else self._value.copy()

    def has_changed(self) -> bool:
        return self._attributes.get(self._name) is not self._value or self._content_has_changed()

    def _content_has_changed(self) -> bool:
        now, then = self._value, self._content
        if then is None:
            return False
        if isinstance(now, Tensor):
            return not torch.equal(now.nan_to_num(), then.nan_to_num())
        if isinstance(now, np.ndarray):
            return now.tobytes() != then.tobytes()
        if isinstance(now, dict):
            now, then = list(now.values()), list(then.values())
        return len(now) != len(then) or any(map(is_not, now, then))

    def restore(self) -> None:
        if self._content_has_changed():
            _refill(self._value, self._content)
        if self._exists:
            self._attributes[self._name] = self._value
        else:
            self._attributes.pop(self._name, None)


def _refill(container: Any, content: Any) -> None:
    if isinstance(container, dict):
        container.clear()
        container.update(content)
    else:
        container[:] = content


class DatasetChanges:
    """For one fit. Afterwards the datasets are as before, and `changed` holds the values for the client's next fit."""

    def __init__(self, shard: Shard, earlier: Mapping[str, Any]) -> None:
        self._shard, self._earlier = shard, earlier
        self._originals: dict[tuple[int, str], _Attribute] = {}  # by the dataset's number and the attribute's name
        self._datasets: list[Any] = []
        self.changed: dict[str, Any] = {}
        self.unstorable: list[str] = []

    @contextmanager
    def during(self, trainer: Any, module: Any) -> Iterator[None]:
        """Only hooks are watched, since reading a sample may fill a cache or open a file."""
        self._datasets, fit_loop = datasets_of(self._shard), trainer.fit_loop
        for loop, name in (
            (fit_loop, "on_advance_start"),
            (fit_loop, "on_advance_end"),
            (fit_loop.epoch_loop.val_loop, "on_run_end"),
        ):
            setattr(loop, name, partial(self._watch, trainer, module, getattr(loop, name)))
        self.put_in_earlier()
        try:
            yield
            self._collect()
        finally:
            for original in self._originals.values():
                original.restore()

    def put_in_earlier(self) -> None:
        for key, value in self._earlier.items():
            number, _, name = key.partition(".")
            dataset = self._datasets[int(number)]
            self._originals.setdefault((int(number), name), _Attribute(dataset, name))
            present = vars(dataset).get(name)
            if type(present) is list and type(value) is list:  # a sampler may hold the same list
                present[:] = copy.deepcopy(value)
            else:
                vars(dataset)[name] = copy.deepcopy(value)

    def _watch(self, trainer: Any, module: Any, run_hooks: Callable[[], Any]) -> Any:
        if not _have_epoch_hooks([module, *trainer.callbacks[1:]]):
            return run_hooks()
        before = [{name: _Attribute(dataset, name) for name in vars(dataset)} for dataset in self._datasets]
        result = run_hooks()
        for number, (dataset, attributes) in enumerate(zip(self._datasets, before, strict=True)):
            for name in vars(dataset).keys() - attributes.keys():
                value = vars(dataset).pop(name)
                attributes[name] = _Attribute(dataset, name)
                vars(dataset)[name] = value
            for name, attribute in attributes.items():
                if attribute.has_changed():
                    self._originals.setdefault((number, name), attribute)
        return result

    def _collect(self) -> None:
        for number, name in sorted(self._originals):
            dataset = self._datasets[number]
            if is_storable(value := vars(dataset).get(name)):
                self.changed[f"{number}.{name}"] = copy.deepcopy(value)
            else:
                self.unstorable.append(f"{type(dataset).__name__}.{name}")


def _have_epoch_hooks(owners: Iterable[Any]) -> bool:
    return any(overrides(owner, hook) for owner in owners for hook in EPOCH_HOOKS)
