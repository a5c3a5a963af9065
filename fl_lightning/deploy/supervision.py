"""Keeping one party's NVFlare running, and leaving nothing of it behind."""

import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Listener
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from fl_common.errors import UserError
from fl_lightning.deploy import daemon
from fl_lightning.deploy.kits import COORDINATOR, Kit
from fl_lightning.deploy.workspace import make_workspace

log = logging.getLogger("fl_lightning")
GLANCE_SECONDS, PAUSE_SECONDS = 1, 3
DAEMON_LOG = "nvflare.log"


@contextmanager
def claimed(kit: Kit) -> Iterator[None]:
    try:
        lock = FileLock(kit.folder / ".lock", timeout=2).acquire()
    except Timeout:
        raise UserError(f"{kit.folder} is in use by another `fl-lightning deploy`.") from None
    with lock:
        yield


@contextmanager
def running_nvflare(kit: Kit) -> Iterator[Listener]:
    """Yields the socket that its relays connect to, in a folder that no other user can enter."""
    with ExitStack() as stack:
        socket = str(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fl_lightning-")), "socket"))
        listener = stack.enter_context(Listener(socket, "AF_UNIX", backlog=128))
        stack.enter_context(in_a_thread(lambda stop: _keep_running(kit, socket, stop)))
        yield listener


@contextmanager
def in_a_thread(work: Callable[[threading.Event], None]) -> Iterator[None]:
    """The event tells the work that the block has ended, and the work is waited for."""
    stop = threading.Event()
    thread = threading.Thread(target=work, args=(stop,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _keep_running(kit: Kit, socket: str, stop: threading.Event) -> None:
    (kit.folder / DAEMON_LOG).write_text("")
    while not stop.is_set():
        with _started(kit, socket) as process:
            own, jobs = psutil.Process(process.pid), list[psutil.Process]()
            while not stop.wait(GLANCE_SECONDS) and process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    jobs = own.children(recursive=True) or jobs  # once it has died, they can no longer be found
            with suppress(psutil.NoSuchProcess):
                own.suspend()  # or it might start another job just now
                jobs += own.children(recursive=True)
            daemon.kill_all([*jobs, own])
            process.wait()
        if not stop.is_set():
            last_words = (kit.folder / DAEMON_LOG).read_text(errors="replace").strip().rpartition("\n")[2]
            log.warning(
                f"NVFlare has stopped, and is being restarted. The last line of {kit.folder / DAEMON_LOG} is: "
                f"{last_words}"
            )
            stop.wait(PAUSE_SECONDS)


def _started(kit: Kit, socket: str) -> "subprocess.Popen[bytes]":
    if kit.name == COORDINATOR:
        module, settings, identity = daemon.SERVER, "fed_server.json", [f"org={COORDINATOR}"]
    else:
        module, settings, identity = daemon.CLIENT, "fed_client.json", [f"uid={kit.name}", "org=site"]
    workspace = make_workspace(kit)
    command = [sys.executable, "-u", "-m", daemon.__name__, module, "-m", str(workspace), "-s", settings]
    command += ["--set", "secure_train=true", *identity, "config_folder="]
    variables = {daemon.SOCKET_VARIABLE: socket, "MALLOC_ARENA_MAX": "2"}
    with (kit.folder / DAEMON_LOG).open("a") as output:
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, cwd=workspace, env=os.environ | variables,
            start_new_session=True,
        )  # fmt: skip
