"""`fl-lightning sweep`: methods by cases by seeds, each in a folder of its own."""

import itertools
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from fl_callbacks._helpers.errors import UserError
from fl_lightning.experiment.resolve import as_config, normalised, read_yaml, resolve
from fl_lightning.experiment.run import build_methods, forks, run_experiment, slug
from fl_lightning.experiment.settings import PRESETS, Settings
from fl_lightning.report.runs import Run
from fl_lightning.run.identity import differences, flattened
from fl_lightning.trainer import FREE_SETTINGS

AXES = ("methods", "alphas", "cases", "seeds")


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
        if name == "rounds" or name not in FREE_SETTINGS
    }
    return not differences(Run.read(folder).config, wanted)


def _run(settings: Settings) -> None:
    if forks():
        run_experiment(settings)
        return
    # Fabric starts GPU workers by running the command again, which must not be the whole sweep.
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", encoding="utf-8") as config:
        yaml.safe_dump(as_config(settings), config)
        config.flush()
        if subprocess.run(
            [sys.executable, "-m", "fl_lightning", "train", "--config", config.name, "--resume"]
        ).returncode:
            raise UserError("see its message above")


def run_sweep(file: str | None, flags: dict[str, Any]) -> None:
    content = {key.strip().lower(): value for key, value in read_yaml(file).items()} if file else {}
    default = content.pop("out", None) or Path("runs") / slug(Path(file or "sweep").stem)
    out, dry_run = Path(flags.pop("out") or default).expanduser(), flags.pop("dry_run")
    runs, failures = expand(content, flags, out), []
    for number, settings in enumerate(runs, 1):
        done = _is_done(settings)
        print(f"[{number}/{len(runs)}] {settings.out}{': already done' * done}", flush=True)
        if not (done or dry_run):
            try:
                _run(settings)
            except UserError as error:  # one method that diverges should not cost the night
                print(f"error: {error}", file=sys.stderr, flush=True)
                failures.append(str(settings.out))
    if failures:
        raise UserError(f"{len(failures)} of {len(runs)} runs failed: {', '.join(failures)}")
    print(f"Next: fl-lightning compare {out}")
