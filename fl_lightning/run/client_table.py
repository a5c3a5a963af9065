"""clients.csv: a row for each client and evaluation. It grows on disk, and never in memory."""

import csv
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fl_common.csv_text import as_text, csv_line
from fl_common.errors import UserError
from fl_common.files import atomic
from fl_lightning.server.state import ClientMetrics

SPREAD = ("_weighted", "_min", "_p10", "_max")  # what a row says of a clients' metric, beside its mean


def columns_of(by_client: ClientMetrics) -> list[str]:
    return _in_order({name for own in by_client.values() for name in own})


def _in_order(names: set[str]) -> list[str]:
    return sorted(names - {"round", "client"}, key=lambda name: (not name.startswith("val/"), name))


class ClientTable:
    def __init__(self, path: Path, names: Sequence[str]) -> None:
        self._path, self._names = path, names
        self._columns: list[str] = []
        self._last_round = math.inf  # of the file, which is not known before the first write

    def write(self, round_number: int, by_client: ClientMetrics) -> None:
        """They take the place of whatever the file has for this round or a later one."""
        rows = [
            {"round": round_number, "client": as_text(self._names[client])}
            | {as_text(name): value for name, value in own.items() if not math.isnan(value)}
            for client, own in by_client.items()
        ]
        columns = set(map(as_text, columns_of(by_client)))
        if round_number > self._last_round and columns <= set(self._columns):
            try:
                with self._path.open("a", encoding="utf-8", newline="") as file:
                    file.writelines(map(self._line, rows))
            except OSError as error:
                raise UserError(f"Could not write {self._path}: {error}. Check that the disk has room.") from error
        else:
            self._columns = ["round", "client", *_in_order(columns | set(next(self._earlier(round_number), {})))]
            with atomic(self._path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
                file.write(csv_line(self._columns))
                file.writelines(map(self._line, self._earlier(round_number)))
                file.writelines(map(self._line, rows))
        self._last_round = round_number

    def _line(self, row: Mapping[str, object]) -> str:
        return csv_line(row.get(name) for name in self._columns)

    def _earlier(self, round_number: int) -> Iterator[dict[str, str]]:
        if self._path.exists():
            with self._path.open(encoding="utf-8", newline="") as file:
                for row in csv.DictReader(file):
                    # A row that a kill cut short has None for its last cells.
                    if None not in row.values() and int(row["round"]) < round_number:
                        yield row
