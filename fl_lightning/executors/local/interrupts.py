"""Stopping a run. Ctrl-C and SIGTERM wait on rank 0 until the run can be saved, and rank 0 stops the others."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

LONGER_THAN_ANY_RUN = timedelta(days=3650)
ANSWER_TIME = timedelta(seconds=2)


@contextmanager
def handling(handler: Callable[..., Any], *signals: int) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signals:
                stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield


class Interrupts:
    def __init__(self) -> None:
        self._deferring = False
        self._pending: BaseException | None = None

    def installed(self) -> Any:
        return handling(self._on_signal, signal.SIGINT, signal.SIGTERM)

    def _on_signal(self, number: int, _: Any) -> None:
        stop = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        if not self._deferring or (self._pending and number == signal.SIGINT):  # a second Ctrl-C does not wait
            raise stop
        self._pending = stop

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False
        if stop := self._pending:
            self._pending = None
            raise stop


class StopLine:
    """One message from rank 0 to each worker, on any node: whether its process must end.

    A thread waits for it, because the worker itself may be training, or be stuck in a collective.
    """

    def __init__(self, rank: int, size: int, status: int) -> None:
        self._rank, self._size, self._status = rank, size, status
        self._group: Any = dist.new_group(backend="gloo", timeout=LONGER_THAN_ANY_RUN)
        self._listener = threading.Thread(target=self._listen, daemon=True)
        if rank:
            self._listener.start()

    def release(self) -> None:
        """All ranks call this, and their processes go on."""
        if self._rank:
            self._listener.join()
        else:
            self._tell(must_end=False)
        dist.destroy_process_group(self._group)
        self._group = None

    def stop(self) -> None:
        """Rank 0 ends the workers. A worker waits a moment for that, since its error may only echo rank 0's."""
        if self._rank:
            self._listener.join(ANSWER_TIME.total_seconds())
        else:
            self._tell(must_end=True)
        self._group = None  # left to the garbage collector, it would hang a later fork

    def _tell(self, *, must_end: bool) -> None:
        for rank in range(1, self._size):
            with suppress(RuntimeError):  # that worker has gone already
                self._group.send([torch.tensor(must_end)], rank, 0).wait(ANSWER_TIME)

    def _listen(self) -> None:
        must_end = torch.tensor(False)
        try:
            self._group.recv([must_end], 0, 0).wait()
        except RuntimeError:
            os.write(2, f"Rank {self._rank} ends, since rank 0 has died or cannot be reached.\n".encode())
            os._exit(1)
        if must_end:
            try:
                sys.stdout.flush()
            finally:
                os._exit(self._status)
