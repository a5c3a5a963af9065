"""A shard as the loaders that Lightning's Trainer takes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch.utils.data import DataLoader, Dataset, Sampler, Subset

from fl_lightning.data.several_loaders import CYCLING, SeveralLoaders
from fl_lightning.data.shard import Shard
from fl_lightning.site.solo_trainer import lightning_of

Order = Callable[[int], np.ndarray]  # from an epoch to its permutation of the samples


class _Samples(Dataset[Any]):
    """To hooks, it has the attributes of the client's dataset, or those of a Subset if it is a part of one."""

    def __init__(self, shard: Shard, device: torch.device, training: bool) -> None:
        vars(self).update(_shard=shard, _read_batch=partial(shard.batch, device=device, training=training))

    def _as_given(self) -> Any:
        source, indices = self._shard.source, self._shard.indices
        return source if np.array_equal(indices, np.arange(len(source))) else Subset(source, indices.tolist())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._as_given(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._as_given(), name, value)

    def __len__(self) -> int:
        return len(self._shard)

    def __getitem__(self, position: int) -> Any:
        return self._shard.source[int(self._shard.indices[position])]

    def __getitems__(self, positions: Sequence[int]) -> Any:
        """A whole batch, which needs no collating."""
        return self._read_batch(positions)


class _Shuffle(Sampler[int]):
    def __init__(self, order: Order, size: int) -> None:
        self.order, self.size, self.epoch, self.skipped = order, size, 0, 0

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self.skipped = epoch, 0

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[int]:
        return iter(self.order(self.epoch)[self.skipped :].tolist())


def _as_it_is(batch: Any) -> Any:
    return batch


def _plain_loader(shard: Shard, batch_size: int, device: torch.device, order: Order | None) -> DataLoader[Any]:
    samples = _Samples(shard, device, training=order is not None)
    sampler = _Shuffle(order, len(shard)) if order else None
    # A generator of its own, or each epoch would draw a number from the stream that dropout uses.
    return DataLoader(samples, batch_size, sampler=sampler, collate_fn=_as_it_is, generator=torch.Generator())


def evaluation_loaders(shard: Shard, batch_size: int, device: torch.device) -> Any:
    """One loader, or a list of them."""
    loaders = [own.seeded_loader(0) or _plain_loader(own, batch_size, device, None) for own in shard.members]
    return loaders if len(loaders) > 1 else loaders[0]


def training_loaders(
    module: Any,
    shard: Shard,
    seeded: Any,
    batch_size: int,
    device: torch.device,
    order: Order,
    start: tuple[int, int] = (0, 0),
) -> Any:
    """`seeded` is the shard's `seeded_loader`. The first batch is the one at `start`: an epoch, and a batch of it."""
    epoch, batches = start
    if seeded is None:
        loader = _plain_loader(shard, batch_size, device, order)
        vars(loader.sampler).update(epoch=epoch, skipped=batches * batch_size)
        return loader
    mode = shard.mode if isinstance(shard, SeveralLoaders) else CYCLING
    apply_to_collection(
        seeded, DataLoader, lambda own: own.batch_sampler.go_on_from(epoch, batches, cycles=mode == CYCLING)
    )
    if mode == CYCLING:
        return seeded
    return import_module(f"{lightning_of(module).__name__}.utilities").CombinedLoader(seeded, mode)
