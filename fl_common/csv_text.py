"""Writing CSV in which users' text stays text, and in one cell."""

import csv
import io
from collections.abc import Iterable
from typing import Any


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def csv_line(cells: Iterable[Any]) -> str:
    # The writer quotes only those line breaks that its own line ending has, so it is left with both.
    line = io.StringIO()
    csv.writer(line).writerow(cells)
    return line.getvalue().removesuffix("\r\n") + "\n"
