"""The pictures that every run draws."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fl_common.curves import History, as_trained, late_change_in, round_axes, series
from fl_common.plotting import COLOURS, drawing
from fl_lightning.run.client_table import SPREAD, columns_of
from fl_lightning.server.schedule import Timeline
from fl_lightning.server.state import ClientMetrics

MOST_PANELS, PANELS_A_ROW, MOST_NAMED = 9, 3, 24
SOURCES = {
    "test/": "test (global model)", "val/": "validation (global model)", "clients/test/": "test (mean over clients)",
    "clients/val/": "validation (mean over clients)", "train/": "during local training",
    "clients/train/": "training data (mean over clients)",
}  # fmt: skip


def _metrics_in(columns: Collection[str]) -> list[str]:
    """Accuracy and loss first, then whatever else the module logs."""
    spread = {name + suffix for name in columns for suffix in SPREAD if name.startswith("clients/")}
    found = {name.removeprefix(at) for name in columns for at in SOURCES if name.startswith(at) and name not in spread}
    return sorted(found - {"lr"}, key=lambda name: (name != "accuracy", name != "loss", name))[:MOST_PANELS]


def _grid(panels: int) -> tuple[int, int]:
    columns = 2 if panels == 4 else min(panels, PANELS_A_ROW)
    return math.ceil(panels / columns), columns


def draw_curves(path: Path, history: History, title: str) -> None:
    trained = as_trained(history)
    columns = {name for row in trained for name, value in row.items() if math.isfinite(value)}
    metrics = _metrics_in(columns) or ["loss"]
    rows, across = _grid(len(metrics))
    with drawing(path, max(4.6 * across, 6), 3.6 * rows + 0.5) as figure:
        handles: dict[Any, Any] = {}
        for panel, metric in enumerate(metrics, 1):
            axes = round_axes(figure, rows, across, panel, ylabel=metric)
            for (prefix, source), colour in zip(SOURCES.items(), COLOURS, strict=False):
                _plot(axes, trained, prefix + metric, source, color=colour)
            if metric == "accuracy" and (method := late_change_in(history)):
                star = {"marker": "*", "ms": 11, "ls": "", "color": COLOURS[0]}
                _plot(axes, history, f"{method}/accuracy_after", f"test, after {method.title()}", **star)
            handles |= {line.get_label(): line for line in axes.lines}
        if handles:
            figure.legend(handles=list(handles.values()), loc="outside lower center", ncols=max(across, 2))
        figure.suptitle(title)


def draw_clients(path: Path, by_client: ClientMetrics, names: Sequence[str], title: str) -> None:
    """Each metric of the clients' test data, or else of their validation or training data, from the lowest value up."""
    columns = columns_of(by_client)
    split = next((at for at in ("test/", "val/") if any(name.startswith(at) for name in columns)), "train/")
    metrics = _metrics_in([name for name in columns if name.startswith(split)]) or ["loss"]
    rows, across = _grid(len(metrics))
    is_named = len(by_client) <= MOST_NAMED
    height = 1.4 + 0.22 * max(len(by_client), 5) if is_named else 3.6
    with drawing(path, max(4.6 * across, 6), height * rows + 0.5) as figure:
        for panel, metric in enumerate(metrics, 1):
            values = {client: own.get(split + metric, math.nan) for client, own in by_client.items()}
            ranked = sorted((value, names[client]) for client, value in values.items() if math.isfinite(value))
            axes = figure.add_subplot(rows, across, panel, xlabel=f"{split[:-1]} {metric}")
            if ranked:
                _draw_spread(axes, ranked, is_named)
                handles = axes.get_legend_handles_labels()
        if any(axes.lines for axes in figure.axes):
            figure.legend(*handles, loc="outside lower center", ncols=2)
        figure.suptitle(title)


def _draw_spread(axes: Any, ranked: Sequence[tuple[float, str]], is_named: bool) -> None:
    scores, places = np.array([score for score, _ in ranked]), np.arange(1, len(ranked) + 1)
    axes.plot(scores, places, "o", markersize=6 if is_named else 2.5)
    axes.axvline(scores.mean(), color=COLOURS[1], label="mean")
    axes.axvline(np.quantile(scores, 0.1), color=COLOURS[2], linestyle="--", label="tenth percentile")
    axes.grid(True)
    if is_named:
        axes.set_yticks(places, [name if len(name) <= 24 else f"{name[:12]}…{name[-11:]}" for _, name in ranked])
        axes.set_ylim(0.4, len(ranked) + 0.6)
    axes.set_ylabel("client" if is_named else "clients, by rank")


def _plot(axes: Any, history: History, name: str, label: str, **style: Any) -> None:
    rounds, values = series(history, name)
    if len(rounds):
        axes.plot(rounds, values, label=label, **{"marker": "o" if len(rounds) < 15 else None} | style)


def draw_timeline(path: Path, timeline: Timeline, names: Sequence[str]) -> None:
    """Who worked when, as the run began; and how many of each client's uploads counted in all of it."""
    with drawing(path, 9.6, min(7.0, 2.4 + 0.16 * len(names))) as figure:
        when, how_often = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1))
        for counted, label, colour in ((True, "counted", COLOURS[0]), (False, "late or left out", COLOURS[1])):
            if work := [own for own in timeline.work if own[3] == counted]:
                clients, began, ended, _ = map(np.array, zip(*work, strict=True))
                when.barh(clients, ended - began, 0.7, began, color=colour, edgecolor="white", lw=0.3, label=label)
        when.set(xlabel="virtual seconds", ylabel="client", title=f"The first {len(timeline.work):,} local trainings")
        how_often.barh(list(timeline.participation), list(timeline.participation.values()), 0.7, color=COLOURS[0])
        how_often.set(xlabel="uploads that counted", title="The whole run")
        if len(names) <= MOST_NAMED:
            when.set_yticks(range(len(names)), [name[:24] for name in names])
        figure.legend(loc="outside lower center", ncols=2)


def draw_partition(path: Path, counts: np.ndarray) -> None:
    from matplotlib.colors import LogNorm
    from matplotlib.ticker import MaxNLocator

    with drawing(path, 8, 4.6) as figure:
        sizes, classes = figure.subplots(2, 1, sharex=True, height_ratios=(1, 3.2))
        sizes.stairs(counts.sum(1), np.arange(len(counts) + 1) - 0.5, fill=True)
        sizes.set(ylabel="samples", title=f"{counts.sum():,} samples on {len(counts):,} clients")
        shown = np.ma.masked_equal(counts.T, 0)
        image = classes.imshow(
            shown, aspect="auto", cmap="viridis_r", norm=LogNorm(1, max(2, counts.max())), origin="lower"
        )
        classes.set(xlabel="client", ylabel="class")
        for axis in (classes.xaxis, classes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
        figure.colorbar(image, ax=classes, label="samples (white: none)", format="%g")
