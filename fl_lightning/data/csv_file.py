"""A CSV file, as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from pathlib import Path

from fl_common.errors import UserError
from fl_common.text import read_text
from fl_lightning.data.columns import NotAList, Table, candidates

SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".dat", "")
NUMBER = re.compile(r"[-+]?\d[\d.]*")
MOST_DIGITS = 38
SEPARATORS = "\t;|,"
WELL_QUOTED = re.compile(r' *"([^"]|"")*"')


def read(
    path: Path, given: Mapping[str, str], kinds: Sequence[str] = ("path", "label"), column_names: Sequence[str] = ()
) -> Table:
    """`column_names` are those of a file without a header."""
    lines = io.StringIO(read_text(path), newline=None).readlines()
    if column_names:
        lines.insert(0, _header_for(path, lines, column_names))
    start = 0 if column_names else _header_line(path, lines, given, kinds)
    first_number = 0 if column_names else start + 1  # the header's line in the file
    sniffer, number, rows = csv.Sniffer(), first_number, {}
    sniffer.preferred = list(SEPARATORS)  # a comma is the likeliest to be part of a heading
    try:
        separator = sniffer.sniff(lines[start], SEPARATORS).delimiter
        if separator == "\t" and len({line.count("\t") for line in lines[start:] if line.strip()}) == 1:
            lines[start:] = map(_with_quoting, lines[start:])
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
        headings, number = next(reader), first_number + 1
        for cells in reader:
            if any(map(str.strip, cells[len(headings) :])):
                raise csv.Error(f"more cells than the header has; put quotes around values that hold {separator!r}")
            if any(map(str.strip, cells)):
                rows[number] = cells + [""] * (len(headings) - len(cells))
            number = first_number + reader.line_num
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: {error}.") from error
    table = Table(path, {}, list(rows))
    for index, heading in enumerate(map(str.strip, headings)):
        name = heading or f"number {index + 1}"
        while name in table.cells:
            name += "'"
        if any(column := [cells[index].strip() for cells in rows.values()]) or heading:
            table.cells[name] = column
    return table


def _header_for(path: Path, lines: list[str], column_names: Sequence[str]) -> str:
    first = next((line for line in lines if line.strip()), "")
    for separator in SEPARATORS:
        cells = next(csv.reader([first], delimiter=separator, skipinitialspace=True))
        if [cell.strip().casefold() for cell in cells] == [name.casefold() for name in column_names]:
            raise UserError(f"{path} has a header. Leave out column_names.")
        if len(cells) == len(column_names):
            return separator.join(column_names) + "\n"
    raise UserError(f"column_names has {len(column_names)} names, which do not fit {path}: it begins {first[:120]!r}.")


def _with_quoting(line: str) -> str:
    """Where every line has all its tabs, a line is a row, and a text may begin with a quotation mark, as in GLUE."""
    cells = line.rstrip("\n").split("\t")
    quoted = [cell if WELL_QUOTED.fullmatch(cell) else '"' + cell.replace('"', '""') + '"' for cell in cells]
    return "\t".join(quoted) + "\n"


def _header_line(path: Path, lines: list[str], given: Mapping[str, str], kinds: Sequence[str]) -> int:
    """The first that names a column of each kind, since a title may come before it."""
    rows = [[cell.strip().strip('"') for cell in re.split(f"[{SEPARATORS}]", line)] for line in lines[:20]]
    for start, headings in enumerate(rows):
        found = [candidates(kind, headings, given) for kind in kinds]
        # A number is a value of a file without a header, unless the columns are numbered, as pandas does it.
        is_numbered = list(filter(None, headings)) == list(map(str, range(len(list(filter(None, headings))))))
        if all(found) and (is_numbered or not any(NUMBER.fullmatch(names[0]) for names in found)):
            return start
    first_line = "".join(lines[:1]).strip()[:120]
    wanted = [kind if given.get(kind, "auto") == "auto" else repr(given[kind]) for kind in kinds]
    raise NotAList(
        f"{path} needs a header with the columns {' and '.join(wanted)}; it begins {first_line!r}."
        f" Name other columns with {' and '.join(f'--{kind}-column' for kind in kinds)}."
        + ("" if "path" in kinds else " If it has no header, list its columns as --column-names a,b,label."),
        rows[0] if rows else (),
    )


def as_meant(name: str) -> str:
    """Spreadsheets turn 3 into 3.0 or 3.00E+00, and some keyboards type it in full width. 1.000 may be a thousand.
    Systems differ on whether an accent is a character of its own."""
    name = unicodedata.normalize("NFC", name)
    if all(unicodedata.east_asian_width(character) in ("F", "Na") for character in name):
        name = unicodedata.normalize("NFKC", name)
    if re.match(r"\d+(\.(?!000$)\d|[eE]\+)", name):
        with suppress(InvalidOperation):
            if (number := Decimal(name)).adjusted() < MOST_DIGITS and number == number.to_integral_value():
                return str(int(number))
    return name
