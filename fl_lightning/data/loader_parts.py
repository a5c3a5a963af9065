"""Some of the samples of a DataModule's loader, in a loader of the same kind."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from fl_common.errors import UserError
from fl_lightning.data.seeded_loaders import WORKER_OPTIONS, positions_of
from fl_lightning.data.shard import Shard


class LoaderParts:
    """`rows` count the samples that the loader draws from, in the order of its dataset."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._owner = shard, type(shard.datamodule).__name__
        if shard.members != [shard] or shard.loader is None or not shard.is_complete:
            raise UserError(
                f"The samples of {self._owner} cannot be divided, since they do not come as one DataLoader with a "
                "fixed set of samples. Give each client a DataModule under `sites:`, and leave out holdout and "
                "client_holdout."
            )
        self._loader, self._positions = shard.loader, positions_of(shard.loader, self._owner)[0]

    def for_training(self, rows: np.ndarray) -> Shard:
        if not len(rows):
            return self._shard.part(rows)
        positions = self._positions[rows]
        if own_way := getattr(self._shard.datamodule, "train_dataloader_of", None):
            return self._marked(own_way(positions.tolist()))
        loader = self._loader
        order = self._order(positions)
        return self._marked(self._new(positions, batch_size=loader.batch_size, drop_last=loader.drop_last, **order))

    def for_scoring(self, rows: np.ndarray) -> Shard | None:
        """Each sample once, in order."""
        if not len(rows):
            return None
        return self._marked(self._new(self._positions[rows], batch_size=self._shard.batch_size(1)))

    def _order(self, positions: np.ndarray) -> dict[str, Any]:
        sampler: Any = self._loader.sampler
        kind = type(sampler) if type(self._loader.batch_sampler) is BatchSampler and self._loader.batch_size else None
        if kind in (SequentialSampler, SubsetRandomSampler):
            return {"shuffle": kind is SubsetRandomSampler}
        if kind not in (RandomSampler, WeightedRandomSampler):
            raise UserError(
                f"{self._owner} has a custom sampler, which cannot be rebuilt for one client's part of the samples. "
                "Give it a method train_dataloader_of(rows), or give each client a DataModule under `sites:`."
            )
        draws = max(1, round(sampler.num_samples * len(positions) / len(self._positions)))
        if kind is RandomSampler:
            return {"sampler": RandomSampler(range(len(positions)), sampler.replacement, draws)}
        return {"sampler": WeightedRandomSampler(sampler.weights[positions], draws, sampler.replacement)}

    def _new(self, positions: np.ndarray, **options: Any) -> DataLoader[Any]:
        loader = self._loader
        options |= {name: getattr(loader, name) for name in WORKER_OPTIONS}
        return DataLoader(Subset(loader.dataset, positions.tolist()), collate_fn=loader.collate_fn, **options)

    def _marked(self, loader: DataLoader[Any]) -> Shard:
        shard = Shard.of(loader, self._owner)
        return replace(shard, datamodule=self._shard.datamodule, searched=self._shard.searched)
