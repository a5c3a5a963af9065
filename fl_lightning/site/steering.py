"""Whether a client must validate as it trains."""

from collections.abc import Sequence
from inspect import isfunction, unwrap
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from fl_common.steps import is_part_of_lightning, overrides

TRAINING_HOOKS = (
    "training_step", "on_train_batch_start", "on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end",
    "on_train_end", "on_fit_end", "teardown", "lr_scheduler_step",
)  # fmt: skip
# A module's validation hook that names one of these acts on the fit.
STEERING = {"lr_schedulers", "lr_scheduler_configs", "optimizers", "param_groups", "should_stop", "step"}


def is_steered_by_validation(trainer: Any, module: Any) -> bool:
    """Whether a scheduler, a callback or a hook may steer training by what validation finds."""
    schedulers = [*(config.scheduler for config in trainer.lr_scheduler_configs), *vars(module).values()]
    if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in schedulers):
        return True
    if any(config.monitor for config in trainer.lr_scheduler_configs):
        return True
    hooks = ("on_validation_batch_end", "on_validation_epoch_end", "on_validation_end")
    if STEERING & _names_in(type(module), hooks):
        return True
    if any("callback_metrics" in _names_in(type(own), TRAINING_HOOKS) for own in (module, *trainer.callbacks[1:])):
        return True
    return any(
        getattr(callback, "monitor", None) or any(overrides(callback, hook) for hook in hooks)
        for callback in trainer.callbacks
    )


def _names_in(kind: type, hooks: Sequence[str]) -> set[str]:
    """Those that the user's code of these hooks uses, with that of the methods that it calls."""
    waiting, names = list(hooks), set[str]()
    own_classes = [
        base for base in kind.__mro__ if not (is_part_of_lightning(base) or base.__module__.startswith("torch."))
    ]
    for method in waiting:
        for function in filter(isfunction, (vars(base).get(method) for base in own_classes)):
            used = set(unwrap(function).__code__.co_names)
            waiting += used - names
            names |= used
    return names
