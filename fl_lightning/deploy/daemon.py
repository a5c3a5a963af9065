"""NVFlare's server or client, in a process that cannot outlive the one that started it: python -m THIS MODULE ..."""

import os
import runpy
import shutil
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil

SOCKET_VARIABLE = "FL_LIGHTNING_RELAY_SOCKET"
SERVER, CLIENT = "nvflare.private.fed.app.server.server_train", "nvflare.private.fed.app.client.client_train"
# All that the server may ask of a site's NVFlare. The others show files, logs, paths and the machine, and NVFlare
# leaves it to the server to say whether a right to them is needed.
COMMANDS_AT_A_SITE = (
    "CheckResourceProcessor", "CancelResourceProcessor", "DeployProcessor", "StartJobProcessor",
    "NotifyJobStatusProcessor", "ClientStatusProcessor", "AbortAppProcessor", "DeleteRunNumberProcessor",
)  # fmt: skip


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _end_with_the_starter() -> None:
    """The starter holds the other end of the standard input, which closes however that ends."""
    while os.read(0, 1):
        pass
    kill_all(psutil.Process().children(recursive=True))
    shutil.rmtree(Path(os.environ[SOCKET_VARIABLE]).parent, ignore_errors=True)
    os._exit(0)


def _take_away_commands() -> None:
    from nvflare.private.fed.client.client_req_processors import ClientRequestProcessors

    known = ClientRequestProcessors.request_processors
    known[:] = [processor for processor in known if type(processor).__name__ in COMMANDS_AT_A_SITE]


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_starter, daemon=True).start()
    if (module := sys.argv.pop(1)) == CLIENT:
        _take_away_commands()
    runpy.run_module(module, run_name="__main__", alter_sys=True)
