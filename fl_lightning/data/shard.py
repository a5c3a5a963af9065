"""A client's samples, and how they are put into batches."""

import copy
import hashlib
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from fl_common.errors import UserError
from fl_common.isolation import CPU, own_randomness, patched
from fl_common.steps import TRANSFER_HOOKS, are_labels, labels_of, map_tensors, overrides, targets_of, tensors_in
from fl_lightning.core.plan import ClientInfo
from fl_lightning.data.generators import generators_in, seed_generators
from fl_lightning.data.seeded_loaders import (
    SeededBatches,
    check_loader,
    positions_of,
    seeded_loader,
    with_own_generators,
)

BLOCK_PIXELS = 1 << 16
HASHED_BYTES = 1 << 22


def is_image_set(source: Any) -> bool:
    """Whether this is `data.ImageSet` itself. A subclass may read its samples in a way of its own."""
    return "reads_whole_batches" in vars(type(source))


@dataclass(eq=False)
class Shard:
    """The rows `indices` of a map-style dataset `source`."""

    source: Any
    indices: np.ndarray
    collate: Callable[..., Any] | None = None  # in place of torch's default
    loader: DataLoader[Any] | None = None  # the user's, which decides the batches of training and evaluation
    datamodule: Any = None  # that it came from
    flipped: int = 0  # if not 0, each label y is read as flipped - 1 - y
    is_complete: bool = True  # false if its loader's sampler draws other rows in each epoch
    # The generators that were found, by their holders. Shards share this, since many may have one large source.
    searched: dict[tuple[int, ...], tuple[Any, list[Any]]] = field(default_factory=dict)

    @classmethod
    def of(cls, dataset: Any, name: str, collate: Callable[..., Any] | None = None) -> "Shard":
        """A DataLoader brings its own `collate`."""
        if isinstance(dataset, Shard):
            return dataset
        if isinstance(dataset, DataLoader):
            check_loader(dataset, name)
            positions, is_complete = positions_of(dataset, name)
            subset = Subset(dataset.dataset, positions)  # type: ignore[arg-type]
            return replace(cls.of(subset, name, dataset.collate_fn), loader=dataset, is_complete=is_complete)
        indices, collate = None, None if collate is default_collate else collate
        while type(dataset) is Subset:
            own = np.asarray(dataset.indices, dtype=np.int64)
            if indices is not None:
                _check_within(indices, len(own), name)
            indices, dataset = own if indices is None else own[indices], dataset.dataset
        if isinstance(dataset, IterableDataset) or not all(
            hasattr(dataset, method) for method in ("__len__", "__getitem__")
        ):
            raise UserError(
                f"{name} must be a map-style Dataset with a length, or a DataLoader, not a {type(dataset).__name__}."
            )
        size = len(dataset)
        if indices is None:
            return cls(dataset, np.arange(size), collate)
        _check_within(indices, size, name)
        return cls(dataset, indices % max(size, 1), collate)

    @classmethod
    def union(cls, shards: Sequence["Shard"]) -> "Shard":
        """The samples of all, without their loaders."""
        collate = next(filter(len, shards), shards[0]).collate
        for shard in filter(len, shards):
            if shard.transfer_hooks:
                raise UserError(f"The clients' DataModules have {shard.transfer_hooks[0]}, so they cannot be pooled.")
            if shard.collate is not collate and shard.trial_hash() != replace(shard, collate=collate).trial_hash():
                raise UserError("The clients' collate functions differ, so their samples cannot be pooled.")
        if all(shard.source is shards[0].source for shard in shards):
            return cls(shards[0].source, np.concatenate([shard.indices for shard in shards]), collate)
        parts = [Subset(shard.source, shard.indices.tolist()) for shard in shards]
        return cls.of(ConcatDataset(parts), "The union", collate)

    def __len__(self) -> int:
        return len(self.indices)

    def part(self, positions: Any) -> "Shard":
        return Shard(
            self.source,
            self.indices[positions],
            self.collate,
            None,
            self.datamodule,
            self.flipped,
            searched=self.searched,
        )

    @property
    def generators(self) -> list[Any]:
        """The random generators that reading its samples may draw from."""
        is_plain = type(self.source) is TensorDataset or is_image_set(self.source)
        if is_plain and self.collate is None:
            return []
        return self._generators_in(None if is_plain else self.source, self.collate)

    def _generators_in(self, *holders: Any) -> list[Any]:
        if (key := tuple(map(id, holders))) not in self.searched:
            self.searched[key] = holders, generators_in(*holders)  # the holders are kept, so that their ids stay theirs
        return self.searched[key][1]

    def __getstate__(self) -> dict[str, Any]:
        """Another process has other generators in its classes and globals."""
        return vars(self) | {"searched": {}}

    @property
    def transfer_hooks(self) -> list[str]:
        """Those of its DataModule."""
        return [] if self.datamodule is None else [hook for hook in TRANSFER_HOOKS if overrides(self.datamodule, hook)]

    @contextmanager
    def attached_to(self, module: Any, trainer: Any) -> Iterator[Any]:
        """Yields a new copy of its DataModule, if it has one. As in Lightning, that one's transfer hooks take the place
        of the module's."""
        if self.datamodule is None:
            yield None
            return
        twin = copy.copy(self.datamodule)
        twin.trainer = trainer
        if self.transfer_hooks and (generators := self._generators_in(self.datamodule)):
            seed_generators(generators, random.getrandbits(63))
        with patched(module, **{hook: getattr(twin, hook) for hook in self.transfer_hooks}):
            yield twin

    @property
    def members(self) -> list["Shard"]:
        """One for each of its loaders."""
        return [self]

    @cached_property
    def loader_batch_sizes(self) -> list[int]:
        assert self.loader is not None
        return list(map(len, SeededBatches(self.loader.batch_sampler, self.loader.dataset, 0))) if len(self) else []

    def batch_size(self, default: int) -> int:
        if self.loader is None:
            return default
        return self.loader.batch_size or max(self.loader_batch_sizes, default=default)

    def batches_an_epoch(self, batch_size: int) -> int:
        return len(self.loader_batch_sizes) if self.loader is not None else math.ceil(len(self) / batch_size)

    def describe(self) -> ClientInfo:
        prepares = any(member.collate is not None for member in self.members) or bool(self.transfer_hooks)
        info = ClientInfo(len(self), is_repeatable=self.is_repeatable, prepares_batches=prepares)
        if self.members[0].loader is None:
            return info
        return replace(info, loader_batch_size=self.batch_size(1), loader_batches=self.batches_an_epoch(1))

    def seeded_loader(self, seed: int, *, order_seed: int | None = None, first_epoch: int = 0) -> Any:
        """A new copy of the user's loader, if there is one."""
        if self.loader is None:
            return None
        then = self.relabelled if self.flipped else None
        return seeded_loader(
            self.loader, self.generators, seed, order_seed=order_seed, first_epoch=first_epoch, then=then
        )

    def evaluation_batches(self, size: int) -> list["Shard"]:
        """Always the same: those of its loader under a fixed seed, or else of this size."""
        if self.loader is None:
            return [self.part(slice(start, start + size)) for start in range(0, len(self), size)]
        whole = Shard.of(self.loader.dataset, "A loader's data", self.collate)
        whole.datamodule, whole.searched = self.datamodule, self.searched
        return [whole.part(batch) for batch in SeededBatches(self.loader.batch_sampler, self.loader.dataset, 0)]

    @property
    def is_repeatable(self) -> bool:
        """Whether a sample is known to come out the same on every read."""
        is_plain = type(self.source) is TensorDataset or (is_image_set(self.source) and not self.source.augment)
        return is_plain and self.collate is None and not self.transfer_hooks

    def batch(self, positions: Any, device: torch.device, *, training: bool = False) -> Any:
        return self.relabelled(self._read(self.indices[positions], device, training))

    def relabelled(self, batch: Any) -> Any:
        if not self.flipped:
            return batch
        targets = targets_of(batch)
        return map_tensors(batch, lambda tensor: self._flip(tensor) if tensor is targets else tensor)

    def _flip(self, labels: Tensor) -> Tensor:
        return torch.where(labels < 0, labels, self.flipped - 1 - labels)

    def _read(self, rows: np.ndarray, device: torch.device, training: bool) -> Any:
        if self.generators:
            seed_generators(self.generators, random.getrandbits(63))
        if is_image_set(self.source):
            images, labels = self.source.batch(rows, CPU if self.collate else device, training=training)
            if self.collate is None:
                return [images, labels]
            samples = list(zip(images, labels.tolist(), strict=True))
        elif type(self.source) is TensorDataset and self.collate is None:
            index = torch.from_numpy(rows)
            return [_rows_of(tensor, index).to(device, non_blocking=True) for tensor in self.source.tensors]
        else:
            fetch_all = getattr(self.source, "__getitems__", None)
            samples = fetch_all(rows.tolist()) if fetch_all else [self.source[row] for row in rows.tolist()]
        return move_data_to_device((with_own_generators(self.collate) or _stacked)(samples), device)

    def batches(self, size: int, device: torch.device, order: Any = None, *, training: bool = False) -> Iterator[Any]:
        order = np.arange(len(self)) if order is None else np.asarray(order)
        block = size
        if is_image_set(self.source) and self.collate is None:  # small images are prepared several batches at a time
            block *= max(1, BLOCK_PIXELS // (size * (self.source.size or self.source.pixels.shape[1]) ** 2))
        for start in range(0, len(order), block):
            batch = self.batch(order[start : start + block], device, training=training)
            yield from [batch] if block == size else map(list, zip(*(part.split(size) for part in batch), strict=True))

    def content_hash(self) -> str | None:
        """Of all of the source's content, where that is cheap and decides the batches."""
        if self.collate is not None or self.flipped or self.transfer_hooks:
            return None
        if is_image_set(self.source):
            return self.source.fingerprint()
        return hash_tensors(self.source.tensors) if type(self.source) is TensorDataset else None

    def trial_hash(self) -> str:
        """Of three of its samples."""
        with own_randomness(0):
            return hash_tensors(tensors_in(self.batch([0, len(self) // 2, -1], CPU)))

    def known_labels(self) -> Tensor | None:
        """The labels, if they can be had without reading the samples."""
        if self.flipped:
            return None if (plain := replace(self, flipped=0).known_labels()) is None else self._flip(plain)
        if self.collate is not None or self.transfer_hooks:
            return None
        if is_image_set(self.source):
            return torch.from_numpy(self.source.targets[self.indices])
        if type(self.source) is TensorDataset and len(self.source.tensors) > 1 and are_labels(self.source.tensors[1]):
            return self.source.tensors[1][self.indices].long().flatten().cpu()
        return None

    def labels(self) -> Tensor:
        return self._read_labels if (known := self.known_labels()) is None else known

    @cached_property
    def _read_labels(self) -> Tensor:
        with own_randomness(0):
            return torch.cat([labels_of(batch) for batch in self.batches(256, CPU)])


def _rows_of(tensor: Tensor, index: Tensor) -> Tensor:
    index = index.to(tensor.device, non_blocking=True)  # left to indexing, the copy would wait for the GPU
    is_plain = tensor.layout == torch.strided and tensor.is_contiguous()
    return tensor.index_select(0, index) if is_plain else tensor[index]


def _check_within(indices: np.ndarray, size: int, name: str) -> None:
    if len(indices) and not -size <= indices.min() <= indices.max() < size:
        raise UserError(f"{name} has indices outside its dataset of {size} samples.")


def _stacked(samples: Any) -> Any:
    try:
        return default_collate(samples)
    except (RuntimeError, TypeError) as error:
        raise UserError(
            f"The samples cannot be stacked ({error}). Give the trainer or your DataLoaders a collate_fn that pads "
            "them. That is needed even with a batch size of 1, since trial steps before round 1 take several samples."
        ) from error


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        if tensor.layout != torch.strided:
            sparse = tensor.to_sparse_coo().coalesce()
            digest.update(hash_tensors([sparse.indices(), sparse.values()]).encode())
            continue
        packed = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
        for piece in packed.view(torch.uint8).split(HASHED_BYTES):
            digest.update(piece.to(CPU, copy=True).numpy().data)  # to NumPy, a frozen base would count as written
    return digest.hexdigest()
