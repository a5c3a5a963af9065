"""Features that are computed once, shared among the ranks and cached on disk."""

import hashlib
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from torch.utils.data import TensorDataset

from fl_callbacks.maths.wide_head import WideHead
from fl_common.console import progress
from fl_common.errors import UserError
from fl_common.files import load_tree, save_tree
from fl_common.isolation import CPU, derive_seed, evaluating, seed_all
from fl_common.steps import copy_of, labels_of
from fl_common.versions import FORMAT_VERSION
from fl_lightning.core.working_model import WorkingModel
from fl_lightning.data.decoding import cache_folder
from fl_lightning.data.shard import Shard, hash_tensors
from fl_lightning.folding import for_inference

WORTH_CACHING_SECONDS = 1.0


def backbone_hash(working: WorkingModel) -> str:
    head = {id(parameter) for parameter in working.probe.head.parameters()}
    return hash_tensors(t for t in (*working.module.parameters(), *working.module.buffers()) if id(t) not in head)


@torch.no_grad()
def features_of(working: WorkingModel, batch: Any, index: int) -> tuple[Tensor, Tensor]:
    """The features and labels of a batch that is kept for later, whatever this worker ran before it."""
    working.ready.restore()
    seed_all(derive_seed(working.plan.seed, "features", index), working.device)
    batch = working.prepared(move_data_to_device(copy_of(batch), CPU if working.transfer_hooks else working.device))
    with evaluating(working.module), working.autocast():
        return working.probe.features(batch).cpu(), labels_of(batch).cpu()


def _origin(shard: Shard) -> tuple[int, ...]:
    return id(shard.source), id(shard.collate), shard.flipped, id(shard.datamodule) if shard.transfer_hooks else 0


