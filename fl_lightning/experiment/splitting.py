"""Which rows of one training set go to which client, and which are held out."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fl_common.errors import UserError, check_choice, check_count, check_range
from fl_lightning.data import partition
from fl_lightning.experiment.saved_partition import SavedPartition
from fl_lightning.experiment.settings import Settings

log = logging.getLogger("fl_lightning")
PARTITIONS = ("iid", "dirichlet", "shards", "client")


def saved_partition(settings: Settings) -> tuple[Settings, SavedPartition | None]:
    """Check the settings of the split before any data is read. A saved partition may complete them."""
    check_range("train_fraction", settings.train_fraction, 0, 1, exclusive=True)
    check_range("holdout", settings.holdout, 0, 0.9)
    check_range("client_holdout", settings.client_holdout, 0, 0.9)
    check_count("test_samples", 1 if settings.test_samples is None else settings.test_samples)
    if not settings.partition.lower().endswith(".json"):
        check_choice("partition", settings.partition, PARTITIONS)
        return settings, None
    saved = SavedPartition.read(settings)
    if "client_holdout" not in settings.given:
        settings = replace(settings, client_holdout=saved.client_holdout)
    return settings, saved


def is_left_to_the_data(settings: Settings) -> bool:
    """Whether the data may say who the clients are."""
    return not {"partition", "clients", "alpha"} & settings.given


@dataclass
class Split:
    held: np.ndarray  # the rows of --holdout
    used: SavedPartition


def split_rows(
    settings: Settings,
    size: int,
    labels: Callable[[], np.ndarray],
    client_ids: Sequence[str] | None,
    saved: SavedPartition | None,
) -> Split:
    # The same for every seed, so that runs are scored on the same samples.
    order = np.random.default_rng(0).permutation(size)
    candidates = np.argsort(-_ranks(size)) if settings.client_holdout else order
    held = candidates[: round(settings.holdout * size)]
    rest = order[~np.isin(order, held)]
    rows = np.sort(rest[: max(1, round(settings.train_fraction * size))])
    parts = _saved_parts(settings, saved, size, rows) if saved else _deal(settings, labels, client_ids, rows)
    used = _set_aside(settings, parts, size)
    if saved and saved.has_own_held_out_rows:
        used = replace(used, val=saved.val, test=saved.test)
    if saved:
        used.names = saved.names
    elif settings.partition == "client":
        used.names = np.unique(np.array(client_ids)[rows]).tolist()
    if left := len(rows) - len(np.unique(np.concatenate([*parts, *used.val, *used.test]))):
        log.warning(f"{settings.partition} gives {left:,} of the {len(rows):,} training samples to no client.")
    return Split(np.sort(held), used)


def with_clients(settings: Settings, count: int) -> Settings:
    cohort = count if settings.clients_per_round is None else settings.clients_per_round
    cohort = cohort if "clients_per_round" in settings.given else min(cohort, count)
    return replace(settings, clients=count, clients_per_round=cohort)


def name_of_split(settings: Settings) -> str:
    return f"Dir({settings.alpha:g})" if settings.partition == "dirichlet" else settings.partition


def _ranks(size: int) -> np.ndarray:
    """One order for all seeds and partitions. Clients are tested on the lowest, and tuning is scored on the highest."""
    return np.random.default_rng(1).permutation(size)


def _set_aside(settings: Settings, parts: list[np.ndarray], size: int) -> SavedPartition:
    """Each client's rows to train on, and those of --client-holdout.

    While --holdout tunes, the rows that would be a client's test data are not used, and others take their place.
    """
    nothing = [part[:0] for part in parts]
    if not settings.client_holdout:
        return SavedPartition(parts, nothing, nothing, nothing)
    ranks, kept, set_aside, unused = _ranks(size), [], [], []
    for part in parts:
        rest = part[np.argsort(ranks[part])]
        whole = len(part) / (1 - settings.holdout)  # what it has when nothing is held out
        for _ in range(2 if settings.holdout else 1):
            count = min(max(1, round(settings.client_holdout * whole)), max(len(rest) - 1, 0))
            held, rest = rest[:count], rest[count:][::-1]
        kept.append(np.sort(rest))
        set_aside.append(np.sort(held))
        unused.append(np.setdiff1d(part, np.concatenate([rest, held])))
    return SavedPartition(kept, nothing, set_aside, unused, settings.client_holdout)


def _deal(
    settings: Settings, labels: Callable[[], np.ndarray], client_ids: Sequence[str] | None, rows: np.ndarray
) -> list[np.ndarray]:
    match settings.partition:
        case "iid":
            parts = partition.iid(np.zeros(len(rows), int), settings.clients, settings.seed)
        case "dirichlet":
            options = settings.clients, settings.alpha, settings.seed, settings.min_size
            parts = partition.dirichlet(labels()[rows], *options, cap=settings.dirichlet_cap)
        case "shards":
            parts = partition.shards(labels()[rows], settings.clients, settings.shards_per_client, settings.seed)
        case "client" if client_ids:
            parts = partition.by_client(np.array(client_ids)[rows])
        case _:
            raise UserError(
                f"--partition client needs a client column or client folders, and {settings.dataset} has none."
            )
    return [rows[part] for part in parts]


def _saved_parts(settings: Settings, saved: SavedPartition, size: int, rows: np.ndarray) -> list[np.ndarray]:
    last = max(part.max(initial=0) for part in (*saved.dealt, *saved.val, *saved.test))
    if last >= size:
        raise UserError(f"{settings.partition} has the index {last}, outside the dataset of {size:,} training samples.")
    is_kept = np.isin(np.arange(size), rows)
    return [part[is_kept[part]] for part in saved.dealt]
