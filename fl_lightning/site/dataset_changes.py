"""What hooks do to a client's training data, such as drawing a new subset or weighting a sampler, is its state.

Left in the datasets and samplers, the changes would stay with one worker, and be lost on resume.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import is_not
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fl_common.attributes import is_storable
from fl_common.steps import overrides
from fl_lightning.data.seeded_loaders import SeededBatches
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


def samplers_of(shard: Shard) -> list[Any]:
    outer = [member.loader.batch_sampler for member in shard.members if member.loader is not None]
    inner = [getattr(sampler, "sampler", None) for sampler in outer]
    return [sampler for sampler in (*outer, *inner) if hasattr(sampler, "__dict__")]


class _Attribute:
    """One attribute as it was. The content of lists, dicts and vectors counts too; a table of samples is too large."""

    def __init__(self, attributes: dict[str, Any], name: str, *, is_new: bool = False) -> None:
        self._attributes, self._name = attributes, name
        self._exists = name in attributes and not is_new
        self._value: Any = attributes[name] if self._exists else None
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


Snapshot = dict[str, dict[str, _Attribute]]  # by the owner's name and the attribute's


def _snapshot(owners: Mapping[str, Any]) -> Snapshot:
    return {key: {name: _Attribute(vars(owner), name) for name in vars(owner)} for key, owner in owners.items()}


def _refill(container: Any, content: Any) -> None:
    if isinstance(container, dict):
        container.clear()
        container.update(content)
    else:
        container[:] = content


class DatasetChanges:
    """For one fit. Afterwards the data is as before, and `changed` holds the values for the client's next fit."""

    def __init__(self, shard: Shard, earlier: Mapping[str, Any]) -> None:
        self._shard, self._earlier = shard, earlier
        self._owners: dict[str, Any] = {}  # the datasets, samplers and DataModule, by names that every process gives
        self._originals: dict[tuple[str, str], _Attribute] = {}  # of what has changed, by its owner's name and its own
        self._loaders: Any = None
        self._samplers_before: Snapshot = {}
        self.changed: dict[str, Any] = {}
        self.unstorable: list[str] = []

    @contextmanager
    def during(self, trainer: Any, module: Any, loaders: Any, datamodule: Any) -> Iterator[None]:
        """`datamodule` is one whose attributes go on from round to round, or None."""
        datasets = {f"dataset{number}": own for number, own in enumerate(datasets_of(self._shard))}
        datasets |= {} if datamodule is None else {"datamodule": datamodule}
        samplers = {f"sampler{number}": own for number, own in enumerate(samplers_of(self._shard))}
        self._owners, self._loaders = datasets | samplers, getattr(loaders, "iterables", loaders)
        self._samplers_before, fit_loop = _snapshot(samplers), trainer.fit_loop
        for loop, name in (
            (fit_loop, "on_advance_start"),
            (fit_loop, "on_advance_end"),
            (fit_loop.epoch_loop.val_loop, "on_run_end"),
        ):
            setattr(loop, name, partial(self._watch, trainer, module, datasets, getattr(loop, name)))
        self.put_in_earlier()
        try:
            yield
            self._note_changes(self._samplers_before)
            self._collect()
        finally:
            self._note_changes(self._samplers_before)
            for original in self._originals.values():
                original.restore()

    def put_in_earlier(self) -> None:
        for key, value in self._earlier.items():
            owner, _, name = key.partition(".")
            attributes = vars(self._owners[owner])
            self._originals.setdefault((owner, name), _Attribute(attributes, name))
            if type(attributes.get(name)) is list and type(value) is list:  # a sampler may hold the same list
                attributes[name][:] = copy.deepcopy(value)
            else:
                attributes[name] = copy.deepcopy(value)
        self._let_samplers_see()

    def _watch(self, trainer: Any, module: Any, datasets: Mapping[str, Any], run_hooks: Callable[[], Any]) -> Any:
        """A dataset is watched only in hooks, since reading a sample may fill a cache or open a file. A sampler is
        read through a copy, so every change to it counts."""
        before = _snapshot(datasets) if _have_epoch_hooks([module, *trainer.callbacks[1:]]) else {}
        result = run_hooks()
        self._note_changes(before | self._samplers_before)
        self._let_samplers_see()
        return result

    def _note_changes(self, before: Snapshot) -> None:
        for owner, attributes in before.items():
            now = vars(self._owners[owner])
            added = {name: _Attribute(now, name, is_new=True) for name in now if name not in attributes}
            for name, attribute in (attributes | added).items():
                if attribute.has_changed():
                    self._originals.setdefault((owner, name), attribute)

    def _let_samplers_see(self) -> None:
        def tell(loader: DataLoader[Any]) -> None:
            if isinstance(loader.batch_sampler, SeededBatches):
                loader.batch_sampler.copy_anew()

        if self._originals:
            apply_to_collection(self._loaders, DataLoader, tell)

    def _collect(self) -> None:
        for owner, name in sorted(self._originals):
            if is_storable(value := vars(self._owners[owner]).get(name)):
                self.changed[f"{owner}.{name}"] = copy.deepcopy(apply_to_collection(value, Tensor, Tensor.detach))
            else:
                self.unstorable.append(f"{type(self._owners[owner]).__name__}.{name}")


def _have_epoch_hooks(owners: Iterable[Any]) -> bool:
    return any(overrides(owner, hook) for owner in owners for hook in EPOCH_HOOKS)
