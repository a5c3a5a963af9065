"""The pictures that FedEGG and FedCL draw."""

from pathlib import Path

import numpy as np

from fl_common.curves import History, round_axes, series
from fl_common.plotting import COLOURS, drawing


def draw_gate(path: Path, history: History) -> None:
    rounds, ratio = series(history, "fedegg/loss_ratio")
    guided = series(history, "fedegg/guided")[1] > 0
    with drawing(path, 6, 3.6) as figure:
        axes = round_axes(
            figure, ylabel="log2(client loss / guiding loss)", title=f"Guided in {guided.sum()} of {len(rounds)} rounds"
        )
        axes.plot(rounds, ratio, label="loss ratio")
        axes.plot(*series(history, "fedegg/tau"), "--", color="grey", label="threshold")
        axes.plot(rounds[guided], ratio[guided], "o", color=COLOURS[1], markersize=4, label="guided")
        axes.legend()


def draw_difficulty(path: Path, history: History, quantiles: np.ndarray) -> None:
    """`quantiles` has a row for each round in `history` that has a difficulty, and the 5, 25, 50, 75 and 95% points."""
    rounds = series(history, "fedcl/difficulty_median")[0]
    with drawing(path, 6.4, 3.8) as figure:
        axes = round_axes(figure, ylabel="difficulty score", title="Pooled difficulty")
        axes.fill_between(
            rounds, quantiles[:, 0], quantiles[:, 4], color=COLOURS[0], alpha=0.15, linewidth=0, label="5 to 95%"
        )
        axes.fill_between(
            rounds, quantiles[:, 1], quantiles[:, 3], color=COLOURS[0], alpha=0.35, linewidth=0, label="25 to 75%"
        )
        axes.plot(rounds, quantiles[:, 2], label="median")
        if len((threshold := series(history, "fedcl/threshold"))[0]):
            axes.plot(*threshold, color=COLOURS[1], label="freezing threshold")
        axes.legend()


def draw_frozen(path: Path, history: History, status: np.ndarray) -> None:
    """`status` is rounds by clients: 0 idle, 1 trained, 2 frozen."""
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

    colours = {"idle": "#F2F2F2", "trained": COLOURS[4], "frozen": COLOURS[0]}
    with drawing(path, 7.2, 3.8) as figure:
        axes = round_axes(figure, ylabel="client", title="Who is frozen (lines end phases)")
        extent = (0.5, len(status) + 0.5, -0.5, status.shape[1] - 0.5)
        palette = ListedColormap(list(colours.values()))
        axes.imshow(
            status.T, palette, aspect="auto", vmin=0, vmax=2, extent=extent, origin="lower", interpolation="nearest"
        )
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(False)
        for row in history:
            if row.get("fedcl/ended_by_share") or row.get("fedcl/ended_by_cap"):
                axes.axvline(row["round"] + 0.5, color="black", linewidth=1.2)
        figure.legend([Patch(color=colour) for colour in colours.values()], list(colours), loc="outside right center")
