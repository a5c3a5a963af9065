"""Ways to split samples among clients, in `fl_lightning.partition`.

Each returns a sorted array of indices for each client. Together, these hold every sample once.
"""

import heapq
import logging
import re
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np

from fl_common.errors import UserError, check_choice, check_count, check_range
from fl_common.files import write_json
from fl_common.json_text import parsed_json
from fl_common.limits import check_clients
from fl_common.text import read_text
from fl_common.versions import FORMAT_VERSION, check_version
from fl_lightning.data.names import mix_splits, split_of

__all__ = ["by_client", "dirichlet", "iid", "load", "save", "shards"]
log = logging.getLogger("fl_lightning")


def iid(labels: Sized, clients: int, seed: int = 0) -> list[np.ndarray]:
    """Split the samples at random into parts of equal size.

    Args:
        labels: Anything with one entry for each sample. Only its length is used.
        clients: The number of clients.
        seed: Seeds the split.
    """
    _check_room(len(labels), clients, 1, seed)
    return [np.sort(part) for part in np.array_split(np.random.default_rng(seed).permutation(len(labels)), clients)]


def dirichlet(
    labels: Any, clients: int, alpha: float, seed: int = 0, min_size: int = 1, *, cap: bool = False
) -> list[np.ndarray]:
    """Share out each class in proportions that are drawn from a Dirichlet distribution. The clients' sizes vary too.

    Args:
        labels: The label of each sample.
        clients: The number of clients.
        alpha: The concentration. A smaller value gives more skewed clients.
        seed: Seeds the split.
        min_size: The fewest samples that a client gets. The split is never redrawn: a smaller client is topped up with
            its main class, from the client that can spare the most of it.
        cap: Whether a client that has its even share of all samples gets none of the later classes, as in NIID-Bench
            (Li et al., 2022). The sizes are then much more even.
    """
    check_range("alpha", alpha, exclusive=True)
    members = _groups(labels)
    samples = sum(map(len, members))
    _check_room(samples, clients, min_size, seed)
    rng = np.random.default_rng(seed)
    # Gamma(alpha) draws in log space, where a tiny alpha cannot underflow to 0 / 0.
    shape = (len(members), clients)
    logs = np.log(rng.gamma(alpha + 1, size=shape)) + np.log1p(-rng.random(shape)) / alpha
    counts, sizes = np.zeros(shape, dtype=np.int64), np.zeros(clients, dtype=np.int64)
    for label, rows in enumerate(members):
        log_shares = np.where(sizes < samples / clients, logs[label], -np.inf) if cap else logs[label]
        shares = np.exp(log_shares - log_shares.max())
        counts[label] = rng.multinomial(len(rows), shares / shares.sum())
        sizes += counts[label]
    _top_up(counts, logs, min_size)
    owners = np.empty(counts.sum(), dtype=np.int64)
    for rows, row_counts in zip(members, counts, strict=True):
        owners[rng.permutation(rows)] = np.repeat(np.arange(clients), row_counts)
    return _split_by(owners, clients)


def shards(labels: Any, clients: int, shards_per_client: int = 2, seed: int = 0) -> list[np.ndarray]:
    """Sort the samples by label, cut them into equal shards, and deal these out at random.

    Args:
        labels: The label of each sample.
        clients: The number of clients.
        shards_per_client: The shards that each client gets.
        seed: Seeds the split.
    """
    check_count("shards_per_client", shards_per_client)
    members = _groups(labels)
    _check_room(sum(map(len, members)), clients, shards_per_client, seed)
    rng = np.random.default_rng(seed)
    pieces = np.array_split(np.concatenate([rng.permutation(rows) for rows in members]), clients * shards_per_client)
    hands = rng.permutation(len(pieces)).reshape(clients, shards_per_client)
    return [np.sort(np.concatenate([pieces[piece] for piece in hand])) for hand in hands]


def by_client(ids: Any) -> list[np.ndarray]:
    """Make one client of each distinct id, in the ids' sorted order.

    Args:
        ids: The client of each sample.
    """
    return _groups(ids)


def save(parts: Sequence[Any] | Mapping[Any, Any], path: str | Path, **held_out: Sequence[Any]) -> None:
    """Write a partition as JSON.

    Args:
        parts: Each client's training indices, as a list or as a dict by client.
        path: The file to write.
        held_out: `val=` and `test=` take each client's held-out indices, in the same form.
    """
    write_json(Path(path), as_lists({"clients": parts, **held_out}, path), indent=None)


