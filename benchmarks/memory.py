"""The peak memory of a command and all its processes."""

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil


def run_measured(command: Sequence[Any], environment: Mapping[str, str] | None = None, interval: float = 1.0) -> float:
    """Gigabytes of proportional set size, in which shared pages count once."""
    peak = 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(list(map(str, command)), env=environment, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(
                    peak, sum(member.memory_full_info().pss for member in (process, *process.children(recursive=True)))
                )
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=interval)
        if process.returncode:
            output.seek(0)
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{output.read()[-4000:]}")
    return peak / 1e9
