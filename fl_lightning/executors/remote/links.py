"""The coordinator's links to the sites, which may break and be made anew at any time."""

import threading
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Literal

from fl_lightning.executors.remote.wire import MAX_MESSAGE_MB

CLOSING_SECONDS = 0.1  # how soon a line notices that it is to be closed


@dataclass
class Event:
    kind: Literal["connected", "lost", "message", "too large"]
    line: "Line"
    content: bytes = b""


class Line:
    """One connection. Threads write and read it, so that a site that hangs holds up nobody."""

    def __init__(self, site: str, connection: Connection, events: "SimpleQueue[Event | Exception]", limit: int) -> None:
        self.site, self.is_open = site, True
        self._connection, self._events, self._limit = connection, events, limit
        self._outgoing: SimpleQueue[bytes | None] = SimpleQueue()
        events.put(Event("connected", self))
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        threading.Thread(target=self._write, daemon=True).start()

    def send(self, content: bytes) -> None:
        if self.is_open:
            self._outgoing.put(content)

    def close(self) -> None:
        self.is_open = False

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while self.is_open:
                if self._connection.poll(CLOSING_SECONDS):
                    self._events.put(Event("message", self, self._connection.recv_bytes(self._limit)))
        self.is_open = False
        if not self._connection.readable:
            self._events.put(Event("too large", self))
        self._events.put(Event("lost", self))
        self._outgoing.put(None)

    def _write(self) -> None:
        with suppress(OSError):
            while (content := self._outgoing.get()) is not None:
                self._connection.send_bytes(content)
                del content
        self.is_open = False
        self._reader.join()
        self._connection.close()


class Links:
    """Any thread may call `attach` and `give_up`. The rest is for the thread that runs the rounds."""

    def __init__(self, max_message_mb: float = MAX_MESSAGE_MB) -> None:
        self.max_message_mb = max_message_mb
        self._events: SimpleQueue[Event | Exception] = SimpleQueue()
        self._lines: dict[str, Line] = {}

    def attach(self, site: str, connection: Connection) -> Line:
        """The caller vouches that this site is at the other end. The connection replaces any earlier one."""
        return Line(site, connection, self._events, int(self.max_message_mb * 1e6))

    def give_up(self, error: Exception) -> None:
        """Have the waiting thread raise the error."""
        self._events.put(error)

    def is_connected(self, site: str) -> bool:
        return site in self._lines

    def send(self, site: str, content: bytes) -> None:
        self._lines[site].send(content)

    def next_event(self, seconds: float) -> Event | None:
        try:
            event = self._events.get(timeout=seconds)
        except Empty:
            return None
        if isinstance(event, Exception):
            raise event
        site, current = event.line.site, self._lines.get(event.line.site)
        if event.kind == "connected":
            if current:
                current.close()
            self._lines[site] = event.line
        elif event.line is not current:
            return None
        elif event.kind == "lost":
            del self._lines[site]
        return event
