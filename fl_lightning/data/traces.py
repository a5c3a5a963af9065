"""A clock's trace file."""

from pathlib import Path

from fl_common.errors import UserError, check_choice
from fl_lightning.core.clock import TraceRow
from fl_lightning.data.table_files import Part, read_parts

COLUMNS = ("client", "round", "step_seconds", "bytes_per_second", "availability")


def read_trace(path: str | Path) -> list[TraceRow]:
    table, _ = read_parts([Part(Path(path).expanduser())], {"client": "client"}, ["client"])
    columns = {heading.lower().replace(" ", "_"): cells for heading, cells in table.cells.items()}
    for heading in columns:
        check_choice(f"column of {path}", heading, COLUMNS)
    if "client" not in columns or not columns.keys() & COLUMNS[2:]:
        raise UserError(f"{path} needs the column client, and one of {', '.join(COLUMNS[2:])}.")
    found: dict[tuple[int, str, str], float] = {}
    for row, client in enumerate(columns["client"]):
        for name in (name for name in COLUMNS[2:] if name in columns and columns[name][row]):
            try:
                key = int(columns["round"][row]) if "round" in columns else 0, client, name
                value = float(columns[name][row])
            except ValueError as error:
                raise UserError(f"{path}, {table.place(row)}: a value cannot be read as a number ({error}).") from None
            if found.setdefault(key, value) != value:
                raise UserError(f"{path}, {table.place(row)}: the client {client} already has a different {name}.")
    return [(*key, value) for key, value in found.items()]
