"""The two classes that run inside NVFlare. Each passes bytes between it and a socket, and reads none of them.

    trainer --socket-- Hub -- NVFlare's server ==mutual TLS== the site's NVFlare -- Spoke --socket-- serve_site

They take no arguments, since a job's author would choose those. Importing them must not import torch.
"""

import gc
import os
import threading
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from typing import Any

from nvflare.apis.controller_spec import ClientTask, Task
from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable, make_reply
from nvflare.apis.signal import Signal

from fl_lightning.deploy.daemon import SOCKET_VARIABLE

CONTENT = "content"
GLANCE_SECONDS = 0.2
LARGE_BYTES = 1 << 20


def _holding(content: bytes) -> Shareable:
    return Shareable({CONTENT: content})


def _free_copies(size: int) -> None:
    """NVFlare keeps its copies of a message in cycles, which pile up between Python's own collections."""
    if size > LARGE_BYTES:
        gc.collect()


def _next_message(connection: Connection, abort: Signal) -> bytes:
    while not connection.poll(GLANCE_SECONDS):
        if abort.triggered:
            raise EOFError
    return connection.recv_bytes()


class Hub(Controller):
    """For the one site of its job. On any trouble it ends, which ends the job, and the coordinator submits another."""

    def __init__(self) -> None:
        super().__init__(task_check_period=0.05)

    def start_controller(self, fl_ctx: FLContext) -> None:
        pass

    def stop_controller(self, fl_ctx: FLContext) -> None:
        pass

    def process_result_of_unknown_task(self, *_: Any, **__: Any) -> None:
        pass

    def control_flow(self, abort_signal: Signal, fl_ctx: FLContext) -> None:
        (site,) = fl_ctx.get_engine().get_clients()
        with suppress(EOFError, OSError), Client(os.environ[SOCKET_VARIABLE], "AF_UNIX") as connection:
            connection.send_bytes(f"{site.name} {fl_ctx.get_job_id()}".encode())
            while True:
                _free_copies(self._relay_one(connection, site.name, abort_signal, fl_ctx))
        self.cancel_all_tasks()

    def _relay_one(self, connection: Connection, site: str, abort: Signal, fl_ctx: FLContext) -> int:
        answers, is_answered = list[Any](), threading.Event()

        def take(client_task: ClientTask, fl_ctx: FLContext) -> None:
            answers.append(client_task.result.pop(CONTENT, None))
            is_answered.set()

        task = Task("relay", _holding(_next_message(connection, abort)), result_received_cb=take)
        size = len(task.data[CONTENT])
        self.send(task, fl_ctx, [site])
        while not is_answered.wait(GLANCE_SECONDS):
            # The coordinator speaks again only if it has given up on this request.
            if (abort.triggered or connection.poll() or task.completion_status) and not is_answered.is_set():
                raise EOFError
        del task.data[CONTENT]
        if not isinstance(answer := answers.pop(), bytes):
            raise EOFError
        connection.send_bytes(answer)
        return size + len(answer)


class Spoke(Executor):
    """It connects anew for each request, and hangs up when the answer has left."""

    def __init__(self) -> None:
        super().__init__()
        self._connection: Connection | None = None
        self._size = 0

    def execute(self, task_name: str, shareable: Shareable, fl_ctx: FLContext, abort_signal: Signal) -> Shareable:
        _free_copies(self._size)
        if not isinstance(request := shareable.pop(CONTENT, None), bytes):
            return make_reply(ReturnCode.BAD_TASK_DATA)
        try:
            self._connection = connection = Client(os.environ[SOCKET_VARIABLE], "AF_UNIX")
            with suppress(ConnectionError):  # the site refuses a request that is too large before it has all of it
                connection.send_bytes(request)
            answer = _next_message(connection, abort_signal)
        except (EOFError, OSError):
            return make_reply(ReturnCode.SERVICE_UNAVAILABLE)
        self._size = len(request) + len(answer)
        return _holding(answer)

    def handle_event(self, event_type: str, fl_ctx: FLContext) -> None:
        if event_type == EventType.AFTER_SEND_TASK_RESULT and self._connection:
            self._connection.close()
