"""A table of numbers and categories, with a label and a client for each row."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fl_common.errors import UserError, check_choice
from fl_lightning.data import columns, csv_file, names
from fl_lightning.data.client_data import ClientData

log = logging.getLogger("fl_lightning")
MAX_LEVELS = 100
TRAINING_SHARE, SPLIT_SEED = 0.66, 43  # FLamby's
DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")
WITH_A_UNIT = re.compile(r"\D*?[-+]?\d[\d.,'\s]*\D*")


@dataclass(frozen=True)
class Records:
    features: np.ndarray  # NaN where a value is missing
    labels: np.ndarray
    classes: list[str]
    clients: np.ndarray
    splits: np.ndarray | None = None  # where the table has them
    scale_by: str = "all"  # whose training rows standardise a client's: those of "all" clients, or of that "client"

    def by_client(self, *, tuning: bool = False) -> dict[str, ClientData]:
        """Each client's training and test rows, standardised by training rows, whose mean fills the gaps.

        With `tuning`, the test rows are not used, and a part of the training rows takes their place.
        """
        rows_by_client: dict[str, list[int]] = defaultdict(list)
        for row, name in enumerate(self.clients.tolist()):
            rows_by_client[name].append(row)
        test_split = None if self.splits is None else _test_split(set(self.splits.tolist()))
        parts = {}
        for name, own in rows_by_client.items():
            rows = np.array(own)
            if self.splits is None:
                train, test = self.split_rows(rows)
            else:
                train, test = rows[self.splits[rows] == "train"], rows[self.splits[rows] == test_split]
            parts[name] = self.split_rows(train) if tuning else (train, test)
        of_all = _standardiser([self.features[train] for train, _ in parts.values()])
        clients = {}
        for name, (train, test) in parts.items():
            if self.scale_by == "client" and len(test) and not len(train):
                raise UserError(f"The client {name!r} has no training rows to be scaled by. Give --scale-by all.")
            standardise = _standardiser([self.features[train]]) if self.scale_by == "client" and len(train) else of_all
            train_set, test_set = (
                TensorDataset(torch.tensor(standardise(self.features[rows])).float(), torch.tensor(self.labels[rows]))
                for rows in (train, test)
            )
            clients[name] = ClientData(train_set, test=test_set)
        return clients

    def split_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        from sklearn.model_selection import train_test_split

        if len(rows) < 2:
            return rows, rows[:0]
        counts = np.unique(self.labels[rows], return_counts=True)[1]
        stratify = self.labels[rows] if counts.min() > 2 else None
        train, test = train_test_split(rows, train_size=TRAINING_SHARE, random_state=SPLIT_SEED, stratify=stratify)
        return train, test


def _standardiser(tables: Sequence[np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """By counts, sums and squares that add up over the clients' tables, so that no row needs to leave a client."""
    counts = sum((~np.isnan(table)).sum(0) for table in tables)
    with np.errstate(all="ignore"):
        mean = sum(np.nansum(table, 0) for table in tables) / counts
        deviation = np.sqrt(sum(np.nansum((table - mean) ** 2, 0) for table in tables) / (counts - 1))
    # A column that never varies in training has taught the model nothing.
    deviation = np.where(deviation > 1e-9, deviation, np.inf)
    return lambda features: np.nan_to_num((features - mean) / deviation)


def _test_split(splits: Collection[str]) -> str:
    return next((split for split in names.HELD_OUT if split in splits), "test")


def one_hot(values: np.ndarray, levels: Collection[object]) -> np.ndarray:
    """Without the first level."""
    return (values[:, None] == np.array(list(levels))[None, 1:]).astype(float)


