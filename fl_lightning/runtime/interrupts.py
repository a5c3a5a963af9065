"""Ctrl-C and SIGTERM as exceptions that wait until the run is in a state that can be saved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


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
