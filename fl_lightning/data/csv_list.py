"""A CSV file of images' paths, labels and clients, as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from decimal import Decimal
from pathlib import Path

from fl_callbacks._helpers.errors import UserError
from fl_lightning.data.listing import TEST_NAMES, TRAIN_NAMES, Listing, plain, read_text

COLUMNS = {
    "path": ("path", "file", "filename", "filepath", "imagepath", "image"),
    "label": ("label", "class", "category", "target"),
    "client": ("client", "clientid"),
    "split": ("split",),
}


def _column(heading: str) -> str | None:
    word = plain(heading)
    return next((column for column, names in COLUMNS.items() if word in names), None)


def _table(path: Path) -> list[tuple[int, dict[str, str]]]:
    """Rows with their line numbers. The header is the first line that names a path and a label under any separator."""
    lines = io.StringIO(read_text(path), newline=None).readlines()
    for start, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            columns = [_column(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])]
            if not {"path", "label"} <= set(columns):
                continue
            if twice := [column for column in COLUMNS if columns.count(column) > 1]:
                raise UserError(f"{path}, line {start + 1}: two columns could be the {twice[0]}. Rename or remove one.")
            reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
            rows = []
            try:
                for cells in reader:
                    number, cells = start + 1 + reader.line_num, [cell.strip() for cell in cells]
                    if any(cells[len(columns) :]):
                        raise csv.Error(
                            f"more cells than the header has; put quotes around values that hold {delimiter!r}"
                        )
                    if any(cells):
                        cells += [""] * len(columns)
                        rows.append((number, {name: cell for name, cell in zip(columns, cells, strict=False) if name}))
            except csv.Error as error:
                raise UserError(f"{path}, line {start + 1 + reader.line_num}: {error}.") from error
            return rows
    raise UserError(f"{path} needs a header with the columns path and label (client and split are optional).")


def _as_meant(value: str) -> str:
    """Spreadsheets turn 3 into 3.0 or 3.00E+00, and some keyboards type it in full width."""
    value = unicodedata.normalize("NFKC", value)
    if re.fullmatch(r"\d+([.,]0+|[.,]\d+[eE]\+?\d{1,2})", value):
        number = Decimal(value.replace(",", "."))
        return str(int(number)) if number == int(number) else value
    return value


def list_csv(path: Path) -> tuple[Listing, Listing | None]:
    train, test = Listing(), Listing()
    spellings: dict[tuple[str, str], str] = {}
    lines_by_file: dict[Path, int] = {}
    for number, row in _table(path):
        where, split = f"{path}, line {number}", row.pop("split", "train").lower()
        if split not in TRAIN_NAMES + TEST_NAMES:
            raise UserError(f"{where}: the split is {split!r}; write train or test.")
        if split in TEST_NAMES:
            row.pop("client", None)
        for column, value in row.items():
            if not value:
                raise UserError(f"{where}: the {column} is empty.")
            if column != "path":
                row[column] = value = _as_meant(value)
                if (other := spellings.setdefault((column, value.casefold().rstrip(".")), value)) != value:
                    raise UserError(f"{where}: the {column} {value!r} is spelt {other!r} elsewhere. Use one spelling.")
        file = path.parent / Path(row["path"].replace("\\", "/")).expanduser()
        if not file.is_file():
            raise UserError(f"{where}: there is no file {file}. Paths count from the CSV's folder.")
        if (first := lines_by_file.setdefault(file, number)) != number:
            raise UserError(f"{where}: {row['path']} is listed on line {first} too. List each image once.")
        (test if split in TEST_NAMES else train).add([file], row["label"], row.get("client"))
    if not train.files:
        raise UserError(f"{path} lists no training images.")
    return train, test if test.files else None
