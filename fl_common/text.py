"""Text files as editors and spreadsheets save them."""

import logging
import re
from pathlib import Path

from bs4 import UnicodeDammit

from fl_common.errors import UserError

log = logging.getLogger("fl_lightning")


def read_text(path: Path, limit: int = 1 << 30) -> str:
    try:
        if not (size := path.stat().st_size) and path.is_file():
            return ""
        if size > limit:
            raise UserError(f"{path} is larger than the limit of {limit:,} bytes.")
        # Statistical detectors misread files with only a few accented names, valid UTF-8 among them.
        decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"])
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    # Other scripts come out of Windows-1252 as runs of accents and signs.
    is_western = encoding == "cp1252" and not re.search(r"[\xa1-\xff]{3}|[^\x00-\xa0]{4}", text)
    if "\0" in text or decoded.contains_replacement_characters or not (is_western or encoding.startswith("utf")):
        raise UserError(f"{path} is not text in the encoding UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    if is_western:
        log.warning(f"{path} is read in the encoding Windows-1252. If that is not its encoding, save it as UTF-8.")
    return text
