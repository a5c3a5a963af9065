"""Batches for a callback's own passes, which leave the trainer's loaders alone."""

from collections.abc import Iterator, Sequence, Sized
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fl_common.errors import UserError
from fl_common.isolation import evaluating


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
    """The dataset behind a trainer's training loader."""

    def __init__(self, trainer: Trainer, module: LightningModule, user: str) -> None:
        loader = trainer.train_dataloader
        dataset = getattr(loader, "dataset", None)
        if not isinstance(loader, DataLoader) or isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            raise UserError(f"{user} needs the training data as one DataLoader over a map-style dataset.")
        self.module, self.loader, self.size = module, loader, len(dataset)
        self.batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 32)

    def batches(self, indices: Sequence[int]) -> Iterator[Any]:
        return batches(self.module, self.loader.dataset, indices, self.batch_size, self.loader.collate_fn)

    def example(self) -> Any:
        return next(self.batches(spread(self.size, 2)))


def gather(trainer: Trainer, value: Any) -> list[Any]:
    """Every rank's value, in rank order, with its type and precision kept."""
    return [trainer.strategy.broadcast(value, src=rank) for rank in range(trainer.world_size)]