def as_lists(parts_by_name: Mapping[str, Any], path: str | Path) -> dict[str, list[list[int]]]:
    content = {}
    for name, parts in parts_by_name.items():
        content[name] = [
            sorted(map(int, part)) if isinstance(part, set) else np.asarray(part).tolist() for part in _in_order(parts)
        ]
        _check_indices(content[name], path)
    return content


def load(path: str | Path, split: str = "train") -> list[np.ndarray]:
    """Read a partition that `save` wrote, or another tool's JSON.

    Clients come in the order of their numbers or names. An index that is repeated counts each time, with a warning.

    Args:
        path: The file. Another tool's must hold a list of lists of indices, or a dict of them by client.
        split: "train" gives the training indices. "val" and "test" give those that each client has held out, which may
            be none.
    """
    check_choice("split", split, ("train", "val", "test"))
    content = read(path)
    return parts_in(content, "clients" if split == "train" else split, path)


def read(path: str | Path) -> dict[str, Any]:
    """The file's entries, with the clients' training indices as a list under "clients"."""
    content = parsed_json(read_text(path := Path(path).expanduser()), path)
    if isinstance(content, dict):
        check_version(content.pop("format_version", FORMAT_VERSION), path)
    if not (isinstance(content, dict) and "clients" in content):
        content = {"clients": content}
    check_clients(len(content["clients"]) if isinstance(content["clients"], list | dict) else 0)
    lists = content["clients"] = _in_order(content["clients"])
    _check_indices(lists, path)
    indices, counts = np.unique(np.concatenate(parts_in(content, "clients", path)), return_counts=True)
    if len(repeated := indices[counts > 1]):
        examples = ", ".join(map(str, repeated[:5]))
        log.warning(f"{path} repeats {len(repeated):,} indices, such as {examples}; each counts as often as listed.")
    return dict(content)


def parts_in(content: Mapping[str, Any], name: str, path: str | Path) -> list[np.ndarray]:
    clients = len(content["clients"])
    lists = _in_order(content.get(name, [[]] * clients))
    if name != "clients":
        _check_indices(lists, path)
    if len(lists) != clients:
        raise UserError(f"{path} has {clients:,} clients, but {len(lists):,} lists under {name!r}.")
    return [np.array(part, dtype=np.int64) for part in lists]


def _in_order(parts: Any) -> Any:
    """A mapping's parts by their clients' names, in which numbers count by their value."""
    if not isinstance(parts, Mapping):
        return parts
    names = list(map(str, parts))
    if splits := names if mix_splits(names) else list(filter(split_of, names)):
        raise UserError(f"A partition holds each client's training indices, but {splits[0]!r} names a split.")
    return [parts[name] for name in sorted(parts, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), str(name)))]


def _check_indices(lists: Any, path: str | Path) -> None:
    cure = "It must hold a list of sample indices for each client, as [[0, 1], [2]] or {client: indices}."
    if not (isinstance(lists, list) and lists and all(isinstance(part, list) for part in lists)):
        raise UserError(f"{path} is not a partition. {cure}")
    for client, part in enumerate(lists):
        for index in part:
            if type(index) is not int or not 0 <= index < 2**63:
                raise UserError(f"{path} is not a partition: client {client} has the index {index!r:.40}. {cure}")


def _groups(labels: Any) -> list[np.ndarray]:
    values = np.asarray(labels.cpu() if hasattr(labels, "cpu") else labels)
    if values.ndim != 1 or not len(values):
        raise UserError(f"The labels must be one value per sample, not an array of shape {values.shape}.")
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
            f"{samples}. Use fewer clients or a smaller min_size."
        )


def _top_up(counts: np.ndarray, liking: np.ndarray, min_size: int) -> None:
    sizes = counts.sum(0)
    # For each class, a heap of (-spare, donor). What a donor can spare only falls, so it is checked when on top.
    donors: dict[int, list[tuple[int, int]]] = {}
    for client in map(int, np.flatnonzero(sizes < min_size)):
        for label in np.lexsort((-liking[:, client], -counts[:, client])).tolist():
            if label not in donors:
                spares = np.minimum(counts[label], sizes - min_size)
                donors[label] = sorted((-int(spares[donor]), donor) for donor in np.flatnonzero(spares > 0).tolist())
            heap = donors[label]
            while heap and sizes[client] < min_size:
                promised, donor = heap[0]
                spare = int(min(counts[label, donor], sizes[donor] - min_size))
                if spare == -promised:
                    moved = min(spare, min_size - sizes[client])
                    counts[label, [donor, client]] += (-moved, moved)
                    sizes[[donor, client]] += (-moved, moved)
                elif spare > 0:
                    heapq.heapreplace(heap, (-spare, donor))
                else:
                    heapq.heappop(heap)
            if sizes[client] >= min_size:
                break
