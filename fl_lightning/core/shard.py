"""A client's samples, batched without a DataLoader."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from fl_callbacks._helpers.errors import UserError
from fl_callbacks._helpers.isolation import CPU, own_randomness
from fl_callbacks._helpers.steps import are_labels, labels_of, tensors_in

BLOCK_PIXELS = 1 << 16


def is_image_set(source: Any) -> bool:
    """Whether this is `data.ImageSet` itself. A subclass may read its samples in a way of its own."""
    return "reads_whole_batches" in vars(type(source))


@dataclass(eq=False)
class Shard:
    """The rows `indices` of a map-style dataset `source`."""

    source: Any
    indices: np.ndarray

    @classmethod
    def of(cls, dataset: Any, name: str) -> "Shard":
        if isinstance(dataset, Shard):
            return dataset
        if isinstance(dataset, DataLoader | IterableDataset) or not all(
            hasattr(dataset, method) for method in ("__len__", "__getitem__")
        ):
            raise UserError(f"{name} must be a map-style Dataset with a length, not a {type(dataset).__name__}.")
        indices = None
        while type(dataset) is Subset:
            own = np.asarray(dataset.indices, dtype=np.int64)
            indices, dataset = own if indices is None else own[indices], dataset.dataset
        size = len(dataset)
        if indices is None:
            return cls(dataset, np.arange(size))
        if len(indices) and not -size <= indices.min() <= indices.max() < size:
            raise UserError(f"{name} has indices outside its dataset of {size} samples.")
        return cls(dataset, indices % max(size, 1))

    @classmethod
    def union(cls, shards: Sequence["Shard"]) -> "Shard":
        if all(shard.source is shards[0].source for shard in shards):
            return cls(shards[0].source, np.concatenate([shard.indices for shard in shards]))
        return cls.of(ConcatDataset([Subset(shard.source, shard.indices.tolist()) for shard in shards]), "The union")

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def is_repeatable(self) -> bool:
        """Whether a sample is known to come out the same on every read."""
        return type(self.source) is TensorDataset or (is_image_set(self.source) and not self.source.augment)

    def batch(self, positions: Any, device: torch.device, *, training: bool = False) -> Any:
        rows = self.indices[positions]
        if is_image_set(self.source):
            return list(self.source.batch(rows, device, training=training))
        if type(self.source) is TensorDataset:
            index = torch.from_numpy(rows)
            return [tensor[index].to(device, non_blocking=True) for tensor in self.source.tensors]
        fetch_all = getattr(self.source, "__getitems__", None)
        samples = fetch_all(rows.tolist()) if fetch_all else [self.source[row] for row in rows.tolist()]
        return move_data_to_device(default_collate(samples), device)

    def batches(self, size: int, device: torch.device, order: Any = None, *, training: bool = False) -> Iterator[Any]:
        order = np.arange(len(self)) if order is None else np.asarray(order)
        block = size
        if is_image_set(self.source):  # small images are prepared several batches at a time
            block *= max(1, BLOCK_PIXELS // (size * (self.source.size or self.source.pixels.shape[1]) ** 2))
        for start in range(0, len(order), block):
            batch = self.batch(order[start : start + block], device, training=training)
            yield from [batch] if block == size else map(list, zip(*(part.split(size) for part in batch), strict=True))

    def known_labels(self) -> Tensor | None:
        """The labels, if they can be had without reading the samples."""
        if is_image_set(self.source):
            return torch.from_numpy(self.source.targets[self.indices])
        if type(self.source) is TensorDataset and len(self.source.tensors) > 1 and are_labels(self.source.tensors[1]):
            return self.source.tensors[1][self.indices].long().flatten().cpu()
        return None

    def labels(self) -> Tensor:
        if (known := self.known_labels()) is not None:
            return known
        with own_randomness(0):
            return torch.cat([labels_of(batch) for batch in self.batches(256, CPU)])


def content_hash(source: Any) -> str | None:
    """A hash of all of a dataset's content, for the kinds where that is cheap."""
    if is_image_set(source):
        return source.fingerprint()
    return hash_tensors(source.tensors) if type(source) is TensorDataset else None


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        if tensor.layout != torch.strided:
            sparse = tensor.to_sparse_coo().coalesce()
            digest.update(hash_tensors([sparse.indices(), sparse.values()]).encode())
            continue
        packed = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
        digest.update(packed.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def fingerprint(shards: Sequence[Shard]) -> str:
    """Identifies data by its indices and content. Of a dataset of unknown kind, three samples stand for the content."""
    digest, seen = hashlib.sha256(), set()
    for shard in shards:
        digest.update(repr((len(shard), len(shard.source))).encode() + shard.indices.tobytes())
        if len(shard) and id(shard.source) not in seen:
            seen.add(id(shard.source))
            if (content := content_hash(shard.source)) is None:
                with own_randomness(0):
                    content = hash_tensors(tensors_in(shard.batch([0, len(shard) // 2, -1], CPU)))
            digest.update(content.encode())
    return digest.hexdigest()[:16]
