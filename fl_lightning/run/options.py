"""The trainer's settings that concern rank 0 alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Callback

from fl_common.errors import check_range
from fl_lightning.server.schedule import Schedule


@dataclass(frozen=True)
class Options:
    lr_schedule: Callable[[int], float] | None
    eval_every: int
    callbacks: Sequence[Callback]
    loggers: list[Any]
    enable_progress_bar: bool
    config: Mapping[str, Any]
    optimiser: Mapping[str, Any]  # its class and settings
    identity: Mapping[str, Any]  # all that a resumed run must share with the saved one
    fingerprints: Mapping[str, str]  # the part of it that stands for data and code
    blueprint: Mapping[str, Any]  # of the module
    hardware: str  # a description
    origins: Mapping[str, str | None] = field(default_factory=dict)  # fingerprints of its data and first weights
    schedule: Schedule = field(default_factory=Schedule)
    capture_seconds: float = 0.0

    def lr_factor(self, round_number: int) -> float:
        return lr_factor_of(self.lr_schedule, round_number)


def lr_factor_of(lr_schedule: Callable[[int], float] | None, round_number: int) -> float:
    factor = 1.0 if lr_schedule is None else lr_schedule(round_number)
    check_range(f"lr_schedule({round_number})", factor)
    return float(factor)
