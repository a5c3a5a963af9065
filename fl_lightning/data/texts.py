"""Labelled texts in a train.csv and a test.csv, as Banking77 (Casanueva et al., 2020) has them."""

import logging
from pathlib import Path

from fl_common.errors import UserError
from fl_lightning.data import columns, csv_file, names
from fl_lightning.data.downloads import found_or_downloaded

log = logging.getLogger("fl_lightning")
URL = "https://raw.githubusercontent.com/PolyAI-LDN/task-specific-datasets/master/banking_data/"
FILES = (("train.csv", "cec64185f4197906aabce0781ef9a19b"), ("test.csv", "8dcd9dc31b686c75ec1f24bf23c140cb"))
Texts = list[tuple[str, int]]


def read_texts(root: Path, text_column: str, label_column: str) -> tuple[Texts, Texts, list[str]]:
    """The training texts and the test texts, each with its class, and the names of the classes."""
    files = found_or_downloaded(root, ("banking77", "banking_data"), URL, FILES)
    train, test = (_read(file, {"text": text_column, "label": label_column}) for file in files)
    classes = {name: number for number, name in enumerate(sorted({label for _, label in train}))}
    if unknown := sorted({label for _, label in test} - set(classes)):
        raise UserError(f"The test class {unknown[0]!r} is not among the training classes.")
    log.info(f"{files[0].parent}: {len(train):,} training and {len(test):,} test texts; {len(classes)} classes.")
    return [(x, classes[y]) for x, y in train], [(x, classes[y]) for x, y in test], list(classes)


def _read(file: Path, given: dict[str, str]) -> list[tuple[str, str]]:
    table = csv_file.read(file, given, ("text", "label"))
    chosen = columns.choose(table, given, ("label",))
    text = columns.candidates("text", table.cells, given)[0]
    texts, labels = table.cells[text], [csv_file.as_meant(cell) for cell in table.cells[chosen["label"]]]
    if "" in labels:
        raise UserError(f"{file}, {table.place(labels.index(''))}: the label is empty.")
    names.check("label", labels, "", stop=True)
    if unused := [heading for heading in table.cells if heading not in (text, chosen["label"])]:
        log.warning(f"Not used from {file}: the columns {', '.join(unused)}.")
    return list(zip(texts, labels, strict=True))
