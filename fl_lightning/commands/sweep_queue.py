"""A sweep's runs in turn on all devices, or side by side on their own."""

import os
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from lightning.fabric.accelerators.cuda import num_cuda_devices
from tqdm import tqdm

from fl_common.console import shows_bars
from fl_common.errors import UserError, check_count
from fl_common.limits import check_workers, core_count
from fl_lightning.commands.sweep_processes import POLL_SECONDS, Process, stop
from fl_lightning.executors.local.hardware import launcher
from fl_lightning.experiment.networks import SMALL
from fl_lightning.experiment.resolve import HARDWARE
from fl_lightning.experiment.settings import Settings
from fl_lightning.experiment.training import run_experiment

SMALL_IMAGES = 64  # px


@dataclass(frozen=True)
class Lane:
    """The devices of one run at a time."""

    devices: int | None = None  # None: as its settings say
    gpus: str | None = None


def lanes_for(runs: Sequence[Settings], side_by_side: bool | None) -> list[Lane]:
    """With fewer runs than devices, each gets several. `side_by_side=None` means: if the runs are small."""
    small = all(map(_is_small, runs))
    if len(runs) < 2 or not (small if side_by_side is None else side_by_side):
        return [Lane()]
    first = runs[0]
    alike = all(getattr(run, name) == getattr(first, name) for run in runs for name in HARDWARE)
    if launcher() or first.num_nodes > 1 or not alike:
        if side_by_side:
            raise UserError("--side-by-side needs one machine, no torchrun or srun, and the same devices for all runs.")
        return [Lane()]
    gpus = 0 if first.accelerator == "cpu" else num_cuda_devices()
    devices = (gpus or core_count()) if first.devices in ("auto", -1) else int(first.devices)
    check_count("devices", devices)
    check_workers(devices * first.workers_per_device)
    if gpus and devices > gpus:
        raise UserError(
            f"devices={devices}, but this machine has {gpus} GPUs. To share them, use --workers-per-device."
        )
    count = min(devices, len(runs))
    share = devices // count
    if not gpus:
        return [Lane(share)] * count
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible else list(map(str, range(gpus)))
    return [Lane(share, ",".join(names[index * share : (index + 1) * share])) for index in range(count)]


def _is_small(run: Settings) -> bool:
    if "data" in run.arguments:
        return run.dataset == "fl_lightning.data:Tables"
    return run.model in SMALL or (run.image_size or SMALL_IMAGES + 1) <= SMALL_IMAGES


def run_all(
    runs: Mapping[str, Settings],
    lanes: Sequence[Lane],
    forked: bool,
    ended: Callable[[str, Exception | None, Process | None], None],
) -> None:
    """The runs are given by their headings. On a terminal, a bar shows the latest line of the oldest that runs."""
    waiting, free = deque(runs.items()), deque(lanes)
    running: dict[str, tuple[Process, Lane]] = {}
    bar = _Bar(total=len(runs), unit="run", leave=False, disable=not (runs and shows_bars()))
    next_look = time.monotonic()
    try:
        while waiting or running:
            while waiting and free:
                (heading, settings), lane = waiting.popleft(), free.popleft()
                settings = replace(settings, devices=lane.devices or settings.devices)
                try:
                    running[heading] = Process(settings, run_experiment if forked else None, gpus=lane.gpus), lane
                except OSError as error:
                    free.append(lane)
                    ended(heading, error, None)
            time.sleep(POLL_SECONDS)
            for heading in [heading for heading, (process, _) in running.items() if process.status is not None]:
                process, lane = running.pop(heading)
                free.append(lane)
                bar.clear()
                ended(heading, _error_of(process), process)
                bar.update()
            if running and not bar.disable and time.monotonic() > next_look:
                oldest, next_look = next(iter(running.values()))[0], time.monotonic() + 1
                bar.set_postfix_str("".join(oldest.output[-1:]))
    finally:
        bar.close()
        stop(process for process, _ in running.values())


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # its thread would not survive a fork


def _error_of(process: Process) -> UserError | None:
    try:
        process.finish()
    except UserError as error:
        return error
    return None
