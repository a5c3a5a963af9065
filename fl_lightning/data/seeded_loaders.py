"""A user's DataLoader, made anew for each use, so that nothing depends on what a worker read before."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from fl_common.errors import UserError
from fl_common.isolation import derive_seed, own_randomness
from fl_common.torch_internals import iterates_its_own_way
from fl_lightning.data.generators import GENERATORS, generators_in, seed_generator, seed_generators

WORKER_OPTIONS = (
    "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor",
)  # fmt: skip
MOST_PASSES = 100  # over the dataset in one epoch
REPLAYED_EPOCHS = 64


def check_loader(loader: DataLoader[Any], name: str) -> None:
    if isinstance(loader.dataset, IterableDataset):
        raise UserError(f"{name} must be a map-style Dataset with a length, not a {type(loader.dataset).__name__}.")
    if loader.batch_sampler is None:
        raise UserError(f"{name} has batch_size=None, so its samples cannot be counted. Give a batch_sampler.")
    if iterates_its_own_way(loader):
        raise UserError(
            f"{name} is a {type(loader).__name__}, which overrides how a DataLoader iterates. Use "
            "torch.utils.data.DataLoader itself."
        )
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1 and sampler.shuffle:
        raise UserError(
            f"{name} has a DistributedSampler, which gives it different samples in each epoch. "
            "For a fixed part, use Subset(dataset, list(sampler))."
        )


def positions_of(loader: DataLoader[Any], name: str) -> tuple[np.ndarray, bool]:
    """The loader's samples, and whether that is all of them. Many clients may share a dataset and differ only in their
    samplers. For an unknown sampler that draws other samples in each epoch, they are those of one epoch."""
    batches: Any = loader.batch_sampler
    sampler = batches.sampler if type(batches) is BatchSampler else None
    if type(sampler) in (SequentialSampler, RandomSampler):
        return np.arange(len(sampler.data_source)), True  # type: ignore[union-attr]
    if type(sampler) is WeightedRandomSampler:
        return np.flatnonzero(sampler.weights.numpy()), True
    epochs = SeededBatches(batches if sampler is None else BatchSampler(sampler, 1024, False), loader.dataset, 0)
    try:
        first, second = ([position for batch in epochs.of_epoch(epoch) for position in batch] for epoch in (0, 1))
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} has a sampler that cannot be used: {error}") from error
    if set(first) == set(second):
        return np.unique(np.array(first, np.int64)), True
    listed = getattr(batches if sampler is None else sampler, "indices", None)
    if listed is not None and np.ndim(listed) == 1 and np.isin(first, listed).all():
        return np.unique(np.array(listed, np.int64)), True
    return np.sort(np.array(first, np.int64)), False


class _ShowsTheUsers:
    """To hooks, it has the public attributes of `_original`, the user's sampler."""

    _original: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._original, name, value)


class _InnerSampler(_ShowsTheUsers):
    def __init__(self, original: Any, set_epoch: Callable[[int], None]) -> None:
        vars(self).update(_original=original, set_epoch=set_epoch)

    def __len__(self) -> int:
        return len(self._original)


class SeededBatches(_ShowsTheUsers):
    """A batch sampler that draws from its own copy of the user's, with the generators seeded anew for each epoch."""

    def __init__(self, batch_sampler: Any, dataset: Any, seed: int, first_epoch: int = 0) -> None:
        self._original, self._seed, self._first_epoch = batch_sampler, seed, first_epoch
        inner = _InnerSampler(getattr(batch_sampler, "sampler", batch_sampler), self.set_epoch)
        # Lightning looks for `set_epoch` on `sampler`. `before_pass` gets the epoch, and the passes that it has had.
        vars(self).update(dataset=dataset, sampler=inner, before_pass=None)
        self._epoch, self._drawn_epoch, self._drawn = 0, math.inf, list[list[int]]()
        self._passes = self._skipped = 0  # the shorter of several loaders makes more than one pass in an epoch
        samplers = (batch_sampler, getattr(batch_sampler, "sampler", None))
        self._is_custom = any(type(own).__module__.partition(".")[0] not in ("torch", "builtins") for own in samplers)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._passes, self._skipped = epoch, 0, 0

    def go_on_from(self, epoch: int, batches: int, *, cycles: bool = True) -> None:
        """Leave out so many batches of the epoch."""
        self.set_epoch(epoch)
        self._passes, self._skipped = divmod(batches, len(self)) if cycles else (0, batches)

    def copy_anew(self) -> None:
        """After a change to the user's sampler or dataset."""
        self._drawn_epoch = math.inf

    def begin_another_pass(self) -> None:
        self._passes, self._skipped = self._passes + 1, 0

    def of_epoch(self, epoch: int) -> list[list[int]]:
        if epoch < self._drawn_epoch:
            self._begin()
        if not self._is_custom:  # torch's samplers remember nothing of the epochs between
            self._drawn_epoch = max(self._drawn_epoch, epoch - 1)
        while self._drawn_epoch < epoch:
            self._drawn_epoch += 1
            self._drawn = self._draw(int(self._drawn_epoch))
        return self._drawn

    def _begin(self) -> None:
        """A sampler that keeps its place from epoch to epoch is first run through some of the earlier rounds'."""
        samplers = [self._original, getattr(self._original, "sampler", None)]
        held = [value for sampler in samplers for value in getattr(sampler, "__dict__", {}).values()]
        copies = {id(value): value for value in held if isinstance(value, Dataset) or value is self.dataset}
        self._twin = copy.deepcopy(self._original, copies)
        self._generators = [value for value in copies.values() if isinstance(value, GENERATORS)]
        keeps_place = self._first_epoch and self._is_custom and self._draw(0) != self._draw(0)
        self._drawn_epoch = -1 - (self._first_epoch % REPLAYED_EPOCHS if keeps_place else 0)

    def _draw(self, epoch: int, passes: int = 0) -> list[list[int]]:
        batches, room = [], MOST_PASSES * len(self.dataset) + 1_000_000
        seed = derive_seed(self._seed, epoch, passes) if passes else derive_seed(self._seed, epoch)
        with own_randomness(seed):
            seed_generators(self._generators, seed)
            for sampler in (self._twin, getattr(self._twin, "sampler", None)):
                if sampler is not None and hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(self._first_epoch + epoch)
            for batch in self._twin:
                batches.append(list(map(int, batch)))
                if (room := room - len(batches[-1]) - 1) < 0:
                    raise UserError(
                        "its epoch does not end. Use a finite sampler, which local_steps restarts as often as needed."
                    )
        return batches

    def size_of(self, index: int) -> int:
        return len(self.of_epoch(self._epoch)[index])

    def __len__(self) -> int:
        return len(self.of_epoch(self._epoch))

    def __iter__(self) -> Iterator[list[int]]:
        epoch, passes = self._epoch, self._passes
        batches = self.of_epoch(epoch)
        if passes:
            batches = self._draw(epoch, passes)
        if self.before_pass:
            self.before_pass(epoch, passes)
        yield from batches[self._skipped :]


