"""The pictures of a comparison."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fl_callbacks.loss_landscape import load_path, measure_grid
from fl_callbacks.maths import landscape
from fl_callbacks.maths.landscape import Plane, Point
from fl_common.curves import as_trained, late_change_in, round_axes, series
from fl_common.errors import UserError
from fl_common.files import write_json
from fl_common.isolation import CPU
from fl_common.landscape_plots import draw_paths
from fl_common.plotting import drawing, line_style
from fl_common.training_data import spread
from fl_lightning.data.shard import Shard
from fl_lightning.experiment.resolve import HARDWARE
from fl_lightning.report.cases import differing
from fl_lightning.report.paper_table import proper_name
from fl_lightning.report.runs import Run, finished, missing_seeds
from fl_lightning.report.table import Table

PLANE_RESOLUTION, PLANE_SAMPLES = 15, 256
LOGARITHMIC_LOSS_FROM = 1000  # the highest over the lowest: a run that diverges would flatten all others
# What curves are drawn against: the column, its unit and the axis's label.
X_AXES = {
    "rounds": ("round", 1, "round"),
    "bytes": ("comm/total_bytes", 1e-6, "MB sent, up and down"),
    "time": ("time/total_seconds", 1, "seconds"),
    "clock": ("clock/seconds", 1, "virtual seconds"),
}


def draw_curves(path: Path, table: Table, x: str = "rounds") -> None:
    """The mean over seeds, with a band of one standard deviation. The loss stands beside the metric."""
    metric = table.metric
    panels = {metric.name: (metric.heading, metric.unit)}
    loss = f"{metric.name.rpartition('/')[0]}/loss"
    if loss not in panels and any(loss in run.columns for run in table.case.runs):
        panels[loss] = ("test loss" if loss == "test/loss" else loss, 1)
    with drawing(path, 9.6 if len(panels) > 1 else 6.4, 4.2, pdf=True) as figure:
        handles = {}
        for number, (name, (label, unit)) in enumerate(panels.items(), 1):
            if x == "rounds":
                axes = round_axes(figure, 1, len(panels), number, ylabel=label)
            else:
                axes = figure.add_subplot(1, len(panels), number, xlabel=X_AXES[x][2], ylabel=label)
                axes.grid(True)
            for index, line in enumerate(table.lines):
                # The baseline shows under a method that matches it.
                style = line_style(index) | {"linewidth": 1.3 if index else 3}
                if (handle := _curve(axes, table.case.groups[line.label], name, unit, x, style)) is not None:
                    handles[line.label] = handle
            heights = [height for curve in axes.lines for height in curve.get_ydata()]
            if name == loss and heights and 0 < LOGARITHMIC_LOSS_FROM * min(heights) < max(heights):
                axes.set_yscale("log")
        if drawn := [line.label for line in table.lines if line.label in handles]:
            names = [_in_legend(label, table.case.groups[label], metric.name) for label in drawn]
            figure.legend([handles[label] for label in drawn], names, loc="outside lower center", ncols=len(drawn))
        figure.suptitle(textwrap.fill(table.case.title, 90 if len(panels) > 1 else 60))


def _in_legend(label: str, runs: Sequence[Run], name: str) -> str:
    missing = missing_seeds(runs, name)
    return proper_name(label, runs[0]) + (f" ({missing})" if missing else "")


def _curve(axes: Any, runs: Sequence[Run], name: str, unit: float, x: str, style: dict[str, Any]) -> Any:
    column, x_unit, _ = X_AXES[x]
    runs = [run for run in finished(runs) if name in run.columns]
    if not runs:
        return None
    curves = [series(as_trained(run.history), name) for run in runs]
    places = [series(run.history, column) for run in runs]
    rounds = reduce(np.intersect1d, (curve[0] for curve in curves + places))
    if not len(rounds):
        return None
    # Seeds are averaged round by round, on both axes.
    values, along = (np.stack([own[np.isin(at, rounds)] for at, own in each]) for each in (curves, places))
    values, along = values * unit, along.mean(0) * x_unit
    mean = values.mean(0)
    if rounds.tolist() == [0]:  # one-shot methods; their outputs are not logits, so their loss means nothing
        if name.endswith("/loss"):
            return None
        if x == "rounds":
            return axes.axhline(mean[0], **style | {"linestyle": "-."})
    if len(values) > 1:
        deviation = values.std(0, ddof=1)
        axes.fill_between(along, mean - deviation, mean + deviation, color=style["color"], alpha=0.12, linewidth=0)
    method = late_change_in(runs[0].history)
    changed = [run.history[-1].get(f"{method}/accuracy_after") for run in runs]
    if method and name == "test/accuracy" and None not in changed:
        axes.plot(along[-1], unit * np.mean(np.array(changed)), "*", markersize=11, color=style["color"])
        axes.set_title(f"Stars: after {method.title()}")
    return axes.plot(along, mean, marker="o" if len(rounds) == 1 else None, **style)[0]


def axis_warnings(table: Table, x: str) -> list[str]:
    found = [
        f"{label} has no curve against {x}, since its runs do not record it."
        for label, runs in table.case.groups.items()
        if any(run.history and X_AXES[x][0] not in run.columns for run in runs)
    ]
    if x == "time" and (hardware := differing(table.case.runs, HARDWARE)):
        found.append(f"The times are not comparable: the runs differ in {', '.join(hardware)}.")
    return found


def first_seed(table: Table) -> dict[str, Run]:
    """Each method's run with the baseline's first seed."""
    seed = table.case.groups[table.baseline][0].seed
    return {line.label: run for line in table.lines for run in table.case.groups[line.label] if run.seed == seed}


def draw_shared_plane(path: Path, table: Table, trust_code: bool) -> None:
    """The paths of one seed's runs over the first run's training loss, with its BatchNorm statistics."""
    from fl_lightning.experiment.datasets import load_data
    from fl_lightning.experiment.models import Classifier, build_module
    from fl_lightning.experiment.stored import load_latest_weights, settings_of_run

    runs = {
        label: run for label, run in first_seed(table).items() if any(run.folder.glob("landscape/path/*.safetensors"))
    }
    paths = [load_path(run.folder / "landscape" / "path") for run in runs.values()]
    if len({own.shape[1] for own in paths}) != 1 or sum(map(len, paths)) < 3:
        raise UserError(
            f"--paths needs runs of one model that kept their paths (--landscape), and {table.case.title} has none."
        )
    folder = next(iter(runs.values())).folder
    data = load_data(replace(settings_of_run(folder, trust_code), pretrained=False, weights=None))
    module = build_module(data.settings, data.inputs)
    load_latest_weights(module.network if isinstance(module, Classifier) else module, folder)
    pool = Shard.union([Shard.of(client.train, "A client") for client in data.clients.values()])

    def measure(plane: Plane, points: Sequence[Point], samples: int) -> list[float]:
        return landscape.losses_on(module, plane, points, list(pool.batches(64, CPU, spread(len(pool), samples))))

    plane, coordinates, explained = landscape.principal_plane(paths)
    with torch.no_grad():
        surface = measure_grid(measure, plane, *landscape.path_axes(coordinates, PLANE_RESOLUTION), PLANE_SAMPLES)
    points = {label: own.tolist() for label, own in zip(runs, coordinates, strict=True)}
    write_json(path.with_suffix(".json"), surface | {"explained": explained, "paths": points})
    draw_paths(path, surface | {"explained": explained}, points)
