"""How progress is shown: a bar where someone watches, and plain lines in a log file."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from tqdm import tqdm

log = logging.getLogger("fl_lightning")
QUIET_SECONDS = 2  # work that ends sooner shows no progress
LINE_SECONDS = 30
WARNING = "warning: "
LIGHTNING_LOGGERS = ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning")
T = TypeVar("T")


class _NamingWarnings(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return (WARNING if record.levelno == logging.WARNING else "") + super().format(record)


def console_handler() -> logging.Handler:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_NamingWarnings())
    return handler


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide the lines about devices and the tips that Lightning prints for each Trainer or Fabric."""
    with ExitStack() as stack:
        names = [f"{package}.utilities.rank_zero" for package in LIGHTNING_LOGGERS]
        for logger in map(logging.getLogger, ["lightning.fabric.utilities.distributed", *names]):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


def shows_bars() -> bool:
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


def progress(items: Iterable[T], doing: str, total: int | None = None, *, hidden: bool = False) -> Iterator[T]:
    total = len(items) if isinstance(items, Sized) else total
    if hidden or shows_bars():
        yield from tqdm(items, doing, total, leave=False, disable=hidden, delay=QUIET_SECONDS)
        return
    next_line = time.perf_counter() + QUIET_SECONDS
    for done, item in enumerate(items):
        if time.perf_counter() > next_line:
            log.info(f"{doing}: {done / total:.0%}" if total else f"{doing}: {done:,}")
            next_line = time.perf_counter() + LINE_SECONDS
        yield item


def in_bytes(count: float) -> str:
    return str(tqdm.format_sizeof(count, "B"))


def in_time(seconds: float) -> str:
    return str(tqdm.format_interval(seconds))
