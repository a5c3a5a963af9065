"""Fingerprints that show whether data has changed."""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fl_common.isolation import CPU, own_randomness
from fl_common.plain_values import digest_of
from fl_common.steps import tensors_in
from fl_lightning.data.shard import Shard, hash_tensors

# Of datasets whose content can be had only sample by sample, so much is read, evenly spread.
MOST_SAMPLES, MOST_BYTES = 20_000, 64 << 20


def fingerprint(shards: Sequence[Shard]) -> str:
    """Identifies data by its indices and content. Of a dataset of unknown kind, three samples stand for the content."""
    digest, seen = hashlib.sha256(), set()
    for shard in shards:
        digest.update(repr((len(shard), len(shard.source))).encode() + shard.indices.tobytes())
        if len(shard) and id(shard.source) not in seen:
            seen.add(id(shard.source))
            digest.update((shard.content_hash() or shard.trial_hash()).encode())
    return digest.hexdigest()[:16]


def sample_fingerprint(shards: Sequence[Shard]) -> str:
    """Slower than `fingerprint`, since it reads many samples of a dataset of unknown kind."""
    one_of_each = {(id(shard.source), shard.collate is None): shard for shard in shards}
    contents = {origin: shard.content_hash() for origin, shard in one_of_each.items()}
    unknown = [shard for shard in shards if contents[id(shard.source), shard.collate is None] is None and len(shard)]
    parts = [*contents.values(), hashlib.sha256(b"|".join(shard.indices.tobytes() for shard in shards)).hexdigest()]
    if unknown:
        ends = np.cumsum(list(map(len, unknown)))
        with own_randomness(0):
            size = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(unknown[0].batch([0], CPU)))
            count = max(1, min(ends[-1], MOST_SAMPLES, MOST_BYTES // max(size, 1)))
            for position in np.linspace(0, ends[-1] - 1, count).round().astype(int):
                owner = np.searchsorted(ends, position, side="right")
                parts.append(hash_tensors(tensors_in(unknown[owner].batch([position - ends[owner]], CPU))))
    return digest_of(parts)


def pooled_fingerprint(shards: Sequence[Shard]) -> str | None:
    """The same for any division of the same samples, where that can be told: they are parts of one dataset, or
    tensors."""
    sources = list({id(shard.source): shard for shard in shards if len(shard)}.values())
    if all(type(shard.source) is TensorDataset and shard.content_hash() for shard in sources):
        tables = [shard.source.tensors for shard in sources]
        if all(tensor.layout == torch.strided for tensors in tables for tensor in tensors):
            return digest_of(sum(map(_sum_of_row_hashes, tables)))
    if len(sources) == 1:
        return sample_fingerprint([replace(sources[0], indices=np.arange(len(sources[0].source)))])
    return None


def _sum_of_row_hashes(tensors: Sequence[torch.Tensor]) -> int:
    columns = [own.detach().cpu().reshape(len(own), -1).contiguous().view(-1).view(torch.uint8) for own in tensors]
    checksums = [0] * len(tensors[0])
    for column in columns:
        rows = column.numpy().reshape(len(checksums), -1)
        checksums = [zlib.crc32(row.data, before) for row, before in zip(rows, checksums, strict=True)]
    return sum(checksums)
