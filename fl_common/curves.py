"""Charts of a run's history, by round."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

History = Sequence[Mapping[str, float]]


def series(history: History, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The rounds that have a value for a column, and the values."""
    rows = [row for row in history if math.isfinite(row.get(name, math.nan))]
    return np.array([row["round"] for row in rows]), np.array([row[name] for row in rows])


def late_change_in(history: History) -> str | None:
    """The method that changes the model after its round, as one that fits a new head does. Such a method logs the
    test metrics on both sides of the change, as `<method>/accuracy_before` and `<method>/accuracy_after`."""
    columns = history[-1] if history else {}
    names = (column.partition("/") for column in columns)
    return next((method for method, _, metric in names if metric in ("accuracy_before", "loss_before")), None)


def as_trained(history: History) -> History:
    """The rows with the test metrics from before a late change, so that a curve does not mix two kinds of model."""
    rows = []
    for row in history:
        method = late_change_in([row])
        before = {f"test/{name}": row.get(f"{method}/{name}_before") for name in ("accuracy", "loss")}
        rows.append({**row, **{name: value for name, value in before.items() if value is not None}})
    return rows


def round_axes(figure: Any, *position: int, **labels: str) -> Any:
    from matplotlib.ticker import MaxNLocator

    axes = figure.add_subplot(*position, xlabel="round", **labels)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.grid(True)
    return axes
