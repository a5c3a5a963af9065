"""Plain attributes that training changes and evaluation reads, such as a threshold or an annealed weight in the loss.

They are no part of the averaged model. A client is scored with its own values, and the server with the cohort's mean.
"""

import math
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchmetrics import Metric

from fl_common.attributes import (
    Attributes,
    ChangedValues,
    copied_if_storable,
    is_part_of_the_model,
    is_storable,
    storable_part,
)
from fl_common.isolation import patched
from fl_common.steps import overrides
from fl_lightning.core.logged import Logged
from fl_lightning.core.plan import Plan
from fl_lightning.core.publication import SCORES
from fl_lightning.core.working_model import WorkingModel
from fl_lightning.site.local_training import LocalTraining
from fl_lightning.site.module_code import TRAINING_HOOKS, TRAINING_STEP, names_assigned_in, names_read_in, names_used_in
from fl_lightning.site.preparation import Prepared
from fl_lightning.site.validation_records import are_equal, is_within, path_of, without_records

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
MACHINERY = (Metric, Optimizer, LRScheduler)  # their state belongs to the fit


@dataclass(frozen=True)
class TrainedAttributes:
    """What one local training has left on the module."""

    assigned: dict[str, Any]  # by path, all that the training code assigns for evaluation, even to its initial value
    changed: ChangedValues  # all that has changed, in whatever way

    @classmethod
    def after(cls, training: LocalTraining, prepared: Prepared) -> "TrainedAttributes":
        found = {path: owner[name] for path, owner, name in _places(prepared) if name in owner}
        assigned = {path: copied_if_storable(value) for path, value in found.items() if not callable(value)}
        changed = (training.attributes_at_start or prepared.working.fresh).changed_objects(leave_out=are_equal)
        changed = {key: value for key, value in changed.items() if _is_state_of_the_module(key)}
        if changed:
            changed = without_records(changed, [*_machinery_in(training.module), *training.validation_records])
        return cls(assigned, changed)

    @property
    def paths(self) -> set[str]:
        return {*self.assigned, *map(path_of, self.changed)}

    def within(self, paths: Collection[str]) -> "TrainedAttributes":
        return TrainedAttributes(
            {path: value for path, value in self.assigned.items() if is_within(path, paths)},
            {key: value for key, value in self.changed.items() if is_within(path_of(key), paths)},
        )

    def for_the_client(self) -> "TrainedAttributes":
        assigned = {path: value for path, value in self.assigned.items() if is_storable(value)}
        return TrainedAttributes(assigned, storable_part(self.changed))

    def for_the_server(self, plan: Plan) -> "TrainedAttributes":
        if not plan.publication.allows("fact", SCORES):
            return TrainedAttributes({}, {})
        return self.within([path for path, value in self.assigned.items() if _as_number(value) is not None])

    def as_columns(self) -> dict[str, Logged]:
        numbers = {COLUMN_PREFIX + path: _as_number(value) for path, value in self.assigned.items()}
        return {column: Logged(own) for column, own in numbers.items() if own is not None and math.isfinite(own)}

    def as_state(self) -> dict[str, Any]:
        return {"assigned": self.assigned, "changed": self.changed} if self.paths else {}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "TrainedAttributes":
        return cls(state.get("assigned", {}), state.get("changed", {}))

    def put_on_the_module(self, prepared: Prepared) -> None:
        working = prepared.working
        for path, owner, name in _places(prepared):
            if path in self.assigned:
                owner[name] = move_data_to_device(copied_if_storable(self.assigned[path]), working.device)
        Attributes(working.module).take_values(self.changed, working.device)


def _is_state_of_the_module(key: tuple[str, str, str | int]) -> bool:
    """A callback's state is not, nor a layer's mode, nor the `forward` that lets training skip frozen layers.
    Evaluation draws its own random numbers."""
    kind, owner, name = key
    if "/_parameters/" in owner:  # a library's notes on a parameter, such as Opacus's gradient for each sample
        return False
    return kind != "generator" and name not in ("training", "forward") and not owner.partition("/")[0]


def _machinery_in(module: nn.Module) -> Iterator[str]:
    for path, layer in module.named_modules():
        if isinstance(layer, MACHINERY):
            yield path
        yield from (f"{path}.{name}".lstrip(".") for name, own in vars(layer).items() if isinstance(own, MACHINERY))


