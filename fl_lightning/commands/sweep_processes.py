"""A process for each run of a sweep, so that not even a crash or the out-of-memory killer ends the sweep."""

import io
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

import yaml

from fl_common.console import console_handler
from fl_common.errors import UserError
from fl_common.plain_values import flattened, plain
from fl_lightning.core.failures import WorkerLost
from fl_lightning.experiment.resolve import ASKED, as_config
from fl_lightning.experiment.settings import Settings

log = logging.getLogger("fl_lightning")
POLL_SECONDS = 0.02


class Process:
    """It forks to do `work`; without that, it runs `fl-lightning train`, on the given GPUs."""

    def __init__(
        self,
        settings: Settings,
        work: Callable[[Settings], Any] | None,
        *,
        gpus: str | None = None,
    ) -> None:
        self.settings, self.began = settings, time.monotonic()
        self._scratch = tempfile.TemporaryDirectory()  # which only its owner can read
        self._output, self._message = (Path(self._scratch.name, name) for name in ("output", "message"))
        self._last_output: list[str] = []
        self.seconds, self.was_refused = 0.0, False
        with self._output.open("ab") as output:
            self._child: Any = self._fork(work, output) if work else self._command(output, gpus)

    def _fork(self, work: Callable[[Settings], Any], output: IO[bytes]) -> Any:
        arguments = (work, self.settings, self._message, output)
        child = multiprocessing.get_context("fork").Process(target=_run_in_child, args=arguments)
        child.start()
        return child

    def _command(self, output: IO[bytes], gpus: str | None) -> Any:
        # Fabric starts GPU workers by running the command again, which must not be the whole sweep.
        settings, config = self.settings, Path(self._scratch.name, "settings.yaml")
        # Written out, these would count as the user's and overrule the clients that the data names.
        unasked = {"partition", "clients", "alpha", "clients_per_round", "client_holdout"} - settings.given
        content = {name: value for name, value in as_config(settings).items() if name not in unasked}
        # No stored config holds a secret, but the run needs it.
        for name, value in flattened(settings.arguments).items():
            if name in settings.secrets:
                content[name] = plain(value)
        config.write_text(yaml.safe_dump(content | {ASKED: sorted(settings.asked)}), encoding="utf-8")
        command = [sys.executable, "-m", "fl_lightning", "train", "--config", str(config), "--resume"]
        command += ["--allow-changes"] * settings.allow_changes
        environment = os.environ | ({} if gpus is None else {"CUDA_VISIBLE_DEVICES": gpus})
        return subprocess.Popen(command, stdout=output, stderr=output, env=environment)

    @property
    def status(self) -> int | None:
        """None while it runs."""
        return self._child.poll() if isinstance(self._child, subprocess.Popen) else self._child.exitcode

    @property
    def output(self) -> list[str]:
        """What it has printed so far."""
        return self._output.read_text("utf-8", "replace").splitlines() if self._output.exists() else self._last_output

    def wait(self) -> None:
        try:
            while self.status is None:
                time.sleep(POLL_SECONDS)
        finally:
            stop([self])

    def finish(self) -> None:
        """Clear up after its end, and raise what went wrong."""
        self._last_output, self.seconds = self.output, time.monotonic() - self.began
        with self._scratch:
            if self._message.exists():
                self.was_refused = True
                raise UserError(self._message.read_text("utf-8"))
        if (status := self.status) in (-signal.SIGINT, 128 + signal.SIGINT):
            raise KeyboardInterrupt
        if status:
            cause = f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else "failed; see above"
            raise UserError(f"The run in {self.settings.out} {cause}.")

    def terminate(self) -> None:
        self._child.terminate()


def stop(processes: Iterable[Process]) -> None:
    """Each run saves itself before it ends."""
    running = list(processes)
    deadline = time.monotonic() + 1  # a terminal's Ctrl-C has reached the runs too; any other has not
    while (running := [own for own in running if own.status is None]) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    for process in running:
        process.terminate()
    while any(process.status is None for process in running):
        time.sleep(POLL_SECONDS)


def _run_in_child(work: Callable[[Settings], Any], settings: Settings, message: Path, output: IO[bytes]) -> None:
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    # A notebook's streams, and the handlers that write to them, do not go through those descriptors.
    sys.stdout = sys.stderr = io.TextIOWrapper(output, "utf-8", "replace", line_buffering=True)
    log.handlers, log.propagate = [console_handler()], False
    try:
        work(settings)
    except (UserError, WorkerLost) as error:
        message.write_text(str(error), "utf-8", "replace")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _stop_with_the_sweep() -> None:
    if sweep := multiprocessing.parent_process():
        sweep.join()
        os.kill(os.getpid(), signal.SIGTERM)
