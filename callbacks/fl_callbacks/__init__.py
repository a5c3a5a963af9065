"""Lightning callbacks that work in a stock `Trainer`, and the mathematics they share with fl_lightning."""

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