def _owners(module: nn.Module, read: frozenset[str]) -> Iterator[tuple[str, Any]]:
    """The layers, and the helper objects that evaluation reads, such as an annealing schedule. Each with its path."""
    for path, layer in module.named_modules():
        yield path, layer
        for name in sorted(vars(layer).keys() & read):
            value = vars(layer)[name]
            if not isinstance(value, nn.Module | Tensor | dict) and is_part_of_the_model(value):
                yield f"{path}.{name}".lstrip("."), value


def _places(prepared: Prepared) -> Iterator[tuple[str, MutableMapping[str, Any], str]]:
    """Where the training code assigns what evaluation reads: each as its dotted path, the dict that holds it and its
    name. What evaluation assigns too is left out, since it may be a cache, whose parts must agree."""
    module = prepared.working.module
    kind, callbacks = type(module), [type(callback) for callback in prepared.trainer.callbacks[1:]]
    assigned = frozenset[str]().union(*(names_assigned_in(own, TRAINING_HOOKS) for own in (kind, *callbacks)))
    if _has_evaluation_step(module):
        scoring = STEPS_AND_STARTS | logging_ends(kind) | {"forward"}
        read = names_used_in(kind, scoring) | {"forward"}
        assigned_by_evaluation = names_assigned_in(kind, scoring | ENDS) | {"training"}
    else:
        read = names_read_in(kind, TRAINING_STEP) | {"forward"}
        assigned_by_evaluation = names_assigned_in(kind, frozenset({"forward"})) | {"training"}
    read |= {"__call__"}
    called_in_training = names_used_in(kind, TRAINING_HOOKS)
    for name in sorted((assigned - assigned_by_evaluation) & read & module.hparams.keys()):
        yield f"hparams.{name}", module.hparams, name
    for path, owner in _owners(module, read):
        own_kind = type(owner)
        names = (assigned | names_assigned_in(own_kind, called_in_training)) - assigned_by_evaluation
        if names and not isinstance(owner, MACHINERY):
            names &= read | names_used_in(own_kind, read)
            for name in sorted(names - names_assigned_in(own_kind, read - {"training_step"})):
                yield f"{path}.{name}".lstrip("."), vars(owner), name


def _has_evaluation_step(module: nn.Module) -> bool:
    return any(overrides(module, f"{stage}_step") for stage in STAGES)


def logging_ends(kind: type) -> set[str]:
    """A last hook that only prints or draws changes no score."""
    return {hook for hook in ENDS if LOGGING & names_used_in(kind, frozenset({hook}))}


def take_cohort_means(prepared: Prepared, row: Mapping[str, float]) -> None:
    if not any(column.startswith(COLUMN_PREFIX) for column in row):
        return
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


def progress_of(kept: Mapping[str, Any] | None) -> tuple[int, int] | None:
    """The epoch of a kept fit's last batch, and its number of steps."""
    if not kept:
        return None
    return (kept["epoch"] if kept["batch"] else max(kept["epoch"] - 1, 0)), kept["global_step"]


def progress_for_the_server(working: WorkingModel, kept: Mapping[str, Any] | None) -> dict[str, Logged]:
    """A step may compute a weight in its loss from the progress. A hook that only labels a plot keeps the round."""
    steps = STEPS if _has_evaluation_step(working.module) else TRAINING_STEP
    is_read = names_used_in(type(working.module), steps).intersection(PROGRESS)
    if not (is_read and (progress := progress_of(kept)) and working.plan.publication.allows("fact", SCORES)):
        return {}
    return {COLUMN_PREFIX + name: Logged(float(value)) for name, value in zip(PROGRESS, progress, strict=True)}


def cohorts_progress(row: Mapping[str, float]) -> tuple[int, int] | None:
    epoch, step = (row.get(COLUMN_PREFIX + name) for name in PROGRESS)
    return None if epoch is None or step is None else (round(epoch), round(step))


def showing_the_last_step(module: Any, progress: tuple[int, int] | None) -> AbstractContextManager[None]:
    """For scoring by `training_step`, which may look the step up in a schedule that ends with the fit."""
    return patched(module.trainer, shown_progress=progress and (progress[0], max(progress[1] - 1, 0)))


def notices_for_an_untrained_client(prepared: Prepared) -> list[str]:
    paths = [path for path, owner, name in _places(prepared) if name in owner and not callable(owner[name])]
    return [f"A client is scored with the initial value of {path} until it has trained once." for path in paths[:1]]


def _as_number(value: Any) -> float | None:
    if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    return float(value) if isinstance(value, Real) else None


def _is_whole(mean: float) -> bool:
    return math.isclose(mean, round(mean), rel_tol=1e-12)
