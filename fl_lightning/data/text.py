"""Text files as editors and spreadsheets save them."""

import logging
from pathlib import Path

from charset_normalizer import from_bytes

from fl_callbacks._helpers.errors import UserError

log = logging.getLogger("fl_lightning")


def read_text(path: Path, limit: int = 1 << 30) -> str:
    try:
        if path.stat().st_size > limit:
            raise UserError(f"{path} is larger than the limit of {limit:,} bytes.")
        # Among more code pages, a few accented names are too little to go by.
        match = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if match is None or "\0" in str(match):
        raise UserError(f"{path} is not text in the encoding UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if match.encoding == "cp1252":
        log.warning(f"{path} is read in the encoding Windows-1252. If it has another, save it as UTF-8.")
    return str(match).removeprefix("\ufeff")
