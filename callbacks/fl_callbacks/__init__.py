"""`fl_callbacks` holds callbacks for Lightning's usual Trainer, on one device or under DDP, with no federation.

All of them resume from a checkpoint. All but `ProximalTerm` need the training data as one DataLoader over a map-style
dataset. `LossLandscape` also works in a `FederatedTrainer`; for the others, use the corresponding method there.
"""

from typing import TYPE_CHECKING

from fl_common.lazy import importing_lazily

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

_HOMES = {
    "AnalyticHead": "fl_callbacks.analytic_head",
    "DifficultyMonitor": "fl_callbacks.difficulty_monitor",
    "GuidingTask": "fl_callbacks.guiding_task",
    "LossLandscape": "fl_callbacks.loss_landscape",
    "curriculum_loss": "fl_callbacks.maths.curriculum",
    "WideHead": "fl_callbacks.maths.wide_head",
    "ProximalTerm": "fl_callbacks.proximal_term",
    "analytic": "fl_callbacks",
}
__getattr__ = importing_lazily(__name__, _HOMES)