class Embedding:
    """The features of a group of shards. They are taken in batches that do not depend on the split."""

    def __init__(self, working: WorkingModel, shards: Sequence[Shard], head: WideHead | None) -> None:
        self.working, self.head, self._shards = working, head, shards
        by_source = defaultdict(list)
        for shard in shards:
            by_source[_origin(shard)].append(shard)
        self._parts = {
            key: replace(group[0], indices=np.unique(np.concatenate([shard.indices for shard in group])), loader=None)
            for key, group in by_source.items()
        }
        self._probe = for_inference(working.probe, working.example_of(max(shards, key=len)), working.copied)
        self._size = working.inference_batch_size
        self._batches = [(part, start) for part in self._parts.values() for start in range(0, len(part), self._size)]
        self._first = self._compute(0)
        self._path = self._cache_path(slice(None))
        self._seconds = 0.0
        self.features = self.labels = torch.zeros(0)

    @torch.no_grad()
    def _compute(self, index: int) -> tuple[Tensor, Tensor]:
        part, start = self._batches[index]
        working = self.working
        if self._probe is working.probe:
            working.ready.restore()
        seed_all(derive_seed(working.plan.seed, "features", start // self._size), working.device)
        positions = np.arange(start, min(start + self._size, len(part)))
        batch = working.read(part, positions)
        with evaluating(self._probe.module):
            features = self.head.tap(self._probe, batch) if self.head else self._probe.features(batch)
        return features.cpu(), labels_of(batch).cpu()

    def _cache_path(self, columns: slice) -> Any:
        contents = [part.content_hash() for part in self._parts.values()]
        if None in contents:
            return None
        # The first batch's features stand for the code, which weights alone would not show.
        rows = hash_tensors(
            [self._first[0][:, columns], *(torch.from_numpy(part.indices) for part in self._parts.values())]
        )
        key = hashlib.sha256(repr((contents, rows, backbone_hash(self.working))).encode()).hexdigest()[:32]
        return cache_folder() / f"features-v{FORMAT_VERSION}" / f"{key}.safetensors"

    def load(self) -> bool:
        with suppress(UserError):
            if self._path:
                self.features, self.labels = load_tree(self._path)
        return len(self.labels) > 0

    def compute_own_batches(self, rank: int, ranks: int, shows_progress: bool) -> None:
        """The rows of the other ranks stay zero, so that a sum over the ranks completes them."""
        began, row = time.perf_counter(), 0
        count = sum(map(len, self._parts.values()))
        self.features = self._first[0].new_zeros(count, self._first[0].shape[1])
        self.labels = torch.zeros(count, dtype=torch.long)
        for index, (part, start) in enumerate(progress(self._batches, "Computing features", hidden=not shows_progress)):
            rows = slice(row, row := row + min(self._size, len(part) - start))
            if index % ranks == rank:
                self.features[rows], self.labels[rows] = self._compute(index) if index else self._first
        self._seconds = time.perf_counter() - began

    def save(self) -> None:
        if self._path and self._seconds > WORTH_CACHING_SECONDS:
            with suppress(UserError):  # a full cache disk is no reason to stop
                save_tree(self._path, (self.features, self.labels))
                if self.head:  # the own head's input is among the parts, and serves runs without this head
                    plain = slice(-self.head.sizes[-1], None)
                    save_tree(self._cache_path(plain), (self.features[:, plain], self.labels))

    @cached_property
    def shards(self) -> list[Shard]:
        """The features of each of the shards."""
        table = TensorDataset(self.features, self.labels)
        offsets = dict(zip(self._parts, np.cumsum([0, *map(len, self._parts.values())]), strict=False))
        return [
            Shard(table, offsets[_origin(shard)] + np.searchsorted(self._parts[_origin(shard)].indices, shard.indices))
            for shard in self._shards
        ]


def _grouped(clients: Sequence[Shard], test: Shard | None) -> list[list[Shard]]:
    """The clients come first and the test set last. One that was held out of the clients' dataset joins their group,
    whose features are then those of the whole dataset: tuning finds them in the cache of the final runs."""
    if test is None or test.members[0].loader is not None or len(test.members) > 1:
        return [list(clients)]
    if test.is_repeatable and len({_origin(shard) for shard in clients}) == 1:
        first = clients[0]
        rows = np.unique(np.concatenate([shard.indices for shard in (*clients, test)]))
        if len(test) < len(rows) == len(first.source) and test.content_hash() == first.content_hash():
            return [[*clients, replace(test, source=first.source)]]
    return [list(clients), [test]]


class Features:
    """The features of a process's training data and test set, for as long as the backbone stays the same."""

    def __init__(self, working: WorkingModel, train: Sequence[Shard], test: Shard | None) -> None:
        self.working, self._train, self._test = working, train, test
        self.groups: list[Embedding] = []
        self.backbone = ""

    def look_up(self) -> list[bool]:
        """For each group: whether this worker has it, or found it on disk."""
        head, backbone = self.working.embedding_head, backbone_hash(self.working)
        if head or not self.groups or self.groups[0].head or backbone != self.backbone:
            groups = [shards for shards in _grouped(self._train, self._test) if shards]
            self.groups, self.backbone = [Embedding(self.working, shards, head) for shards in groups], backbone
        return [len(group.labels) > 0 or group.load() for group in self.groups]

    def compute_alone(self) -> None:
        for index, is_found in enumerate(self.look_up()):
            if not is_found:
                self.groups[index].compute_own_batches(0, 1, shows_progress=False)
                self.groups[index].save()

    @cached_property
    def _positions(self) -> dict[Shard, int]:
        return {shard: position for position, shard in enumerate(self._train)}

    def of(self, train: Shard) -> Shard:
        return self.groups[0].shards[self._positions[train]]

    def of_test_set(self) -> Shard | None:
        """None unless they were taken for the head that predicts, and the backbone has not trained since."""
        if self.groups and not self.working.trains_head_only and backbone_hash(self.working) != self.backbone:
            self.groups = []
        has_test_set = sum(len(group.shards) for group in self.groups) > len(self._train)
        if has_test_set and type(self.groups[-1].head) is type(self.working.predicting_head):
            return self.groups[-1].shards[-1]
        return None
