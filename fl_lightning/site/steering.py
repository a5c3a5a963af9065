"""Whether a client must validate as it trains."""

from collections.abc import Sequence
from inspect import isfunction, unwrap
from types import CodeType
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from fl_common.steps import is_part_of_lightning, overrides

TRAINING_HOOKS = (
    "training_step", "on_train_batch_start", "on_train_batch_end", "on_train_epoch_start", "on_train_epoch_end",
    "on_train_end", "on_fit_end", "teardown", "lr_scheduler_step",
)  # fmt: skip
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
    hooks = ("on_validation_batch_end", "on_validation_epoch_end", "on_validation_end")
    if STEERING & names_used_in(type(module), hooks):
        return True
    if any(SHOWN_METRICS & names_used_in(type(own), TRAINING_HOOKS) for own in (module, *trainer.callbacks[1:])):
        return True
    return any(
        getattr(callback, "monitor", None) or any(overrides(callback, hook) for hook in hooks)
        for callback in trainer.callbacks
    )


def names_used_in(kind: type, hooks: Sequence[str]) -> set[str]:
    """The names that the user's code of these hooks uses, with that of the methods that it calls."""
    waiting, names = list(hooks), set[str]()
    own_classes = [
        base for base in kind.__mro__ if not (is_part_of_lightning(base) or base.__module__.startswith("torch."))
    ]
    for method in waiting:
        for function in filter(isfunction, (vars(base).get(method) for base in own_classes)):
            used = _names_in_code(unwrap(function).__code__)
            waiting += used - names
            names |= used
    return names


def _names_in_code(code: CodeType) -> set[str]:
    """A comprehension, a lambda or an inner function has code of its own."""
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*map(_names_in_code, inner))
