"""Charts of a run's history, by round."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

History = Sequence[Mapping[str, float]]


def series(history: History, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The rounds that have a value for a column, and the values."""
    rows = [row for row in history if math.isfinite(row.get(name, math.nan))]
    return np.array([row["round"] for row in rows]), np.array([row[name] for row in rows])


def are_shares(accuracies: Iterable[float]) -> bool:
    """Whether they run from 0 to 1. A module may log its own in percent, which must not be multiplied again."""
    return all(0 <= value <= 1 for value in accuracies if math.isfinite(value))


def as_trained(history: History) -> History:
    """The rows with the test figures from before Refit, so that a curve or a mean does not mix two kinds of head."""
    before = {"refit/accuracy_before": "test/accuracy", "refit/loss_before": "test/loss"}
    return [{**row, **{name: row[own] for own, name in before.items() if own in row}} for row in history]


def round_axes(figure: Any, *position: int, **labels: str) -> Any:
    from matplotlib.ticker import MaxNLocator

    axes = figure.add_subplot(*position, xlabel="round", **labels)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.grid(True)
    return axes
