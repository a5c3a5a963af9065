"""Starting workers as new Python processes, where a fork would fail and there is no script to run again."""

import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import cloudpickle

from fl_common.errors import UserError
from fl_lightning.executors.local.kernels import read_switches, write_switches

PLACE_VARIABLE = "FL_LIGHTNING_WORKER"  # its rank, the port and its parent
READY = "ready"
WHY = (
    "This process has already used CUDA, or autograd on a machine with a GPU, so its workers cannot be forked and "
    "the run must be pickled for them"
)
CURE = "Restart the kernel, run this as a script, or use devices=1."


def own_place() -> tuple[int, ...] | None:
    return tuple(map(int, os.environ[PLACE_VARIABLE].split())) if PLACE_VARIABLE in os.environ else None


def start_workers(join: Callable[[], None], size: int, port: int) -> list[int]:
    """Returns their process ids once each has loaded `join`, since rank 0 would wait in vain for one that has not."""
    children, pipes = [], []
    with tempfile.TemporaryDirectory(prefix="fl_lightning-") as folder:
        _pack(join, path := Path(folder, "run.pickle"))
        try:
            for rank in range(1, size):
                reading, writing = os.pipe()
                os.set_inheritable(writing, True)
                variables = {PLACE_VARIABLE: f"{rank} {port} {os.getpid()}", "LOCAL_RANK": str(rank)}
                variables["PYTHONPATH"] = os.pathsep.join(entry or os.getcwd() for entry in sys.path)
                command = [sys.executable, "-m", __name__, str(path), str(writing)]
                children.append(os.posix_spawn(sys.executable, command, os.environ | variables))
                os.close(writing)
                pipes.append(reading)
            while pipes:
                with open(pipes.pop(), encoding="utf-8") as pipe:
                    if (answer := pipe.read()) != READY:
                        raise UserError(f"{WHY}. A worker could not load it ({answer or 'it died'}). {CURE}")
        except BaseException:
            for child in children:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
            for reading in pipes:
                os.close(reading)
            raise
    return children


def _pack(join: Callable[[], None], path: Path) -> None:
    """With torch's global switches, on which the bits depend. cloudpickle also takes a notebook's classes."""
    try:
        with path.open("wb") as file:
            cloudpickle.dump((read_switches(), join), file)
    except Exception as error:
        raise UserError(f"{WHY}. The module or the data cannot be pickled ({error}). {CURE}") from error


def _work(path: str, descriptor: str) -> None:
    with open(int(descriptor), "w", encoding="utf-8") as pipe:
        try:
            with open(path, "rb") as file:
                switches, join = pickle.load(file)
        except Exception as error:
            pipe.write(f"{type(error).__name__}: {error}")
            return
        pipe.write(READY)
    write_switches(switches)
    join()


if __name__ == "__main__":
    _work(*sys.argv[1:])
