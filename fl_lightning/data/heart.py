"""Four hospitals' heart-disease tables (Janosi, Steinbrunn, Pfisterer and Detrano, 1988), prepared as in FLamby."""

import logging
from pathlib import Path

import numpy as np

from fl_common.errors import UserError
from fl_lightning.data.downloads import found_or_downloaded
from fl_lightning.data.records import Records, one_hot

log = logging.getLogger("fl_lightning")
URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease/"
HOSPITALS = {
    "Cleveland": ("processed.cleveland.data", "2d91a8ff69cfd9616aa47b59d6f843db"),
    "Hungary": ("processed.hungarian.data", "22e96bee155b5973568101c93b3705f6"),
    "Switzerland": ("processed.switzerland.data", "9a87f7577310b3917730d06ba9349e20"),
    "Long Beach": ("processed.va.data", "4249d03ca7711e84f4444768c9426170"),
}
NAMES = ("age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak")
COLUMNS, MOSTLY_MISSING, CATEGORIES = 14, [10, 11, 12], [2, 6]


def read_heart(root: Path) -> Records:
    files = found_or_downloaded(root, ("heart",), URL, list(HOSPITALS.values()))
    tables = [np.delete(_read(file), MOSTLY_MISSING, 1) for file in files]
    whole = [table[~np.isnan(table).any(1)] for table in tables]
    rows = np.concatenate(whole)
    log.info(
        f"Heart disease: {len(rows)} rows; {sum(map(len, tables)) - len(rows)} more have missing values, and are not "
        "used."
    )
    encoded, levels = zip(*(one_hot(rows[:, column], NAMES[column]) for column in CATEGORIES), strict=True)
    names = [*np.delete(NAMES, CATEGORIES).tolist(), *(name for own in levels for name in own)]
    features = np.concatenate([np.delete(rows[:, :-1], CATEGORIES, 1), *encoded], 1)
    clients = np.repeat(list(HOSPITALS), list(map(len, whole)))
    labels = (rows[:, -1] > 0).astype(np.int64)
    return Records(features, names, labels, ["healthy", "diseased"], clients, scale_by="client")


def _read(file: Path) -> np.ndarray:
    try:
        return np.loadtxt(file, delimiter=",", converters=lambda cell: "nan" if cell == "?" else cell).reshape(
            -1, COLUMNS
        )
    except ValueError as error:
        raise UserError(f"{file} is not a table of {COLUMNS} numbers per row: {error}") from error
