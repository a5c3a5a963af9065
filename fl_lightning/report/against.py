"""The final figure against a setting or a column, with a line for each method."""

import math
import re
import statistics
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_common.errors import UserError
from fl_common.plotting import drawing, line_style
from fl_lightning.experiment.sweep_record import described, is_number
from fl_lightning.report.cases import differing, grouped, title_parts
from fl_lightning.report.metric import Metric, columns_of, nearest
from fl_lightning.report.paper_table import proper_name
from fl_lightning.report.runs import Run, finished, missing_seeds
from fl_lightning.report.table import finite, value_of

LOGARITHMIC_FROM = 16  # the ratio of the largest value to the smallest
MARKERS = "osD^v"


@dataclass
class Point:
    """The seeds of one experiment."""

    x: Any  # None if the runs do not have it, as a method without DP has no epsilon
    values: list[float]
    run: Run
    missing: str  # says so if a seed has not finished

    @property
    def deviation(self) -> float:
        return statistics.stdev(self.values) if len(self.values) > 1 else 0.0


Panels = dict[str, dict[str, list[Point]]]  # by title, then by the line's label


def check_against(name: str, runs: Sequence[Run]) -> None:
    settings = {setting for run in runs for setting, value in run.config.items() if value is not None}
    if name not in (known := [*columns_of(runs), *sorted(settings)]):
        raise UserError(f"--against {name}: no run has such a setting or column.{nearest(name, known)}")


def arrange(runs: Sequence[Run], name: str, metric: Metric, last: int | None) -> tuple[Panels, list[str]]:
    """The points, and warnings about what else changes along a line."""
    is_column = name in columns_of(runs)
    panels: Panels = {}
    warnings = []
    for title, together in grouped(runs, lambda run: _title(run, name)).items():
        for label, alike in _by_label(together, name, is_column).items():
            points = _points(alike, name, is_column, metric, last)
            for own, line in _lines(label, points, name).items():
                panels.setdefault(title, {})[own] = line
                others = [other for other in _changing([point.run for point in line]) if other != name]
                if len(others) > is_column:  # a column moves only because some setting does
                    warnings.append(f"Against {name}, the points of {own} also differ in {', '.join(others)}.")
    if not any(point.x is not None for lines in panels.values() for line in lines.values() for point in line):
        raise UserError(f"--against {name}: no run has both a value of {name} and a final {metric.name}.")
    return panels, list(dict.fromkeys(warnings))


def _title(run: Run, name: str) -> str:
    """Of the run's panel: all that makes a table, but for what is on the axis."""
    dataset, split, cohort = title_parts(run)
    of_split = {"dirichlet": "alpha", "shards": "shards_per_client"}.get(run.config.get("partition", ""), "")
    parts = [(dataset, ["dataset"]), (split, ["partition", of_split]), (cohort, ["clients_per_round"])]
    return ", ".join(part for part, settings in parts if name not in settings)


def _by_label(runs: Sequence[Run], name: str, is_column: bool) -> dict[str, list[Run]]:
    """A sweep labels an entry by its settings. Without the one that moves it along the axis, entries form one line."""
    by_method = grouped(runs, lambda run: run.config["method"])
    changing = {method: _changing(own) for method, own in by_method.items()}

    def label_of(run: Run) -> str:
        own = changing[run.config["method"]]
        setting = own[0] if is_column and len(own) == 1 and is_number(run.config.get(own[0])) else name
        return proper_name(re.sub(rf" {re.escape(setting)}=\S+", "", run.label), run)

    return grouped(runs, label_of)


def _points(runs: Sequence[Run], name: str, is_column: bool, metric: Metric, last: int | None) -> list[Point]:
    names = [*differing(runs), "rounds", name]
    points = []
    for seeds in grouped(runs, lambda run: repr([run.config.get(setting) for setting in names])).values():
        # A method that a condition does not touch has run once in each, to the same result.
        results = {
            (run.seed, y): run for run in finished(seeds) if math.isfinite(y := value_of(run, metric.name, last))
        }
        if not results:
            continue
        x = seeds[0].config.get(name)
        if is_column:
            found = finite(run.final(name) for run in results.values())
            x = statistics.fmean(found) if found else None
        elif is_number(x) and not math.isfinite(x):
            x = None
        points.append(Point(x, [metric.unit * y for _, y in results], seeds[0], missing_seeds(seeds, metric.name)))
    return points


