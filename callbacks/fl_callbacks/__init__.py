"""Lightning callbacks that work in a stock `Trainer`, and the mathematics they share with fl_lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fl_callbacks.analytic_head import AnalyticHead
    from fl_callbacks.difficulty_monitor import DifficultyMonitor
    from fl_callbacks.guiding_task import GuidingTask
    from fl_callbacks.loss_landscape import LossLandscape
    from fl_callbacks.maths.curriculum import curriculum_loss
    from fl_callbacks.maths.wide_head import WideHead
    from fl_callbacks.proximal_term import ProximalTerm

__all__ = [
    "AnalyticHead",
    "DifficultyMonitor",
    "GuidingTask",
    "LossLandscape",
    "ProximalTerm",
    "WideHead",
    "curriculum_loss",
]

# Imported on first use, so that a mistake in the settings is refused without waiting for torch.
_HOMES = {
    "AnalyticHead": "fl_callbacks.analytic_head",
    "DifficultyMonitor": "fl_callbacks.difficulty_monitor",
    "GuidingTask": "fl_callbacks.guiding_task",
    "LossLandscape": "fl_callbacks.loss_landscape",
    "curriculum_loss": "fl_callbacks.maths.curriculum",
    "WideHead": "fl_callbacks.maths.wide_head",
    "ProximalTerm": "fl_callbacks.proximal_term",
    "analytic": "fl_callbacks.analytic",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = import_module(_HOMES[name])
    return home if name == "analytic" else getattr(home, name)
