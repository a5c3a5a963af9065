"""The runs of a sweep, from its file and flags: methods by conditions by seeds, each in a folder of its own."""

import itertools
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fl_common.errors import UserError
from fl_common.plain_values import plain
from fl_lightning.commands.sweep_files import Origins
from fl_lightning.experiment.description import check_reaches_a_site
from fl_lightning.experiment.layers import normalised, overlaid, with_values
from fl_lightning.experiment.resolve import build_methods, typed
from fl_lightning.experiment.settings import TYPES, Settings
from fl_lightning.experiment.sweep_record import SweepRecord
from fl_lightning.experiment.training import slug
from fl_lightning.experiment.yaml_files import SECTIONS, spelt
from fl_lightning.methods import built_in
from fl_lightning.run.identity import FREE_SETTINGS, is_data_location

log = logging.getLogger("fl_lightning")
AXES = ("methods", "alphas", "cases", "seeds")
MAX_RUNS = 10_000
# Their best value is the easiest task, or the luckiest; or the sweep sets them itself.
NOT_TUNED = (
    "method", "extra_methods", "seed", "dataset", "partition", "clients", "alpha", "min_size", "shards_per_client",
    "clients_per_round", "train_fraction", "holdout", "client_holdout", "test_samples", "allow_changes",
    "dirichlet_cap", "classes", "eval_train_fraction",
    *(name for name in FREE_SETTINGS if name != "guide_data"),
)  # fmt: skip
DISTRIBUTION_KEYS = {"value", "values", "min", "max", "distribution"}  # of W&B's sweeps
Grid = dict[str, list[Any]]


@dataclass
class Planned:
    settings: Settings
    record: SweepRecord
    given: dict[str, Any]  # what the settings were resolved from
    grid: Grid  # what is still to be tuned
    origins: Origins

    @property
    def folder(self) -> Path:
        return Path(str(self.settings.out))

    def changed(self, values: Mapping[str, Any], record: SweepRecord) -> "Planned":
        given = with_values(self.given, values)
        settings = replace(self.origins.resolve(given), name=self.settings.name, out=self.settings.out, resume=True)
        settings = replace(settings, asked=self.settings.asked)
        build_methods(settings)
        return Planned(settings, record, given, {}, self.origins)


def listed(value: Any) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    return [part for item in items for part in (item.split(",") if isinstance(item, str) else [item]) if part != ""]


def check_size(count: int) -> None:
    if count > MAX_RUNS:
        raise UserError(f"The sweep has {count:,} runs, over the limit of {MAX_RUNS:,}.")


def plan(file: Mapping[str, Any], flags: Mapping[str, Any], out: Path, origins: Origins) -> list[Planned]:
    """A run takes the flat settings under `config`, then the file's, its condition's, its method's and the flags."""
    axes = {axis: listed(flags.get(axis, file.get(axis, []))) for axis in AXES}
    common, shared_grid = _with_grid({key: value for key, value in file.items() if key not in (*AXES, "config")})
    common = overlaid(file.get("config", {}), common)
    overrides = normalised({key: value for key, value in flags.items() if key not in AXES})
    if not axes["methods"]:
        raise UserError("A sweep needs methods: give a sweep file with `methods:`, or --methods fedavg fedegg.")
    if not all(isinstance(case, dict) for case in axes["cases"]):
        raise UserError("Each entry under `cases:` must hold settings, such as {dataset: cifar10, alpha: 0.1}.")
    for single, axis in (("method", "methods"), ("alpha", "alphas"), ("seed", "seeds")):
        if single in overrides and axes[axis]:
            axes[axis] = [overrides.pop(single)]
    check_size(math.prod(len(values) or 1 for values in axes.values()))
    if "alphas" not in flags and axes["alphas"] and any("alpha" in case for case in axes["cases"]):
        raise UserError("alpha is set both under `cases:` and by `alphas:`. Remove one of them.")
    places = [
        normalised(case) | ({} if alpha is None else {"alpha": alpha})
        for case, alpha in itertools.product(axes["cases"] or [{}], axes["alphas"] or [None])
    ]
    in_cases = dict.fromkeys(name for place in places for name in place)
    runs: dict[Path, Planned] = {}
    for place, seed, (row, method) in itertools.product(places, axes["seeds"] or [None], enumerate(axes["methods"])):
        own, own_grid = _with_grid(method if isinstance(method, dict) else {"method": method})
        grid = {name: values for name, values in shared_grid.items() if name not in own} | own_grid
        given = overlaid(common, place, own, {} if seed is None else {"seed": seed}, overrides)
        settings = origins.resolve(with_values(given, {name: grid[name][0] for name in grid}))
        _check_not_fixed(
            grid, {"a flag": overrides, "an entry under `cases:`": place, "its method's entry": own}, settings
        )
        check_reaches_a_site(settings, [*grid, *place, *own, *overrides])
        if secret := next((name for name in grid if name in settings.secrets), None):
            raise UserError(f"{secret} cannot be tuned, since it is a secret.")
        build_methods(settings)  # a refused stack or argument must not surface hours in
        if isinstance(method, dict):
            _check_entry(method, settings, method_is_given="method" in given)
        details = [f"{key}={value}" for key, value in _public(own, settings).items() if key != "method"]
        label = str(settings.name) if "name" in own else " ".join([settings.method, *details])
        if unused := [name for name in own_grid if not _applies(name, settings)]:
            raise UserError(f"Tuning {unused[0]} would have no effect on {label}.")
        where = "-".join(f"{key}={_as_run(key, value, settings)}" for key, value in _public(place, settings).items())
        folder = out.joinpath(*([slug(where)] if where else []), slug(label), f"seed{settings.seed}")
        if folder in runs:
            raise UserError(f"Two runs of the sweep would share {folder}. {_why_shared(runs[folder], label, row)}")
        runs[folder] = Planned(
            replace(settings, name=label, out=str(folder), resume=True),
            SweepRecord(case=_case(list(_public(in_cases, settings)), common | place | overrides), row=row),
            given,
            {name: values for name, values in grid.items() if _applies(name, settings)},
            origins,
        )
    if unused := [name for name in shared_grid if not any(name in run.grid for run in runs.values())]:
        raise UserError(
            f"Tuning {unused[0]} would have no effect: every method of the sweep either lacks it or sets it in its "
            "entry."
        )
    if len(axes["alphas"]) > 1 and (others := {run.settings.partition for run in runs.values()} - {"dirichlet"}):
        log.warning(f"alpha has no effect on the partition {min(others)}, whose runs are repeated for each alpha.")
    return list(runs.values())


