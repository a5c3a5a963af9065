"""From a cohort's uploads to the next global model."""

import math
from collections.abc import Sequence

import torch
from lightning.fabric.utilities import move_data_to_device

from fl_callbacks._helpers.errors import UserError
from fl_callbacks._helpers.torch_internals import add_each, norm_of_each
from fl_lightning.core.federation import Federation
from fl_lightning.core.messages import FROZEN, MODEL, Answers, Change, Job, Uploads
from fl_lightning.core.plan import normalised
from fl_lightning.server.hooks import ServerHooks


def combine(
    federation: Federation, hooks: ServerHooks, jobs: Sequence[Job], uploads: Uploads
) -> tuple[Change, dict[str, Answers]]:
    """The cohort's change, and what its clients sent to each method."""
    accepted = {upload.client for upload in uploads.accepted}
    kept = [job for job in jobs if job.client in accepted]
    weights = {job.client: job.weight for job in kept}
    weights = normalised(weights) if len(kept) < len(jobs) else weights
    answers = {method.name: federation.answers_to(method.name, uploads, weights) for method in hooks.methods}
    if hooks.has_own_rule:
        return move_data_to_device(hooks.combine(uploads.accepted, answers), federation.device), answers
    change = Change(**uploads.sums_of(MODEL), frozen=uploads.sums_of(FROZEN))
    if len(kept) < len(jobs):  # the weights in the sums count the clients that were left out
        change.update /= math.fsum(job.weight for job in kept) or 1.0
        for part in (change.statistics, *change.frozen.values()):
            part /= math.fsum(job.statistics_weight for job in kept)
    return change, answers


@torch.no_grad()
def apply(federation: Federation, change: Change) -> None:
    tensors, start = federation.working.tensors, federation.working.start
    add_each(tensors.weights.tensors, tensors.weights.views(change.update))
    before = torch.where(change.statistics == 0, start.statistics, start.statistics.nan_to_num(0, 0, 0))
    tensors.statistics.write(before + change.statistics)
    for name, part in change.frozen.items():
        tensors[name].copy_(start.others[name] + part)


def check_finite(federation: Federation) -> None:
    if not torch.stack(norm_of_each(federation.working.tensors.weights.tensors, 2)).isfinite().all():
        raise UserError(
            f"In round {federation.round} the server's step made the model NaN or infinite. Lower its rate."
        )
