"""The epoch and step of a kept fit, which evaluation is shown in place of the round."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from fl_common.isolation import patched
from fl_common.steps import stages_of
from fl_lightning.core.logged import Logged
from fl_lightning.core.publication import SCORES
from fl_lightning.core.working_model import WorkingModel
from fl_lightning.site.module_code import TRAINING_STEP, names_used_in
from fl_lightning.site.trained_attributes import COLUMN_PREFIX

STEPS = frozenset({"validation_step", "test_step", "forward"})
PROGRESS = ("current_epoch", "global_step")


def progress_of(kept: Mapping[str, Any] | None) -> tuple[int, int] | None:
    """The epoch of a kept fit's last batch, and its number of steps."""
    if not kept:
        return None
    return (kept["epoch"] if kept["batch"] else max(kept["epoch"] - 1, 0)), kept["global_step"]


def progress_for_the_server(working: WorkingModel, kept: Mapping[str, Any] | None) -> dict[str, Logged]:
    """A step may compute a weight in its loss from the progress. A hook that only labels a plot keeps the round."""
    steps = STEPS if stages_of(working.module) else TRAINING_STEP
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
