"""What tables of numbers and of texts have in common: each row's label, client and split."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fl_common.errors import UserError, check_choice
from fl_lightning.data import columns, csv_file, names
from fl_lightning.data.table_files import Part, Source, parts_of, read_parts

log = logging.getLogger("fl_lightning")
TRAINING_SHARE, SPLIT_SEED = 0.66, 43  # FLamby's
NOBODY = ""  # the client of a row that is no client's


@dataclass
class Rows:
    table: columns.Table
    chosen: dict[str, str]  # the headings of the label, and of the client, the split and the text
    clients: np.ndarray
    splits: np.ndarray | None  # "train", "val", "test", or "" for a row that is not used

    def classes(self) -> tuple[list[str], np.ndarray]:
        """Their names, and each row's number."""
        labels = names_in(self.table, self.chosen["label"], "label")
        classes = sorted(set(labels), key=lambda name: name.zfill(20) if name.isdecimal() else name)
        numbers = {name: number for number, name in enumerate(classes)}
        return classes, np.array([numbers[label] for label in labels])


def read_rows(
    source: Source | list[Part],
    given: Mapping[str, str],
    kinds: Sequence[str],
    unused: Collection[str] = (),
    column_names: Sequence[str] = (),
    optional: Sequence[str] = (),
) -> Rows:
    """`kinds` of column must be there, and `optional` ones may be. `given` names them, or says "auto" or "none"."""
    parts = source if isinstance(source, list) else parts_of(source)
    table, origins = read_parts(parts, given, kinds, column_names)
    for heading in unused:
        check_choice("column", heading, [*table.cells, *table.others, *table.images])
    table.cells = {heading: cells for heading, cells in table.cells.items() if heading not in unused}
    files_tell_clients = len({part.client for part in parts} - {NOBODY}) > 1 or isinstance(source, Mapping)
    if files_tell_clients and not columns.candidates("client", table.cells, {"client": "auto"} | dict(given)):
        given = {**given, "client": "none"} if given.get("client", "auto") == "auto" else given
    chosen = columns.choose(table, given, (*kinds, *optional, "client", "split"))
    clients = [part.client if files_tell_clients else NOBODY for part in origins]
    if "client" in chosen and not isinstance(source, Mapping):
        clients = names_in(table, chosen["client"], "client")
    splits = _splits(table, chosen, given, origins)
    if len(set(clients)) > 1 and (strays := np.flatnonzero((np.array(clients) == NOBODY) & (splits == "train"))).size:
        raise UserError(
            f"{origins[strays[0]].file} belongs to no client, though the files beside it do. Name it after a client, "
            "or move it away."
        )
    return Rows(table, chosen, np.array(clients), splits)


def _splits(
    table: columns.Table, chosen: Mapping[str, str], given: Mapping[str, str], origins: Sequence[Part]
) -> np.ndarray | None:
    if "split" in chosen:
        splits = columns.splits_of_rows(table, chosen, given) or []
        for part, split in zip(origins, splits, strict=True):
            if part.split in names.HELD_OUT and split == "train":
                raise UserError(
                    f"{part.file} is named as the {part.split} split, but has rows marked train. Rename the file, or "
                    "correct the rows."
                )
    elif any(part.split for part in origins):
        splits = [part.split or "train" for part in origins]
    else:
        return None
    held_out = [split for split in names.HELD_OUT if split in splits]
    if "train" not in splits or not held_out:
        cure = "give --split-column none" if "split" in chosen else "take the splits out of the files' names"
        raise UserError(
            f"{table.path} must mark some rows for training and some for testing. To have "
            f"{1 - TRAINING_SHARE:.0%} of each client's rows held out for testing instead, {cure}."
        )
    meanings = {"train": "train"} | dict(zip(held_out, ("test", "val"), strict=False))
    if spare := sorted(set(splits) - meanings.keys()):
        log.warning(f"Not used from {table.path}: the rows of the split {', '.join(spare)}.")
    return np.array([meanings.get(split, "") for split in splits])


def names_in(table: columns.Table, heading: str, kind: str) -> list[str]:
    values = [csv_file.as_meant(cell) for cell in table.cells[heading]]
    if "" in values:
        raise UserError(f"{table.path}, {table.place(values.index(''))}: the {kind} is empty.")
    names.check(kind, values, "", stop=True)
    return values


def rows_by_client(
    clients: np.ndarray, splits: np.ndarray | None, labels: np.ndarray
) -> dict[str, dict[str, np.ndarray]]:
    """By client and by split. Where the data has no splits, a third of each client's rows is its test set."""
    listed: dict[str, list[int]] = defaultdict(list)
    for row, name in enumerate(clients.tolist()):
        listed[name].append(row)
    found = {}
    for name, own in listed.items():
        rows = np.array(own)
        if splits is None:
            train, test = _two_thirds_and_the_rest(rows, labels[rows])
            found[name] = {"train": train, "val": rows[:0], "test": test}
        else:
            found[name] = {split: rows[splits[rows] == split] for split in ("train", "val", "test")}
    return found


def _two_thirds_and_the_rest(rows: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.model_selection import train_test_split

    if len(rows) < 2:
        return rows, rows[:0]
    stratify = labels if np.unique(labels, return_counts=True)[1].min() > 2 else None
    train, test = train_test_split(rows, train_size=TRAINING_SHARE, random_state=SPLIT_SEED, stratify=stratify)
    return train, test
