"""From a cohort's uploads to the next global model."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from lightning.fabric.utilities import move_data_to_device

from fl_common.errors import UserError
from fl_common.torch_internals import add_each, norm_of_all
from fl_lightning.core.global_model import GlobalModel
from fl_lightning.core.messages import FROZEN, MODEL, Change, Job, Upload, Uploads
from fl_lightning.core.plan import normalised
from fl_lightning.server.current_round import CurrentRound
from fl_lightning.server.hooks import ServerHooks


def combine(current: CurrentRound, hooks: ServerHooks, jobs: Sequence[Job], uploads: Uploads) -> Change:
    """The cohort's change. From here on, each method sees what the clients have sent to it."""
    working = current.federation.model.working
    accepted = {upload.client for upload in uploads.accepted}
    kept = [job for job in jobs if job.client in accepted]
    shares = {job.client: job.aggregation_weight for job in kept}
    # The aggregation weights count the clients that were left out. Under privacy they must go on doing so.
    is_short = len(kept) < len(jobs) and not current.plan.has_secret_cohorts
    shares = normalised(shares) if is_short else shares
    current.answers = {method.name: current.answers_to(method.name, uploads, shares) for method in hooks.methods}
    if hooks.holds_uploads:
        revised = uploads.accepted
        hooks.revise(revised)
        if revised:
            return move_data_to_device(_of_whole_uploads(hooks, revised, kept), working.device)
        kept = []
    if not kept:
        return Change(torch.zeros_like(working.start.weights), torch.zeros_like(working.start.statistics))
    change = Change(**uploads.sums_of(MODEL), frozen=uploads.sums_of(FROZEN))
    if is_short:
        change.update /= math.fsum(job.aggregation_weight for job in kept) or 1.0
        for part in (change.statistics, *change.frozen.values()):
            part /= math.fsum(job.statistics_weight for job in kept) or 1.0
    return change


def _of_whole_uploads(hooks: ServerHooks, uploads: list[Upload], jobs: Sequence[Job]) -> Change:
    clients = {upload.client for upload in uploads}
    jobs = [job for job in jobs if job.client in clients]
    if not hooks.has_own_rule:
        return _mean(uploads, jobs)
    change = hooks.combine(list(uploads))
    if isinstance(change, Change):
        has_buffers = any(upload.change and upload.change.statistics.numel() for upload in uploads)
        if change.statistics.numel() or not has_buffers:
            return change
        change = change.update
    mean = _mean(uploads, jobs)  # the rule is for the weights alone
    return replace(mean, update=change.to(mean.update.dtype, copy=True))


def _mean(uploads: Sequence[Upload], jobs: Sequence[Job]) -> Change:
    """Of changes that have travelled whole, in the order of their clients."""
    for_updates = normalised({job.client: job.aggregation_weight for job in jobs})
    for_statistics = normalised({job.client: job.statistics_weight for job in jobs})
    mean = Change(torch.zeros(()), torch.zeros(()))
    for upload in uploads:
        assert upload.change is not None
        mean.update = mean.update + for_updates[upload.client] * upload.change.update
        # Buffers move towards the client's values. A stale change, added as it is, could make a variance negative.
        statistics = upload.change.statistics - (upload.missed.statistics if upload.missed else 0)
        mean.statistics = mean.statistics + for_statistics[upload.client] * statistics
        for name, part in upload.change.frozen.items():
            mean.frozen[name] = mean.frozen.get(name, 0) + for_statistics[upload.client] * part
    return mean


@torch.no_grad()
def apply(model: GlobalModel, change: Change) -> None:
    tensors, start = model.working.tensors, model.working.start
    add_each(tensors.weights.tensors, tensors.weights.views(change.update))
    before = torch.where(change.statistics == 0, start.statistics, start.statistics.nan_to_num(0, 0, 0))
    tensors.statistics.write(before + change.statistics)
    for name, part in change.frozen.items():
        tensors[name].copy_(start.others[name] + part)


def check_finite(model: GlobalModel, round_number: int) -> None:
    if not norm_of_all(model.working.tensors.weights.tensors).isfinite():
        raise UserError(
            f"In round {round_number} the server's step made the model NaN or infinite. Lower its learning rate."
        )
