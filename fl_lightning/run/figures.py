"""The pictures that every run draws."""

from pathlib import Path
from typing import Any

import numpy as np

from fl_callbacks._helpers.figures import drawing
from fl_lightning.core.charts import History, as_trained, round_axes, series


def draw_curves(path: Path, history: History, title: str) -> None:
    marker = "o" if len(history) < 15 else None
    rounds = series(history, "test/accuracy")[0]
    panels = 2 if len(rounds) else 1
    with drawing(path, 4.6 * panels, 3.6) as figure:
        if len(rounds):
            _draw_accuracy(round_axes(figure, 1, 2, 1, ylabel="test accuracy (%)"), history, marker)
        axes = round_axes(figure, 1, panels, panels, ylabel="loss")
        for name, label in (("test/loss", "test (global model)"), ("train/loss", "training (clients)")):
            if len((points := series(as_trained(history), name))[0]):
                axes.plot(*points, label=label, marker=marker)
                axes.legend()
        figure.suptitle(title)


def _draw_accuracy(axes: Any, history: History, marker: str | None) -> None:
    axes.plot(*_percent(series(as_trained(history), "test/accuracy")), marker=marker, label="as trained")
    if len((refitted := series(history, "refit/accuracy_after"))[0]):
        axes.plot(*_percent(refitted), "*", markersize=11, label="after Refit")
        axes.legend()


def _percent(points: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return points[0], 100 * points[1]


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
