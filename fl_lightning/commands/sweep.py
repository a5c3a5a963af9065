"""`fl-lightning sweep`: methods by cases by seeds, each in a folder of its own."""

import itertools
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from fl_callbacks._helpers.errors import UserError
from fl_lightning.core.errors import WorkerLost
from fl_lightning.experiment.resolve import as_config, as_resumed, normalised, resolve
from fl_lightning.experiment.run import build_methods, check_unchanged, forks, run_experiment, slug
from fl_lightning.experiment.settings import PRESETS, Settings
from fl_lightning.experiment.yaml_files import read_yaml
from fl_lightning.report.runs import Run
from fl_lightning.run.identity import differences, flattened
from fl_lightning.trainer import FREE_SETTINGS

AXES = ("methods", "alphas", "cases", "seeds")
DATA_DECIDES = ("clients", "clients_per_round", "image_size", "partition")
MAX_RUNS = 10_000


def _listed(value: Any) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    return [part for item in items for part in (item.split(",") if isinstance(item, str) else [item]) if part != ""]


def expand(file: Mapping[str, Any], flags: Mapping[str, Any], out: Path) -> list[Settings]:
    """A run's settings are the file's, then its case's, then its method's, then the flags."""
    axes = {axis: _listed(flags.get(axis, file.get(axis, []))) for axis in AXES}
    common, overrides = (
        normalised({key: value for key, value in layer.items() if key not in AXES}) for layer in (file, flags)
    )
    if not axes["methods"]:
        raise UserError("A sweep needs methods: give a sweep file with `methods:`, or --methods fedavg fedegg.")
    if not all(isinstance(case, dict) for case in axes["cases"]):
        raise UserError("Each entry under `cases:` must hold settings, such as {dataset: cifar10, alpha: 0.1}.")
    for single, axis in (("method", "methods"), ("alpha", "alphas"), ("seed", "seeds")):
        if single in overrides and axes[axis]:
            axes[axis] = [overrides.pop(single)]
    if (count := math.prod(len(values) or 1 for values in axes.values())) > MAX_RUNS:
        raise UserError(f"The sweep has {count:,} runs, over the limit of {MAX_RUNS:,}.")
    runs: dict[str, Settings] = {}
    for case, alpha, seed, method in itertools.product(
        *(axes[axis] or [None] for axis in ("cases", "alphas", "seeds", "methods"))
    ):
        place = normalised(case or {}) | ({} if alpha is None else {"alpha": alpha})
        own = normalised(method) if isinstance(method, dict) else {"method": method}
        settings = resolve({}, PRESETS, common | place | own | ({} if seed is None else {"seed": seed}) | overrides)
        build_methods(settings)  # a refused stack or argument must not surface hours in
        where = "-".join(f"{key}={getattr(settings, key, value)}" for key, value in place.items())
        details = [f"{key}={value}" for key, value in own.items() if key != "method"]
        label = settings.name if "name" in own else " ".join([settings.method, *details])
        folder = str(out.joinpath(*([slug(where)] if where else []), slug(str(label)), f"seed{settings.seed}"))
        if folder in runs:
            raise UserError(f"Two runs of the sweep would share {folder}. Give each entry a name of its own.")
        runs[folder] = replace(settings, name=label, out=folder, resume=True)
    return list(runs.values())


def _is_done(settings: Settings) -> bool:
    folder = Path(str(settings.out))
    if not (folder / "summary.json").exists():
        return False
    wanted = {
        name: value
        for name, value in flattened(as_config(settings)).items()
        if (name == "rounds" or name not in FREE_SETTINGS) and (name in settings.given or name not in DATA_DECIDES)
    }
    return not differences(Run.read(folder).config, wanted)


def _check_done(settings: Settings) -> None:
    """In a forked process where runs get one, since torch's threads do not survive a later fork."""
    if forks():
        _check_status(_run_forked(check_unchanged, settings), settings)
    else:
        check_unchanged(settings)


def _run(settings: Settings) -> None:
    """In a process of its own, so that not even a crash or the out-of-memory killer ends the sweep."""
    _check_status(_run_forked(run_experiment, settings) if forks() else _run_as_command(settings), settings)


def _check_status(status: int | None, settings: Settings) -> None:
    if status in (-signal.SIGINT, 128 + signal.SIGINT):
        raise KeyboardInterrupt
    if status:
        cause = f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else "failed; see above"
        raise UserError(f"The run in {settings.out} {cause}.")


def _run_forked(work: Callable[[Settings], Any], settings: Settings) -> int | None:
    context = multiprocessing.get_context("fork")
    messages = context.SimpleQueue()
    process = context.Process(target=_run_in_child, args=(work, settings, messages))
    process.start()
    try:
        process.join()
    except KeyboardInterrupt:
        process.join(1)  # a terminal's Ctrl-C has reached the run too; any other has not
        process.terminate()
        process.join()
        raise
    if not messages.empty():
        raise UserError(messages.get())
    return process.exitcode


def _run_in_child(work: Callable[[Settings], Any], settings: Settings, messages: Any) -> None:
    threading.Thread(target=_stop_with_the_sweep, daemon=True).start()
    try:
        work(settings)
    except (UserError, WorkerLost) as error:
        messages.put(str(error)[:4000])  # more could fill the pipe, which is read only afterwards
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _stop_with_the_sweep() -> None:
    if sweep := multiprocessing.parent_process():
        sweep.join()
        os.kill(os.getpid(), signal.SIGTERM)


def _run_as_command(settings: Settings) -> int:
    # Fabric starts GPU workers by running the command again, which must not be the whole sweep.
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as config:
        # Written out, these would count as the user's and overrule the clients that the data names.
        unasked = {"partition", "clients", "alpha", "clients_per_round"} - settings.given
        yaml.safe_dump({name: value for name, value in as_config(settings).items() if name not in unasked}, config)
        config.flush()
        command = [sys.executable, "-m", "fl_lightning", "train", "--config", config.name, "--resume"]
        command += ["--allow-changes"] * settings.allow_changes
        return subprocess.run(command).returncode


def run_sweep(file: str | None, flags: dict[str, Any]) -> None:
    content = {key.strip().lower(): value for key, value in read_yaml(file).items()} if file else {}
    default = content.pop("out", None) or Path("runs") / slug(Path(file or "sweep").stem)
    out, dry_run = Path(flags.pop("out") or default).expanduser(), flags.pop("dry_run")
    runs, failures = expand(content, flags, out), []
    for number, settings in enumerate(runs, 1):
        heading = f"[{number}/{len(runs)}] {settings.out}"
        try:
            settings = as_resumed(settings)
            done = _is_done(settings)
            if done and not dry_run:
                _check_done(settings)
            print(heading + ": already done" * done, flush=True)
            if not (done or dry_run):
                _run(settings)
        except Exception as error:  # one run should not cost the night
            print(f"error: {heading}: {error}", file=sys.stderr, flush=True)
            failures.append(str(settings.out))
    if failures:
        raise UserError(f"{len(failures)} of {len(runs)} runs failed: {', '.join(failures)}")
    print(f"Next: fl-lightning compare {out}")