def _check_not_fixed(grid: Grid, layers: Mapping[str, Mapping[str, Any]], settings: Settings) -> None:
    for where, layer in layers.items():
        fixed = {settings.stands_for.get(name, name) for name in layer}
        if name := next((name for name in grid if settings.stands_for.get(name, name) in fixed), None):
            raise UserError(f"{name} is under `tune:`, but {where} sets it too. Take it out of one of them.")


def _as_run(key: str, written: Any, settings: Settings) -> Any:
    return written if key in settings.stands_for else getattr(settings, key, written)


def _check_entry(entry: Mapping[str, Any], settings: Settings, *, method_is_given: bool) -> None:
    """An entry must not run one method under the name or the arguments of another."""
    keys = [spelt(key).partition(".")[0] for key in entry]
    running = {"fedavg", *settings.arguments}
    idle, label = built_in().keys() - running, str(settings.name) if "name" in keys else ""
    if "method" in keys:
        if name := min(idle.intersection(keys), default=None):
            raise UserError(
                f"The entry for {settings.method} has arguments of {name}, which it does not run. Remove them, or add "
                f"+{name} to its method."
            )
    elif named := sorted(name for name in idle if name in keys or _begins_with(label, name)):
        raise UserError(
            f"An entry under `methods:` names {named[0]}, but would run {settings.method}. "
            f"Each is an item of a list, such as `- {named[0]}` or `- {{method: {named[0]}, lr: 0.1}}`."
        )
    elif label and not method_is_given and not any(_begins_with(label, name) for name in running):
        raise UserError(f"The entry {label!r} has no `method:`, so it would run {settings.method}. Say which it runs.")


def _begins_with(label: str, method: str) -> bool:
    """In any case and punctuation: Fed-Prox and "FedProx (mu=1)" both begin with fedprox."""
    return bool(re.match(r"[\W_]*".join(map(re.escape, method)) + "(?![a-z])", label.lower()))


def _why_shared(other: Planned, label: str, row: int) -> str:
    if other.record.row == row:
        return (
            "Either a seed, an alpha or a condition is listed twice, or a flag or the method's entry overrides the "
            "setting in which the conditions differ."
        )
    if other.settings.name != label:
        return (
            f"The names {other.settings.name!r} and {label!r} must differ in a letter or digit within their first 80 "
            "characters."
        )
    return "Give each entry a different name."


def _public(values: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """Without the methods' secrets. In a name, any method's `key` counts as one."""
    keys = {f"{method}.key" for method in settings.arguments if method != "model_args"}
    return {name: value for name, value in values.items() if name not in settings.secrets | keys}


def _case(names: list[str], given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: plain(typed(name, given[name], TYPES.get(name, Any))) if name in given else None for name in names}


def _applies(name: str, settings: Settings) -> bool:
    name = settings.stands_for.get(name, name)
    return "." not in name or name.partition(".")[0] in settings.arguments


def _with_grid(layer: Mapping[str, Any]) -> tuple[dict[str, Any], Grid]:
    """A layer's settings, and what it has under `tune:`."""
    settings = normalised({key: value for key, value in layer.items() if spelt(key) != "tune"})
    tune: Any = next((value for key, value in layer.items() if spelt(key) == "tune"), {})
    if not isinstance(tune, dict):
        raise UserError("`tune:` must hold settings and their values, such as {lr: [0.01, 0.03, 0.1]}.")
    for name, values in tune.items():
        if isinstance(values, dict) and values.keys() & DISTRIBUTION_KEYS and name not in ("model_args", *SECTIONS):
            raise UserError(f"Under `tune:`, write {name}'s values as a list, such as {name}: [0.01, 0.03, 0.1].")
    grid = normalised(tune)
    for name, values in grid.items():
        if name in NOT_TUNED or (isinstance(values, list) and any(is_data_location(name, own) for own in values)):
            raise UserError(f"{name} cannot be tuned. To compare its values, list them under `cases:`.")
        if not (isinstance(values, list) and values) or (
            name.partition(".")[0] not in SECTIONS and any(isinstance(value, dict) for value in values)
        ):
            raise UserError(f"Under `tune:`, {name} needs a list of values, such as [0.01, 0.03, 0.1].")
    return settings, grid
