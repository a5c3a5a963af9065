"""Parquet files, such as those of Hugging Face's image datasets."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from fl_common.errors import UserError
from fl_lightning.data.columns import Table
from fl_lightning.data.decoding import Encoded


class Cell(NamedTuple):
    file: Path
    column: str
    row: int


def read(path: Path) -> Table:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ModuleNotFoundError as error:
        raise UserError(f'Reading {path} needs pyarrow: pip install "fl-lightning[parquet]"') from error

    table = Table(path, {})
    try:
        schema = pq.read_schema(path)
        for column in schema:
            kind = str(column.type)
            if ("binary" in kind or "path: " in kind) and "list<" not in kind:  # bare, or in Hugging Face's record
                table.images.append(column.name)
            elif pa.types.is_nested(column.type):
                table.others.append(column.name)
            else:
                values = pq.ParquetFile(path).read([column.name]).column(0).to_pylist()
                table.cells[column.name] = ["" if value is None else str(value) for value in values]
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        table.class_names = {
            name: feature.get("names", []) for name, feature in info.get("features", {}).items() if name in table.cells
        }
    except (OSError, ValueError, AttributeError, RecursionError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from error
    return table


def images(cells: Sequence[Cell]) -> Iterator[Encoded]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for (file, column), own in groupby(cells, lambda cell: (cell.file, cell.column)):
        wanted = {cell.row for cell in own}
        try:
            groups = pq.ParquetFile(file).iter_batches(256, columns=[column])
            for row, cell in enumerate(cell for group in groups for cell in group.column(0).to_pylist()):
                if row in wanted:
                    content = cell if isinstance(cell, dict) else {"bytes": cell}
                    if not (content.get("bytes") or content.get("path")):
                        raise UserError(f"Row {row} of {file} has no image.")
                    yield f"in row {row} of {file}", content.get("bytes") or file.parent / content["path"]
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"Cannot read {file}: {error}") from error