def _changing(runs: Sequence[Run]) -> list[str]:
    """The settings in which runs differ, but for those that tuning chose."""
    tuned = {name for run in runs if run.record.choice for name in run.record.choice.chosen}
    return [name for name in differing(runs) | differing(runs, ["rounds"]) if name not in tuned]


def _lines(label: str, points: Sequence[Point], name: str) -> dict[str, list[Point]]:
    """Points at one place on the axis differ in something else, and go on a line for each value of that."""
    places = [[point.run for point in own] for own in grouped(points, lambda point: repr(point.x)).values()]
    names = dict.fromkeys(setting for runs in places for setting in _changing(runs) or differing(runs))

    def label_of(point: Point) -> str:
        details = [described({setting: point.run.config.get(setting)}) for setting in names]
        details += [f"no {name}"] * (point.x is None)
        return f"{label} ({', '.join(details)})" if details else label

    return grouped(points, label_of)


def draw_against(path: Path, panels: Panels, name: str, y_label: str) -> None:
    """Means over seeds, with bars of one standard deviation."""
    labels = list(dict.fromkeys(label for lines in panels.values() for label in lines))
    columns = min(len(panels), 3)
    rows, handles = math.ceil(len(panels) / columns), {}
    with drawing(path, 1.6 + 4.2 * columns, 0.4 + 3.6 * rows, pdf=True) as figure:
        for number, (title, lines) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, number, xlabel=name, ylabel=textwrap.fill(y_label, 40))
            axes.set_title(textwrap.fill(title, 48))
            axes.grid(True)
            places = [point.x for line in lines.values() for point in line if point.x is not None]
            numeric = all(map(is_number, places))
            for label, line in lines.items():
                handles[label] = _draw_line(axes, line, labels.index(label), numeric)
            if places and numeric:
                _scale(axes, sorted(set(places)), name)
        figure.legend([handles[label] for label in labels], labels, loc="outside lower center", ncols=len(labels))


def _draw_line(axes: Any, line: Sequence[Point], index: int, numeric: bool) -> Any:
    style = line_style(index)
    if line[0].x is None:
        mean, deviation = statistics.fmean(line[0].values), line[0].deviation
        axes.axhspan(mean - deviation, mean + deviation, color=style["color"], alpha=0.12, linewidth=0)
        _note(axes, line[0].missing, (0.5, mean), ("axes fraction", "data"), style["color"])
        return axes.axhline(mean, color=style["color"], linestyle="-.", linewidth=1.3)
    line = sorted(line, key=lambda point: point.x if numeric else str(point.x))
    x, y = [point.x if numeric else str(point.x) for point in line], [statistics.fmean(point.values) for point in line]
    axes.errorbar(x, y, [point.deviation for point in line], fmt="none", color=style["color"], capsize=3, linewidth=1)
    for point, place in zip(line, zip(x, y, strict=True), strict=True):
        _note(axes, point.missing, place, "data", style["color"])
    return axes.plot(x, y, marker=MARKERS[index % len(MARKERS)], markersize=5, linewidth=1.5, **style)[0]


def _note(axes: Any, text: str, place: tuple[Any, float], coordinates: Any, colour: Any) -> None:
    if text:
        above = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
        axes.annotate(text, place, xycoords=coordinates, color=colour, fontsize=7, **above)


def _scale(axes: Any, places: Sequence[float], name: str) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

    logarithmic = places[0] > 0 and places[-1] >= LOGARITHMIC_FROM * places[0]
    if logarithmic:
        axes.set_xscale("log")
    if "bytes" in name:
        axes.xaxis.set_major_formatter(EngFormatter("B"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    elif logarithmic and len(places) <= 8 and "/" not in name:  # the values of a setting
        axes.set_xticks(places, [f"{place:g}" for place in places])
        axes.minorticks_off()
    elif not logarithmic and all(isinstance(place, int) for place in places):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
