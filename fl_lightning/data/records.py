"""A table of numbers and categories, with a label for each row."""

import logging
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fl_common.errors import UserError, check_choice
from fl_lightning.data import columns, csv_file, names
from fl_lightning.data.client_data import ClientData
from fl_lightning.data.labelled_rows import NOBODY, read_rows, rows_by_client
from fl_lightning.data.table_files import Source

log = logging.getLogger("fl_lightning")
MAX_LEVELS = 100
DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")
WITH_A_UNIT = re.compile(r"\D*?[-+]?\d[\d.,'\s]*\D*")


@dataclass(frozen=True)
class Records:
    features: np.ndarray  # NaN where a value is missing
    feature_names: list[str]
    labels: np.ndarray
    classes: list[str]  # none in a regression
    clients: np.ndarray
    splits: np.ndarray | None = None  # where the table has them
    scale_by: str = "all"  # whose training rows standardise a client's: those of "all" clients, or of that "client"

    @cached_property
    def rows(self) -> dict[str, dict[str, np.ndarray]]:
        return rows_by_client(self.clients, self.splits, self.labels)

    @cached_property
    def scale_of_all(self) -> tuple[np.ndarray, np.ndarray]:
        return _mean_and_deviation([self.features[own["train"]] for own in self.rows.values()])

    def by_client(self) -> dict[str, ClientData]:
        """Each client's rows, standardised by training rows, whose mean fills the gaps."""
        clients = {}
        for name, own in self.rows.items():
            if self.scale_by == "client" and not len(own["train"]):
                who = "The common test set" if name == NOBODY else f"The client {name!r}"
                raise UserError(f"{who} has no training rows from which to compute its scaling. Give --scale-by all.")
            is_by_client = self.scale_by == "client"
            mean, deviation = _mean_and_deviation([self.features[own["train"]]]) if is_by_client else self.scale_of_all
            parts = {}
            for split, rows in own.items():
                features = np.nan_to_num((self.features[rows] - mean) / deviation)
                parts[split] = TensorDataset(torch.tensor(features).float(), torch.tensor(self.labels[rows]))
            clients[name] = ClientData(parts["train"], parts["val"], parts["test"])
        return clients


