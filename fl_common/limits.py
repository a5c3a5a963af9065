"""Limits on what a user may ask for. This module imports nothing heavy, so that passing one is refused at once."""

import os
import time
from pathlib import Path

from fl_common.errors import UserError, check_count

MAX_IMAGE_SIZE = 4096
MAX_FOLDER_DEPTH = 20
MAX_CLIENTS = 1_000_000
MAX_WORKERS = 64  # on one machine, or two a core if that is more


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_workers(count: int) -> None:
    if count > (most := max(MAX_WORKERS, 2 * core_count())):
        raise UserError(f"{count} workers on one machine are over the limit of {most}. Lower --devices.")


def check_clients(count: int) -> None:
    if count > MAX_CLIENTS:
        raise UserError(f"{count:,} clients are more than the limit of {MAX_CLIENTS:,}.")


def check_image_size(size: int) -> None:
    check_count("image_size", size)
    if size > MAX_IMAGE_SIZE:
        raise UserError(f"--image-size {size} is over the limit of {MAX_IMAGE_SIZE:,}.")


def check_no_loop(folder: Path) -> None:
    """A glance of a second at most. Reading the folder finds what it misses."""
    deadline = time.monotonic() + 1
    for parent, names, _ in os.walk(folder / "train" if (folder / "train").is_dir() else folder):
        names[:] = [name for name in names if name[0] != "." and time.monotonic() < deadline]
        for link in filter(Path.is_symlink, (Path(parent, name) for name in names)):
            if Path(parent).resolve().is_relative_to(link.resolve()):
                raise UserError(f"The link {link} leads in a loop, past the limit of {MAX_FOLDER_DEPTH} folders deep.")
