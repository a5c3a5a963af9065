"""Workers that rank 0 starts itself, by a fork or afresh, and making sure that no process outlives the others."""

import _thread
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import torch.distributed as dist
from lightning.fabric.plugins.environments import ClusterEnvironment, LightningEnvironment
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from fl_lightning.core.failures import WorkerLost
from fl_lightning.executors.local import spawning
from fl_lightning.executors.local.interrupts import handling

POLL_SECONDS = 0.2
GRACE_SECONDS = 20  # for rank 0 to save before the rest is cut off


class _ChildEnvironment(LightningEnvironment):
    def __init__(self, rank: int, port: int) -> None:
        super().__init__()
        self._rank, self._port = rank, port

    creates_processes_externally = property(lambda self: True)
    main_address = property(lambda self: "127.0.0.1")
    main_port = property(lambda self: self._port)

    def local_rank(self) -> int:
        return self._rank

    def node_rank(self) -> int:
        return 0


@contextmanager
def forked(size: int) -> Iterator[ClusterEnvironment]:
    """Unlike Fabric's ddp_fork, the caller stays rank 0, so its module, methods and callbacks hold the results."""
    port, parent = find_free_network_port(), os.getpid()
    children: list[int] = []
    sys.stdout.flush()
    sys.stderr.flush()
    for rank in range(1, size):
        if child := os.fork():
            children.append(child)
        else:
            with as_child(rank, port, parent) as environment:
                yield environment
    with _as_parent(children, port) as environment:
        yield environment


@contextmanager
def spawned(size: int, join: Callable[[], None]) -> Iterator[ClusterEnvironment]:
    """Each worker is a new Python process that calls `join`."""
    port = find_free_network_port()
    with _as_parent(spawning.start_workers(join, size, port), port) as environment:
        yield environment


@contextmanager
def as_child(rank: int, port: int, parent: int) -> Iterator[ClusterEnvironment]:
    """The process ends with the block."""
    status = 1
    try:
        os.environ["LOCAL_RANK"] = str(rank)
        with tied_to(parent):
            yield _ChildEnvironment(rank, port)
        status = 0
    except (WorkerLost, KeyboardInterrupt):
        pass
    except BaseException as error:
        if getattr(error, "from_rank_zero", False):
            status = 0
        else:
            traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


@contextmanager
def _as_parent(children: list[int], port: int) -> Iterator[ClusterEnvironment]:
    variables = dict(os.environ)
    try:
        with _supervising(children):
            yield _ChildEnvironment(0, port)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
        for name in ("MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME"):
            if name in variables:
                os.environ[name] = variables[name]
            else:
                os.environ.pop(name, None)


@contextmanager
def _supervising(children: list[int]) -> Iterator[None]:
    """If a child dies, end the others and raise `WorkerLost` in the main thread, whatever that is doing."""

    def lost(*_: Any) -> None:
        raise WorkerLost("A worker of this run has died: it was killed or ran out of memory.")

    def end_children() -> None:
        while children:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(child := children.pop(), signal.SIGKILL)
                os.waitpid(child, 0)

    def watch(done: threading.Event) -> None:
        for child in list(children):
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                children.remove(child)
            if ended and status:
                end_children()
                if not done.wait(2):  # the broken connection usually raises first
                    _thread.interrupt_main(signal.SIGUSR2)
                if not done.wait(GRACE_SECONDS):
                    print("A worker of this run has died, and rank 0 does not answer.", file=sys.stderr, flush=True)
                    os._exit(1)
                return

    try:
        with handling(lost, signal.SIGUSR2), _polling(watch):
            yield
        while children:  # a clean end: they are leaving by themselves
            os.waitpid(children.pop(), 0)
    finally:
        end_children()


@contextmanager
def _polling(check: Callable[[threading.Event], None]) -> Iterator[None]:
    done = threading.Event()

    def poll() -> None:
        while not done.wait(POLL_SECONDS):
            check(done)

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def tied_to(starter: int) -> Any:
    """End this process with the one that started it. That need not be its parent: a Windows venv puts one between."""

    def check(_: threading.Event) -> None:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(starter).status() != psutil.STATUS_ZOMBIE:
                return
        os._exit(1)

    return _polling(check)


def leaving_signals_to_rank_zero() -> Any:
    def leave_later(*_: Any) -> None:
        timer = threading.Timer(GRACE_SECONDS, os._exit, [128 + signal.SIGTERM])
        timer.daemon = True
        timer.start()

    return handling(leave_later, signal.SIGINT, signal.SIGTERM)
