"""A user's DataLoader, made anew for each use, so that nothing depends on what a worker read before."""

import copy
import math
import random
from collections.abc import Iterator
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
)

from fl_common.errors import UserError
from fl_common.isolation import derive_seed, own_randomness
from fl_common.torch_internals import iterates_its_own_way

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
WORKER_OPTIONS = (
    "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "prefetch_factor",
)  # fmt: skip
MOST_EPOCHS, QUIET_PASSES = 100, 8  # in finding the samples of an unknown sampler
MOST_PASSES = 100  # over the dataset in one epoch
REPLAYED_EPOCHS = 64


def check_loader(loader: DataLoader[Any], name: str) -> None:
    if isinstance(loader.dataset, IterableDataset):
        raise UserError(f"{name} must be a map-style Dataset with a length, not a {type(loader.dataset).__name__}.")
    if loader.batch_sampler is None:
        raise UserError(f"{name} has batch_size=None, so its samples cannot be counted. Give a batch_sampler.")
    if iterates_its_own_way(loader):
        raise UserError(f"{name} is a {type(loader).__name__}, which iterates in its own way. Use a plain DataLoader.")
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1 and sampler.shuffle:
        raise UserError(
            f"{name} has a DistributedSampler, which deals out other samples in each epoch. "
            "For a fixed part, use Subset(dataset, list(sampler))."
        )


def positions_of(loader: DataLoader[Any], name: str) -> np.ndarray:
    """The samples that the loader can give. Many clients may share a dataset and differ only in their samplers."""
    batches: Any = loader.batch_sampler
    sampler = batches.sampler if type(batches) is BatchSampler else None
    if type(sampler) in (SequentialSampler, RandomSampler):
        return np.arange(len(sampler.data_source))  # type: ignore[union-attr]
    if type(sampler) is WeightedRandomSampler:
        return np.flatnonzero(sampler.weights.numpy())
    unbatched = batches if sampler is None else BatchSampler(sampler, 1024, drop_last=False)
    try:
        return np.array(
            sorted(_reach_of(SeededBatches(unbatched, loader.dataset, 0), batches if sampler is None else sampler)),
            np.int64,
        )
    except (TypeError, ValueError) as error:
        raise UserError(f"{name} has a sampler that cannot be used: {error}") from error


def _reach_of(epochs: "SeededBatches", sampler: Any) -> set[int]:
    """Epochs are drawn until two are the same, or until nothing new has come for long."""
    seen, quiet = set[int](), 0
    for epoch in range(MOST_EPOCHS):
        drawn = [position for batch in epochs.of_epoch(epoch) for position in batch]
        is_fixed, quiet = epoch == 1 and set(drawn) == seen, quiet + len(drawn) if seen.issuperset(drawn) else 0
        seen.update(drawn)
        if is_fixed or quiet > QUIET_PASSES * len(seen) or len(seen) == len(epochs.dataset):
            return seen
    if (listed := getattr(sampler, "indices", None)) is None or not seen <= set(map(int, listed)):
        raise UserError("it keeps giving new samples, so they cannot be counted. List them in its attribute `indices`.")
    return set(map(int, listed))


class SeededBatches:
    """A batch sampler that draws from its own copy of the user's, with the generators seeded anew for each epoch."""

    def __init__(self, batch_sampler: Any, dataset: Any, seed: int, first_epoch: int = 0) -> None:
        self._original, self.dataset, self._seed, self._first_epoch = batch_sampler, dataset, seed, first_epoch
        self.sampler = self  # where Lightning looks for `set_epoch`
        self._epoch, self._drawn_epoch, self._drawn = 0, math.inf, list[list[int]]()

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def of_epoch(self, epoch: int) -> list[list[int]]:
        if epoch < self._drawn_epoch:
            self._begin()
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
        is_custom = any(type(own).__module__.partition(".")[0] not in ("torch", "builtins") for own in samplers)
        keeps_place = self._first_epoch and is_custom and self._draw(0) != self._draw(0)
        self._drawn_epoch = -1 - (self._first_epoch % REPLAYED_EPOCHS if keeps_place else 0)

    def _draw(self, epoch: int) -> list[list[int]]:
        batches, room = [], MOST_PASSES * len(self.dataset) + 1_000_000
        with own_randomness(seed := derive_seed(self._seed, epoch)):
            for number, generator in enumerate(self._generators):
                _seed(generator, derive_seed(seed, number))
            for sampler in (self._twin, getattr(self._twin, "sampler", None)):
                if sampler is not None and hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(self._first_epoch + epoch)
            for batch in self._twin:
                batches.append(list(map(int, batch)))
                if (room := room - len(batches[-1]) - 1) < 0:
                    raise UserError("its epoch does not end. With local_steps, a sampler that ends is begun again.")
        return batches

    def size_of(self, index: int) -> int:
        return len(self.of_epoch(self._epoch)[index])

    def __len__(self) -> int:
        return len(self.of_epoch(self._epoch))

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.of_epoch(self._epoch))


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def with_own_generators(collate: Any) -> Any:
    """A collator may hold a generator, as one that masks tokens does. Its copy's are seeded from torch's."""
    if isinstance(collate, GENERATORS):
        _seed(generator := copy.deepcopy(collate), int(torch.randint(1 << 62, ())))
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


def seeded_loader(loader: DataLoader[Any], seed: int, first_epoch: int = 0, then: Any = None) -> DataLoader[Any]:
    """`first_epoch` is what a sampler's `set_epoch` is told first. `then` changes each batch."""
    with own_randomness(seed):
        collate = with_own_generators(loader.collate_fn)
    twin = DataLoader(
        loader.dataset,
        batch_sampler=SeededBatches(loader.batch_sampler, loader.dataset, seed, first_epoch),
        collate_fn=collate if then is None else partial(_both, collate, then),
        generator=torch.Generator().manual_seed(seed),  # it seeds the loader's workers
        **{name: getattr(loader, name) for name in WORKER_OPTIONS},
    )
    vars(twin).update(batch_size=loader.batch_size, drop_last=loader.drop_last)  # for modules that ask
    return twin


def _both(collate: Any, then: Any, samples: Any) -> Any:
    return then(collate(samples))


def describe(loader: DataLoader[Any]) -> str:
    """What of it decides the result, for the check on resume."""
    batches = loader.batch_sampler
    kinds = [type(sampler).__name__ for sampler in (batches, getattr(batches, "sampler", None))]
    return repr((kinds, SeededBatches(batches, loader.dataset, 0).of_epoch(0), loader.num_workers))