def read_records(
    path: Path, given: Mapping[str, str], categories: Collection[str] = (), unused: Collection[str] = ()
) -> Records:
    """`given` names the "label", "client" and "split" columns, or says "auto"."""
    table = csv_file.read(path, given, ("label", "client"))
    for heading in (*categories, *unused):
        check_choice("column", heading, table.cells)
    table.cells = {heading: cells for heading, cells in table.cells.items() if heading not in unused}
    chosen = columns.choose(table, given, ("label", "client", "split"))
    if "client" not in chosen:
        raise UserError(f"{path} needs a client column. Name it with --client-column.")
    labels, clients = (_names(table, chosen[kind], kind) for kind in ("label", "client"))
    classes = sorted(set(labels), key=lambda name: name.zfill(20) if name.isdecimal() else name)
    if not 2 <= len(classes) <= MAX_LEVELS:
        raise UserError(f"{path} has {len(classes):,} different labels; from 2 to {MAX_LEVELS} classes are supported.")
    headings = [heading for heading in table.cells if heading not in chosen.values()]
    if not headings:
        raise UserError(f"{path} has no column of features.")
    parts = [_features(table, heading, heading in categories) for heading in headings]
    splits = columns.splits_of_rows(table, chosen, given) if "split" in chosen else None
    features = np.concatenate(parts, 1)
    log.info(
        f"{path.name}: {len(labels):,} rows; the label {chosen['label']!r} with {len(classes)} classes; "
        f"{len(set(clients))} clients by {chosen['client']!r}; {features.shape[1]} features from "
        f"{', '.join(headings)}; {sum(np.isnan(part).any(1).sum() for part in parts):,} missing values."
    )
    if splits and not {"train", _test_split(splits)} <= set(splits):
        raise UserError(f"{path} must mark rows for training and for testing. Or give --split-column none.")
    if splits and (spare := sorted(set(splits) - {"train", _test_split(splits)})):
        log.warning(f"Not used from {path}: the rows of the split {', '.join(spare)}.")
    targets = np.array([classes.index(label) for label in labels])
    return Records(features, targets, classes, np.array(clients), np.array(splits) if splits else None)


def _names(table: columns.Table, heading: str, kind: str) -> list[str]:
    values = [names.canonical(csv_file.as_meant(cell)) for cell in table.cells[heading]]
    if "" in values:
        raise UserError(f"{table.path}, {table.place(values.index(''))}: the {kind} is empty.")
    names.check(kind, values, "", stop=True)
    return values


def _features(table: columns.Table, heading: str, is_category: bool) -> np.ndarray:
    cells = ["" if cell in names.MISSING else cell for cell in table.cells[heading]]
    if not is_category and all(cell.endswith("%") for cell in cells if cell):
        cells = [cell.removesuffix("%").rstrip() for cell in cells]
    distinct, where = set(cells) - {""}, f"{table.path}: the column {heading!r}"
    numbers = {cell: number for cell in distinct if (number := _number(cell)) is not None}
    drop = f"Leave it out with --drop {heading!r}"
    is_like_an_id = names.words(heading)[-1:] in (["id"], ["index"], ["unnamed"]) or heading.startswith("number ")
    if not is_category and is_like_an_id and len(distinct) > max(columns.FEW, len(cells) / 2):
        raise UserError(f"{where} looks like an id, which a model would learn by heart. {drop}.")
    if not is_category and len(numbers) == len(distinct):
        _check_marks_no_thousands(distinct, where)
        return np.array([[numbers.get(cell, np.nan)] for cell in cells])
    if not is_category and len(numbers) > len(distinct) / 2:
        row = next(row for row, cell in enumerate(cells) if cell and cell not in numbers)
        raise UserError(
            f"{where} holds numbers, but {cells[row]!r} in {table.place(row)}. "
            f"Mend that, or give --categories {heading!r}."
        )
    if len(distinct) > min(MAX_LEVELS, max(columns.FEW, len(cells) / 2)):
        raise UserError(f"{where} has {len(distinct):,} different texts, too many for categories. {drop}.")
    if not is_category and len(distinct) > columns.FEW and all(map(WITH_A_UNIT.fullmatch, distinct)):
        raise UserError(
            f"{where} has values such as {min(distinct - numbers.keys())!r}, which may be numbers. "
            f"Write them as plain numbers, or give --categories {heading!r}."
        )
    cells = [csv_file.as_meant(cell) for cell in cells]
    names.check(f"category of {heading!r},", filter(None, cells), "", stop=True)
    encoded = one_hot(np.array(cells), sorted(set(cells) - {""}))
    return np.where(np.array(cells)[:, None] == "", np.nan, encoded)


def _check_marks_no_thousands(numbers: Collection[str], where: str) -> None:
    """1.876 is in doubt only beside a whole number such as 982. If all are alike, scaling undoes the difference."""
    has_hundreds = any(cell.lstrip("+-").isdecimal() and abs(int(cell)) >= 100 for cell in numbers)
    for mark, name, is_in_doubt in ((",", "comma", True), (".", "point", has_hundreds)):
        marked = [cell for cell in numbers if mark in cell]
        if is_in_doubt and marked and all(map(THOUSANDS.fullmatch, marked)):
            raise UserError(f"{where} has {min(marked)}, where the {name} may mark thousands. Write it without.")


def _number(cell: str) -> float | None:
    try:
        number = float(cell.replace(",", ".") if DECIMAL_COMMA.fullmatch(cell) else cell)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in cell else None