def _mean_and_deviation(tables: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """By counts, sums and squares that add up over the clients' tables, so that no row needs to leave a client."""
    from sklearn.preprocessing import StandardScaler

    scaler, seen = StandardScaler(), np.zeros(tables[0].shape[1], bool)
    with np.errstate(all="ignore"):
        for table in filter(len, tables):
            scaler.partial_fit(table)
            seen |= ~np.isnan(table).all(0)
            # Else a column that the first clients lack would stay NaN.
            scaler.mean_[~seen] = scaler.var_[~seen] = 0
        counts = scaler.n_samples_seen_
        deviation = np.sqrt(scaler.var_ * counts / (counts - 1))  # of a sample, as FLamby has it
    # A column that never varies in training has taught the model nothing.
    return scaler.mean_, np.where(deviation > 1e-9, deviation, np.inf)


def one_hot(values: np.ndarray, heading: str) -> tuple[np.ndarray, list[str]]:
    """Without the first level. With the names of the features."""
    from sklearn.preprocessing import OneHotEncoder

    encoder = OneHotEncoder(drop="first", sparse_output=False)
    encoded = encoder.fit_transform(values[:, None])
    return encoded, [f"{heading}={level}" for level in encoder.categories_[0][1:]]


def read_records(
    source: Source,
    given: Mapping[str, str],
    categories: Collection[str] = (),
    unused: Collection[str] = (),
    column_names: Sequence[str] = (),
    *,
    regression: bool = False,
) -> Records:
    """`given` names the "label", "client" and "split" columns, or says "auto"."""
    rows = read_rows(source, given, ["label"], unused, column_names)
    table, label = rows.table, rows.chosen["label"]
    for heading in categories:
        check_choice("column", heading, table.cells)
    if arrays := [heading for heading in (*table.others, *table.images) if heading not in unused]:
        raise UserError(
            f"{table.path}: the column {arrays[0]!r} holds arrays, images or nested values. Leave it out with --drop "
            f"{arrays[0]!r}."
        )
    classes, labels = ([], _targets(table, label)) if regression else rows.classes()
    if not regression and (not 2 <= len(classes) <= MAX_LEVELS or any(map(_is_a_fraction, classes))):
        raise UserError(
            f"{table.path} has {len(classes):,} different labels, such as {classes[-1]!r}. Classification needs 2 to "
            f"{MAX_LEVELS} labels that are names or whole numbers. To predict a number, give --regression."
        )
    headings = [heading for heading in table.cells if heading not in rows.chosen.values()]
    if not headings:
        raise UserError(f"{table.path} has no column of features.")
    parts, feature_names = zip(*(_features(table, heading, heading in categories) for heading in headings), strict=True)
    features = np.concatenate(parts, 1)
    log.info(
        f"{table.path.name}: {len(labels):,} rows; the label {label!r}"
        f"{f' with {len(classes)} classes' if classes else ''}; {features.shape[1]} features from "
        f"{', '.join(headings)}; {sum(np.isnan(part).any(1).sum() for part in parts):,} missing values."
    )
    return Records(
        features, [name for own in feature_names for name in own], labels, classes, rows.clients, rows.splits
    )


def _is_a_fraction(name: str) -> bool:
    return (number := _number(name)) is not None and not number.is_integer()


def _targets(table: columns.Table, heading: str) -> np.ndarray:
    cells = table.cells[heading]
    numbers = list(map(_number, cells))
    if None in numbers:
        row = numbers.index(None)
        raise UserError(f"{table.path}, {table.place(row)}: the label {cells[row]!r} is not a number.")
    _check_marks_no_thousands(set(cells), f"{table.path}: the column {heading!r}")
    return np.array(numbers, np.float32)


def _features(table: columns.Table, heading: str, is_category: bool) -> tuple[np.ndarray, list[str]]:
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
        return np.array([[numbers.get(cell, np.nan)] for cell in cells]), [heading]
    if not is_category and len(numbers) > len(distinct) / 2:
        row = next(row for row, cell in enumerate(cells) if cell and cell not in numbers)
        raise UserError(
            f"{where} holds numbers, but {cells[row]!r} in {table.place(row)}. "
            f"Correct that cell, or read the column as categories with --categories {heading!r}."
        )
    if len(distinct) > min(MAX_LEVELS, max(columns.FEW, len(cells) / 2)):
        raise UserError(f"{where} has {len(distinct):,} different texts, too many for categories. {drop}.")
    if not is_category and len(distinct) > columns.FEW and all(map(WITH_A_UNIT.fullmatch, distinct)):
        raise UserError(
            f"{where} has values such as {min(distinct - numbers.keys())!r}, which may be numbers. "
            f"Write them as numbers without a unit, or give --categories {heading!r}."
        )
    cells = [csv_file.as_meant(cell) for cell in cells]
    names.check(f"category of {heading!r},", filter(None, cells), "", stop=True)
    is_missing, any_level = np.array(cells) == "", max(cells)
    encoded, feature_names = one_hot(np.where(is_missing, any_level, cells), heading)
    return np.where(is_missing[:, None], np.nan, encoded), feature_names


def _check_marks_no_thousands(numbers: Collection[str], where: str) -> None:
    """1.876 is in doubt only beside a whole number such as 982. If all are alike, scaling undoes the difference."""
    has_hundreds = any(cell.lstrip("+-").isdecimal() and abs(int(cell)) >= 100 for cell in numbers)
    for mark, name, is_in_doubt in ((",", "comma", True), (".", "point", has_hundreds)):
        marked = [cell for cell in numbers if mark in cell]
        if is_in_doubt and marked and all(map(THOUSANDS.fullmatch, marked)):
            raise UserError(
                f"{where} has {min(marked)}, where the {name} may mark thousands. Write the numbers without thousands "
                "separators."
            )


def _number(cell: str) -> float | None:
    try:
        number = float(cell.replace(",", ".") if DECIMAL_COMMA.fullmatch(cell) else cell)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in cell else None
