"""Batches for a callback's own passes, which leave the trainer's loaders alone."""

import copy
from collections.abc import Iterator, Sequence, Sized
from itertools import chain, islice
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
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
from fl_common.isolation import evaluating, own_randomness
from fl_common.lightning_internals import unsharded

MOST_PASSES = 10  # over the dataset, for a sampler that never ends


def batches(
    module: LightningModule, dataset: Dataset[Any], indices: Sequence[int], batch_size: int, collate: Any = None
) -> Iterator[Any]:
    for batch in DataLoader(dataset, batch_size, sampler=indices, collate_fn=collate, generator=torch.Generator()):
        batch = module.trainer.precision_plugin.convert_input(batch)
        with evaluating(module):  # a transfer hook may augment `if self.training`
            batch = module.transfer_batch_to_device(module.on_before_batch_transfer(batch, 0), module.device, 0)
            batch = module.on_after_batch_transfer(batch, 0)
        yield batch


def spread(size: int, most: int | None) -> list[int]:
    """At most `most` indices below `size`: a random choice, but always the same."""
    if most is None or most >= size:
        return list(range(size))
    return torch.randperm(size, generator=torch.Generator().manual_seed(0))[:most].tolist()


class TrainingData:
    """The samples that a trainer's training loader draws from. Every rank must make it."""

    def __init__(self, trainer: Trainer, module: LightningModule, user: str) -> None:
        loader = trainer.train_dataloader
        dataset = getattr(loader, "dataset", None)
        if not isinstance(loader, DataLoader) or isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            raise UserError(f"{user} needs the training data as one DataLoader over a map-style dataset.")
        self.module, self.loader = module, loader
        self.indices = _training_indices(trainer, loader, len(dataset))  # in the dataset, in rising order
        self.size = len(self.indices)
        self.batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 32)

    def batches(self, positions: Sequence[int]) -> Iterator[Any]:
        indices = [self.indices[position] for position in positions]
        return batches(self.module, self.loader.dataset, indices, self.batch_size, self.loader.collate_fn)

    def example(self) -> Any:
        return next(self.batches(spread(self.size, 2)))


def _training_indices(trainer: Trainer, loader: DataLoader[Any], size: int) -> Sequence[int]:
    """A sampler may keep a part of the dataset for validation, and a callback must not learn from that part."""
    sampler: Any = loader.batch_sampler or loader.sampler
    yields_batches = loader.batch_sampler is not None
    if type(sampler) is BatchSampler:
        sampler, yields_batches = unsharded(sampler.sampler), False
    if type(sampler) in (SequentialSampler, RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is DistributedSampler:
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    if type(sampler) is WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().tolist()
    # A copy draws one epoch, so that the sampler itself goes on as it would have.
    with own_randomness(0, trainer.strategy.root_device):
        drawn = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
        drawn = chain.from_iterable(drawn) if yields_batches else drawn
        indices = {int(index) for index in islice(drawn, MOST_PASSES * size)}
    return sorted(set().union(*gather(trainer, indices)))


def gather(trainer: Trainer, value: Any) -> list[Any]:
    """Every rank's value, in rank order, with its type and precision kept."""
    return [trainer.strategy.broadcast(value, src=rank) for rank in range(trainer.world_size)]
