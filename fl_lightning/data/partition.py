"""Ways to split samples among clients. Each returns one sorted index array a client, disjoint and complete."""

from collections.abc import Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np

from fl_callbacks._helpers.errors import UserError, check_count, check_range
from fl_callbacks._helpers.files import read_json, write_json

__all__ = ["by_client", "dirichlet", "iid", "load", "save", "shards"]


def iid(labels: Sized, clients: int, seed: int = 0) -> list[np.ndarray]:
    """Random parts of equal size."""
    _check_room(len(labels), clients, 1, seed)
    return [np.sort(part) for part in np.array_split(np.random.default_rng(seed).permutation(len(labels)), clients)]


def dirichlet(labels: Any, clients: int, alpha: float, seed: int = 0, min_size: int = 1) -> list[np.ndarray]:
    """Each class is shared out in proportions drawn from Dir(alpha): the smaller alpha, the more skewed.

    A client left below `min_size` is topped up from the largest holding of its own main class, which keeps the skew.
    """
    check_range("alpha", alpha, exclusive=True)
    members = _groups(labels)
    _check_room(sum(map(len, members)), clients, min_size, seed)
    rng = np.random.default_rng(seed)
    # Gamma(alpha) draws in log space, where a tiny alpha cannot underflow to 0 / 0.
    shape = (len(members), clients)
    logs = np.log(rng.gamma(alpha + 1, size=shape)) + np.log1p(-rng.random(shape)) / alpha
    shares = np.exp(logs - logs.max(1, keepdims=True))
    shares /= shares.sum(1, keepdims=True)
    counts = np.stack([rng.multinomial(len(rows), share) for rows, share in zip(members, shares, strict=True)])
    _top_up(counts, logs, min_size)
    owners = np.empty(counts.sum(), dtype=np.int64)
    for rows, row_counts in zip(members, counts, strict=True):
        owners[rng.permutation(rows)] = np.repeat(np.arange(clients), row_counts)
    return _split_by(owners, clients)


def shards(labels: Any, clients: int, shards_per_client: int = 2, seed: int = 0) -> list[np.ndarray]:
    """Samples are sorted by label and cut into equal shards, of which each client draws `shards_per_client`."""
    check_count("shards_per_client", shards_per_client)
    members = _groups(labels)
    _check_room(sum(map(len, members)), clients, shards_per_client, seed)
    rng = np.random.default_rng(seed)
    pieces = np.array_split(np.concatenate([rng.permutation(rows) for rows in members]), clients * shards_per_client)
    hands = rng.permutation(len(pieces)).reshape(clients, shards_per_client)
    return [np.sort(np.concatenate([pieces[piece] for piece in hand])) for hand in hands]


def by_client(ids: Any) -> list[np.ndarray]:
    """One part for each distinct id, in the ids' sorted order."""
    return _groups(ids)


def save(parts: Sequence[np.ndarray], path: str | Path) -> None:
    write_json(Path(path), {"clients": [np.asarray(part).tolist() for part in parts]}, indent=None)


def load(path: str | Path) -> list[np.ndarray]:
    parts = read_json(Path(path)).get("clients")
    if not isinstance(parts, list) or not all(
        isinstance(part, list) and all(type(index) is int and index >= 0 for index in part) for part in parts
    ):
        raise UserError(f'{path} is not a partition: "clients" must hold a list of sample indices for each client.')
    return [np.array(part, dtype=np.int64) for part in parts]


def _groups(labels: Any) -> list[np.ndarray]:
    values = np.asarray(labels.cpu() if hasattr(labels, "cpu") else labels)
    if values.ndim != 1 or not len(values):
        raise UserError(f"Labels must be one value a sample, not an array of shape {values.shape}.")
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise UserError(f"The label of sample {int(np.isnan(values).argmax())} is NaN.")
    distinct, codes = np.unique(values, return_inverse=True)
    return _split_by(codes, len(distinct))


def _split_by(owners: np.ndarray, count: int) -> list[np.ndarray]:
    return np.split(np.argsort(owners, kind="stable"), np.bincount(owners, minlength=count).cumsum()[:-1])


def _check_room(samples: int, clients: int, min_size: int, seed: int) -> None:
    check_count("clients", clients)
    check_count("min_size", min_size, 0)
    check_count("seed", seed, 0)
    if clients > samples:
        raise UserError(f"There are more clients ({clients}) than samples ({samples}). Use fewer clients.")
    if clients * min_size > samples:
        raise UserError(
            f"{clients} clients with a min_size of {min_size} need {clients * min_size} samples, and there are "
            f"{samples}. Use fewer clients or a smaller minimum."
        )


def _top_up(counts: np.ndarray, liking: np.ndarray, min_size: int) -> None:
    sizes = counts.sum(0)
    for client in map(int, np.flatnonzero(sizes < min_size)):
        for label in np.lexsort((-liking[:, client], -counts[:, client])):
            while (missing := min_size - sizes[client]) > 0:
                spare = np.minimum(counts[label], sizes - min_size)
                donor = int(spare.argmax())
                if (moved := min(missing, spare[donor])) <= 0:
                    break
                counts[label, [donor, client]] += (-moved, moved)
                sizes[[donor, client]] += (-moved, moved)
            if sizes[client] >= min_size:
                break
