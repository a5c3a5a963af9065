"""Hugging Face image datasets saved as Parquet."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_callbacks._helpers.errors import UserError
from fl_lightning.data.decoding import Encoded
from fl_lightning.data.listing import TEST_NAMES

LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "character")
CLIENT_COLUMNS = ("client", "client_id", "writer_id", "user_id")


@dataclass
class Table:
    """One split. `classes` is empty where the files do not name them."""

    files: list[Path]
    image_column: str
    labels: list[str]
    clients: list[str]
    classes: list[str]

    def images(self) -> Iterator[Encoded]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        for file in self.files:
            try:
                groups = pq.ParquetFile(file).iter_batches(256, columns=[self.image_column])
                for row, cell in enumerate(cell for group in groups for cell in group.column(0).to_pylist()):
                    content = cell if isinstance(cell, dict) else {"bytes": cell}
                    if not (content.get("bytes") or content.get("path")):
                        raise UserError(f"Row {row} of {file} has no image.")
                    yield f"in row {row} of {file}", content.get("bytes") or file.parent / content["path"]
            except (OSError, pa.ArrowException) as error:
                raise UserError(f"Cannot read {file}: {error}") from error


def parquet_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() == ".parquet" else []
    for pattern in ("*.parquet", "*/*.parquet", "data/*/*.parquet", "default/*/*.parquet"):
        if files := sorted(file for file in path.glob(pattern) if not file.name.startswith(".")):
            return files
    return []


def read_tables(files: list[Path]) -> tuple[Table, Table | None]:
    def split_of(file: Path) -> str:
        words = [*re.split(r"[\W_]", file.stem.lower()), file.parent.name.lower()]
        return next((word for word in words if word in ("train", *TEST_NAMES)), "train")

    splits = {name: [file for file in files if split_of(file) == name] for name in ("train", *TEST_NAMES)}
    if not splits["train"]:
        raise UserError(f"None of the Parquet files beside {files[0]} is a training split.")
    train = _read(splits["train"])
    if train is None:
        raise UserError(f"{splits['train'][0]} has no labelled rows.")
    return train, next((table for name in TEST_NAMES if splits[name] and (table := _read(splits[name]))), None)


def _read(files: list[Path]) -> Table | None:
    """None for a split without labels, which Hugging Face marks with -1."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = Table(files, "", [], [], [])
    for file in files:
        try:
            schema = pq.read_schema(file)
            image, label, client = (
                next((name for wanted in names for name in schema.names if name.lower() == wanted), None)
                for names in (("image", "img"), LABEL_COLUMNS, CLIENT_COLUMNS)
            )
            if not image or not label:
                raise UserError(f"{file} needs the columns image and label; it has {', '.join(schema.names)}.")
            columns = pq.read_table(file, columns=[label, *([client] if client else [])]).to_pydict()
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"Cannot read {file}: {error}") from error
        info: dict[str, Any] = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        names = table.classes = info.get("features", {}).get(label, {}).get("names", [])
        if all(value in (None, -1) for value in columns[label]):
            return None
        for row, value in enumerate(columns[label]):
            if value is None or (names and value not in range(len(names))):
                raise UserError(f"Row {row} of {file} has no valid label: {value!r}.")
            table.labels.append(names[value] if names else str(value))
        table.image_column = image
        table.clients += [str(value) for value in columns[client]] if client else []
    return table