def with_own_generators(collate: Any) -> Any:
    """A collator may hold a generator, as one that masks tokens does. Its copy's are seeded from torch's."""
    if isinstance(collate, GENERATORS):
        seed_generator(generator := copy.deepcopy(collate), int(torch.randint(1 << 62, ())))
        return generator
    if isinstance(collate, partial):
        keywords = {name: with_own_generators(value) for name, value in collate.keywords.items()}
        return partial(with_own_generators(collate.func), *map(with_own_generators, collate.args), **keywords)
    if isinstance(collate, MethodType):
        return MethodType(collate.__func__, with_own_generators(collate.__self__))
    held = {name: value for name, value in getattr(collate, "__dict__", {}).items() if isinstance(value, GENERATORS)}
    if not held or isinstance(collate, type):
        return collate
    twin = copy.copy(collate)
    vars(twin).update({name: with_own_generators(generator) for name, generator in held.items()})
    return twin


def seeded_loader(
    loader: DataLoader[Any],
    generators: Sequence[Any],
    seed: int,
    *,
    order_seed: int | None = None,
    first_epoch: int = 0,
    then: Any = None,
) -> DataLoader[Any]:
    """`generators` are the dataset's. `first_epoch` is what a sampler's `set_epoch` is told first. `then` changes
    each batch."""
    with own_randomness(seed):
        collate = with_own_generators(loader.collate_fn)
    batches = SeededBatches(
        loader.batch_sampler, loader.dataset, seed if order_seed is None else order_seed, first_epoch
    )
    options = {name: getattr(loader, name) for name in WORKER_OPTIONS}
    if generators:
        batches.before_pass = partial(_seed_a_pass, generators, seed)
        options["worker_init_fn"] = partial(_seed_a_worker, collate, loader.worker_init_fn)
    twin = DataLoader(
        loader.dataset,
        batch_sampler=batches,
        collate_fn=collate if then is None else partial(_both, collate, then),
        generator=torch.Generator().manual_seed(seed),  # it seeds the loader's workers
        **options,
    )
    vars(twin).update(batch_size=loader.batch_size, drop_last=loader.drop_last, sampler=batches.sampler)  # for hooks
    return twin


def _seed_a_pass(generators: Sequence[Any], seed: int, epoch: int, passes: int) -> None:
    seed_generators(generators, derive_seed(seed, "dataset", epoch, passes))


def _seed_a_worker(collate: Any, users_own: Callable[[int], None] | None, worker: int) -> None:
    """Each has its own copy of the dataset, and a seed that is new in each epoch."""
    info = get_worker_info()
    assert info is not None
    seed_generators(generators_in(info.dataset, collate), info.seed)
    if users_own:
        users_own(worker)


def _both(collate: Any, then: Any, samples: Any) -> Any:
    return then(collate(samples))


def describe(loader: DataLoader[Any]) -> str:
    """What of it decides the result, for the check on resume."""
    batches = loader.batch_sampler
    kinds = [type(sampler).__name__ for sampler in (batches, getattr(batches, "sampler", None))]
    return repr((kinds, SeededBatches(batches, loader.dataset, 0).of_epoch(0), loader.num_workers))
