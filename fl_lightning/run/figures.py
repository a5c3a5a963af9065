"""The pictures that every run draws."""

from pathlib import Path
from typing import Any

import numpy as np

from fl_callbacks._helpers.figures import drawing
from fl_lightning.core.charts import History, as_trained, round_axes, series

ABOVE: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 2}  # a legend, clear of the curves


def draw_curves(path: Path, history: History, title: str) -> None:
    trained = as_trained(history)
    panels = 2 if len(series(history, "test/accuracy")[0]) else 1
    with drawing(path, 4.6 * panels, 3.8) as figure:
        if panels == 2:
            axes = round_axes(figure, 1, 2, 1, ylabel="test accuracy (%)")
            _plot(axes, trained, "test/accuracy", "as trained", unit=100)
            if any("refit/accuracy_after" in row for row in history):
                _plot(axes, history, "refit/accuracy_after", "after Refit", unit=100, marker="*", ms=11, ls="")
                axes.legend(**ABOVE)
        axes = round_axes(figure, 1, panels, panels, ylabel="loss")
        _plot(axes, trained, "test/loss", "test (global model)")
        _plot(axes, trained, "train/loss", "training (clients)")
        if axes.lines:
            axes.legend(**ABOVE)
        figure.suptitle(title)


def _plot(axes: Any, history: History, name: str, label: str, unit: float = 1, **style: Any) -> None:
    rounds, values = series(history, name)
    if len(rounds):
        axes.plot(rounds, unit * values, label=label, **{"marker": "o" if len(rounds) < 15 else None} | style)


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
