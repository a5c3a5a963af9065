"""Plain attributes that training assigns and evaluation reads, such as a threshold or an annealed weight in the loss.

They are no part of the averaged model. A client is scored with its own values, and the server with the cohort's mean.
"""

import math
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from torchmetrics import Metric

from fl_common.attributes import is_storable
from fl_common.errors import UserError
from fl_common.steps import overrides
from fl_lightning.core.logged import Logged
from fl_lightning.core.publication import SCORES
from fl_lightning.core.working_model import WorkingModel
from fl_lightning.site.module_code import TRAINING_HOOKS, names_assigned_in, names_used_in
from fl_lightning.site.preparation import Prepared

COLUMN_PREFIX = "attributes/"
STAGES = ("validation", "test")
STEPS_AND_STARTS = frozenset(
    hook.format(stage)
    for hook in ("{}_step", "on_{}_start", "on_{}_epoch_start", "on_{}_batch_start")
    for stage in STAGES
)
ENDS = frozenset(hook.format(stage) for hook in ("on_{}_batch_end", "on_{}_epoch_end", "on_{}_end") for stage in STAGES)
STEPS = frozenset({"validation_step", "test_step", "forward"})
PROGRESS = ("current_epoch", "global_step")
LOGGING = {"log", "log_dict", "log_metrics"}


def _places(prepared: Prepared) -> Iterator[tuple[str, MutableMapping[str, Any], str]]:
    """Each as its dotted path, the dict that holds it and its name. What evaluation assigns too is its own."""
    module = prepared.working.module
    if not any(overrides(module, f"{stage}_step") for stage in STAGES):
        return
    kind, callbacks = type(module), [type(callback) for callback in prepared.trainer.callbacks[1:]]
    # A last hook that only prints or draws changes no score.
    logging_ends = {hook for hook in ENDS if LOGGING & names_used_in(kind, frozenset({hook}))}
    scoring = STEPS_AND_STARTS | logging_ends | {"forward"}
    read = names_used_in(kind, scoring) | {"forward"}
    called_in_training = names_used_in(kind, TRAINING_HOOKS)
    assigned = frozenset[str]().union(*(names_assigned_in(own, TRAINING_HOOKS) for own in (kind, *callbacks)))
    assigned_by_evaluation = names_assigned_in(kind, scoring | ENDS) | {"training"}
    for name in sorted((assigned - assigned_by_evaluation) & read & module.hparams.keys()):
        yield f"hparams.{name}", module.hparams, name
    for path, layer in module.named_modules():
        own_kind = type(layer)
        names = (assigned | names_assigned_in(own_kind, called_in_training)) - assigned_by_evaluation
        if names and not isinstance(layer, Metric):
            names &= read | names_used_in(own_kind, read)
            for name in sorted(names - names_assigned_in(own_kind, read)):
                yield f"{path}.{name}".lstrip("."), vars(layer), name


def values_of(prepared: Prepared) -> dict[str, Any]:
    found = {path: owner[name] for path, owner, name in _places(prepared) if name in owner}
    return {path: value for path, value in found.items() if not callable(value)}


def for_the_server(prepared: Prepared, before: Mapping[str, Any]) -> dict[str, Logged]:
    """After local training, the columns that the server's evaluation needs. `before` are the values before it."""
    plan, columns = prepared.working.plan, {}
    for path, value in values_of(prepared).items():
        number = _as_number(value)
        if number is not None and plan.publication.allows("fact", SCORES):
            if math.isfinite(number):
                columns[COLUMN_PREFIX + path] = Logged(number)
        elif _has_changed(before.get(path), value):
            cure = "Only a single number can reach the server. Make it a float buffer, so that it is averaged"
            if number is not None:
                cure = "A private run does not let it reach the server. Assign it in a callback of the trainer instead"
            raise UserError(
                f"Training assigns the module's {path}, and the evaluation on the server would read its initial "
                f"value. {cure}, or leave out the server's val and test data."
            )
    return columns


def take_cohort_means(prepared: Prepared, row: Mapping[str, float]) -> None:
    for path, owner, name in _places(prepared):
        if (mean := row.get(COLUMN_PREFIX + path)) is None:
            continue
        present = owner.get(name)
        if isinstance(present, Tensor) and present.numel() == 1:
            kind = present if present.is_floating_point() or _is_whole(mean) else present.float()
            owner[name] = kind.new_full(present.shape, mean if kind.is_floating_point() else round(mean))
        elif isinstance(present, int) and _is_whole(mean):
            owner[name] = type(present)(round(mean))
        else:
            owner[name] = mean


def for_the_client(prepared: Prepared) -> dict[str, Any]:
    """After local training, what the client must remember for its own evaluation."""
    values = {path: own.detach() if isinstance(own, Tensor) else own for path, own in values_of(prepared).items()}
    return {path: value for path, value in values.items() if is_storable(value)}


def take_own_values(prepared: Prepared, values: Mapping[str, Any]) -> None:
    for path, owner, name in _places(prepared):
        if path in values:
            owner[name] = move_data_to_device(values[path], prepared.working.device)


def progress_of(kept: Mapping[str, Any] | None) -> tuple[int, int] | None:
    """The epoch of a kept fit's last batch, and its number of steps."""
    if not kept:
        return None
    return (kept["epoch"] if kept["batch"] else max(kept["epoch"] - 1, 0)), kept["global_step"]


def progress_for_the_server(working: WorkingModel, kept: Mapping[str, Any] | None) -> dict[str, Logged]:
    """A step may compute a weight in its loss from the progress. A hook that only labels a plot keeps the round."""
    is_read = names_used_in(type(working.module), STEPS).intersection(PROGRESS)
    if not (is_read and (progress := progress_of(kept)) and working.plan.publication.allows("fact", SCORES)):
        return {}
    return {COLUMN_PREFIX + name: Logged(float(value)) for name, value in zip(PROGRESS, progress, strict=True)}


def cohorts_progress(row: Mapping[str, float]) -> tuple[int, int] | None:
    epoch, step = (row.get(COLUMN_PREFIX + name) for name in PROGRESS)
    return None if epoch is None or step is None else (round(epoch), round(step))


def notices_for_an_untrained_client(prepared: Prepared) -> list[str]:
    paths = list(values_of(prepared))
    return [f"A client is scored with the initial value of {path} until it has trained once." for path in paths[:1]]


def _as_number(value: Any) -> float | None:
    if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    return float(value) if isinstance(value, Real) else None


def _is_whole(mean: float) -> bool:
    return math.isclose(mean, round(mean), rel_tol=1e-12)


def _has_changed(before: Any, after: Any) -> bool:
    with suppress(RuntimeError, ValueError):  # tensors and arrays have no single truth value
        return after is not before and bool(after != before) and bool(after or before)
    return True
