"""One table from one file or several, as CSV, TSV, JSON Lines or Parquet. Names of files may tell client and split."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fl_common.errors import UserError
from fl_common.json_text import parsed_json
from fl_common.text import read_text
from fl_lightning.data import csv_file, names, parquet
from fl_lightning.data.columns import Table

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".parquet", *JSON_SUFFIXES[:2])  # of the files that are looked for in a folder
Source = str | Path | Mapping[str, str | Path]  # a file or a folder, or one for each client


@dataclass(frozen=True)
class Part:
    file: Path
    client: str = ""
    split: str = ""


def parts_of(source: Source) -> list[Part]:
    if isinstance(source, Mapping):
        return [Part(part.file, str(name), part.split) for name, path in source.items() for part in parts_of(path)]
    path = Path(source).expanduser()
    if not path.is_dir():
        return [Part(path)]
    files = sorted(file for pattern in ("*", "*/*") for file in path.glob(pattern) if file.suffix.lower() in SUFFIXES)
    parts = [_part(file, path) for file in files if not any(own[0] == "." for own in file.relative_to(path).parts)]
    if not parts:
        raise UserError(f"{path} holds no file that ends in {', '.join(SUFFIXES)}.")
    spellings: dict[str, str] = {}
    for client in (part.client for part in parts):
        if (other := spellings.setdefault(re.sub(r"[-_. ]", "", names.canonical(client).casefold()), client)) != client:
            raise UserError(f"The files in {path} spell a client as {other!r} and as {client!r}. Use one spelling.")
    stems = Counter(part.file.with_suffix("") for part in parts)
    if twice := next((stem for stem, count in stems.items() if count > 1), None):
        raise UserError(f"{twice} exists in two formats, so its rows would count twice. Keep one of them.")
    return parts


def _part(file: Path, root: Path) -> Part:
    """As in north.csv, north_train.csv, north/train.csv, train/north.csv and train-00000-of-00002.parquet."""
    stem = re.sub(r"[-_]?\d+-of-\d+.*", "", file.stem)
    folder = "" if file.parent == root or file.parent.name == "data" else file.parent.name
    mark = next((word for word in re.finditer(r"[-_. ]*[^-_. ]+", stem) if names.split_of(word[0])), None)
    split = names.split_of(stem) or (mark and names.split_of(mark[0]))
    rest = (stem[: mark.start()] + stem[mark.end() :]).strip("-_. ") if mark and not names.split_of(stem) else ""
    if folders_split := names.split_of(folder):
        return Part(file, rest if split else stem, folders_split)
    return Part(file, folder or (rest if split else stem), split or "")


def read_parts(
    parts: Sequence[Part], given: Mapping[str, str], kinds: Sequence[str], column_names: Sequence[str] = ()
) -> tuple[Table, list[Part]]:
    """Their rows as one table, and the part that each row is from. `kinds` of column show where a header is."""
    tables = [_read(part.file, given, kinds, column_names) for part in parts]
    origins = [part for part, table in zip(parts, tables, strict=True) for _ in range(_length(table))]
    if len(tables) == 1:
        return tables[0], origins
    first = tables[0]
    whole = Table(first.path.parent, {heading: [] for heading in first.cells}, others=first.others)
    for table in tables:
        own = {heading.casefold(): cells for heading, cells in table.cells.items()}
        if odd := sorted(own.keys() ^ {heading.casefold() for heading in first.cells}):
            raise UserError(f"Only one of {first.path} and {table.path} has the column {odd[0]!r}.")
        for heading, cells in whole.cells.items():
            cells += own[heading.casefold()]
        whole.places += [f"{table.place(row)} of {table.path.name}" for row in range(_length(table))]
    return whole, origins


def _length(table: Table) -> int:
    return max(map(len, table.cells.values()), default=0)


def _read(file: Path, given: Mapping[str, str], kinds: Sequence[str], column_names: Sequence[str]) -> Table:
    if file.suffix.lower() == ".parquet":
        table = parquet.read(file)
        table.cells = {name: table.named(name) for name in table.cells if not name.startswith("__index_level_")}
        table.class_names = {}
    elif file.suffix.lower() in JSON_SUFFIXES:
        table = _json_rows(file)
    else:
        table = csv_file.read(file, given, kinds, column_names)
    if not _length(table):
        raise UserError(f"{file} has no rows.")
    return table


def _json_rows(file: Path) -> Table:
    """An object on each line, or one list of objects, as Alpaca's data is."""
    text = read_text(file)
    if text.lstrip().startswith("["):
        rows = parsed_json(text, file)
        places = [f"entry {number}" for number in range(1, len(rows) + 1)]
    else:
        lines = {f"line {number}": line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
        rows, places = [parsed_json(line, f"{file}, {place},") for place, line in lines.items()], list(lines)
    if odd := [place for place, row in zip(places, rows, strict=True) if not isinstance(row, dict)]:
        raise UserError(f"{file}, {odd[0]}: each row must be one JSON object.")
    table = Table(file, {}, places=places)
    for heading in dict.fromkeys(heading for row in rows for heading in row):
        values = [row.get(heading) for row in rows]
        if any(isinstance(value, list | dict) for value in values):
            table.others.append(heading)
        else:
            table.cells[heading] = [_as_cell(value) for value in values]
    return table


def _as_cell(value: object) -> str:
    return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)
