"""Whether a client must validate as it trains."""

from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from fl_common.steps import overrides
from fl_lightning.site.module_code import TRAINING_HOOKS, TRAINING_STEP, names_assigned_in, names_used_in

AFTER_VALIDATION = frozenset({"on_validation_batch_end", "on_validation_epoch_end", "on_validation_end"})
# A module's validation hook that names one of these acts on the fit.
STEERING = {"lr_schedulers", "lr_scheduler_configs", "optimizers", "param_groups", "should_stop", "step"}
# Where a Trainer shows what has been logged.
SHOWN_METRICS = {"callback_metrics", "logged_metrics", "progress_bar_metrics"}


def is_steered_by_validation(trainer: Any, module: Any) -> bool:
    """Whether a scheduler, a callback or a hook may steer training by what validation finds."""
    schedulers = [*(config.scheduler for config in trainer.lr_scheduler_configs), *vars(module).values()]
    if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in schedulers):
        return True
    if any(config.monitor for config in trainer.lr_scheduler_configs):
        return True
    if STEERING & names_used_in(type(module), AFTER_VALIDATION):
        return True
    assigned = names_assigned_in(type(module), AFTER_VALIDATION | {"validation_step"})
    if assigned & names_used_in(type(module), TRAINING_HOOKS | TRAINING_STEP):
        return True
    if any(SHOWN_METRICS & names_used_in(type(own), TRAINING_HOOKS) for own in (module, *trainer.callbacks[1:])):
        return True
    return any(
        getattr(callback, "monitor", None) or any(overrides(callback, hook) for hook in AFTER_VALIDATION)
        for callback in trainer.callbacks
    )
