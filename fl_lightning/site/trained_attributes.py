"""Plain attributes that training changes and evaluation reads, such as a threshold or an annealed weight in the loss.

They are no part of the averaged model. A client is scored with its own values, and the server with the cohort's mean.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn

from fl_common.attributes import (
    Attributes,
    ChangedValues,
    copied_if_storable,
    is_storable,
    storable_part,
)
from fl_lightning.core.logged import Logged
from fl_lightning.core.plan import Plan
from fl_lightning.core.publication import SCORES
from fl_lightning.site.attribute_places import MACHINERY, places_of
from fl_lightning.site.local_training import LocalTraining
from fl_lightning.site.preparation import Prepared
from fl_lightning.site.validation_records import are_equal, is_within, path_of, without_records

COLUMN_PREFIX = "attributes/"


@dataclass(frozen=True)
class TrainedAttributes:
    """What one local training has left on the module."""

    assigned: dict[str, Any]  # by path, all that the training code assigns for evaluation, even to its initial value
    changed: ChangedValues  # all that has changed, in whatever way

    @classmethod
    def after(cls, training: LocalTraining, prepared: Prepared) -> "TrainedAttributes":
        found = {path: owner[name] for path, owner, name in places_of(prepared) if name in owner}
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
        for path, owner, name in places_of(prepared):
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


def take_cohort_means(prepared: Prepared, row: Mapping[str, float]) -> None:
    if not any(column.startswith(COLUMN_PREFIX) for column in row):
        return
    for path, owner, name in places_of(prepared):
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


def notices_for_an_untrained_client(prepared: Prepared) -> list[str]:
    paths = [path for path, owner, name in places_of(prepared) if name in owner and not callable(owner[name])]
    return [f"A client is scored with the initial value of {path} until it has trained once." for path in paths[:1]]


def _as_number(value: Any) -> float | None:
    if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    return float(value) if isinstance(value, Real) else None


def _is_whole(mean: float) -> bool:
    return math.isclose(mean, round(mean), rel_tol=1e-12)
