"""Values that a module passes to `self.log`, and how they are reduced over steps and over clients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fl_common.errors import UserError

REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "min": "min", "max": "max"}


@dataclass(frozen=True)
class Logged:
    value: float
    reduction: str = "mean"
    weight: float | None = None  # in a mean over clients, where the module has logged with a `batch_size` of its own


def training_column(name: str) -> str:
    """A name with a slash has chosen its section, but a value from training must not pass for an evaluation's."""
    has_section = "/" in name and not name.startswith(("val/", "test/", "clients/"))
    return name if has_section else f"train/{name}"


def reduction_of(reduce_fx: Any) -> str:
    name = str(getattr(reduce_fx, "__name__", reduce_fx)).lower()
    if name not in REDUCTIONS:
        raise UserError(
            f"self.log takes a reduce_fx of mean, sum, min or max, not {name}. For another reduction, log a "
            "torchmetrics Metric."
        )
    return REDUCTIONS[name]


def weighted_mean(entries: Sequence[tuple[float, float]]) -> float:
    return sum(value * weight for value, weight in entries) / sum(weight for _, weight in entries)


def reduced(entries: Sequence[tuple[float, float]], reduction: str) -> float:
    """From pairs of a value and its weight in a mean."""
    if reduction == "mean":
        return weighted_mean(entries)
    values = [value for value, _ in entries]
    return math.fsum(values) if reduction == "sum" else min(values) if reduction == "min" else max(values)
