"""A round while it runs: the jobs that it hands out, the uploads that come back, and its result so far."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from fl_common.errors import UserError
from fl_lightning.core.messages import (
    Answers,
    Change,
    Job,
    JobKind,
    MaskedVisit,
    Message,
    Uploads,
    Visit,
    sent_copy,
    size_of,
)
from fl_lightning.core.plan import Plan
from fl_lightning.server.federation import Federation
from fl_lightning.server.state import RoundResult, ServerState
from fl_lightning.server.unmasking import unmasked, with_masking

log = logging.getLogger("fl_lightning")


class CurrentRound:
    """It reads the state, and writes only to the result."""

    def __init__(self, federation: Federation, state: ServerState, result: RoundResult) -> None:
        self.federation, self.state, self.result, self.plan = federation, state, result, federation.plan
        self.lr = federation.base_lr * result.lr_factor
        self.change = Change()  # the cohort's, from `aggregate` on
        self.answers: dict[str, Answers] = {}  # by method, in `aggregate` and `refine`
        self._has_version: dict[int, int] = {}  # of the model, by client
        self.is_skipped = False  # by a method, once it has seen the uploads
        self.update_reads = 0  # how often a hook has looked at the change

    def record(self, metrics: Mapping[str, float]) -> None:
        """Add to the round's row, as far as the run may publish it."""
        self.result.metrics |= self.plan.publication.only("column", metrics)

    def jobs(self, kind: JobKind, details: Mapping[int, Mapping[str, Any]]) -> list[Job]:
        """A job for each client in `details`, which starts from the global model as it is now."""
        model, result, jobs = self.federation.model, self.result, []
        if kind != "train":  # the broadcast before training has done so, since the clock must know the downloads
            model.refresh()
        for client, own in details.items():
            result.jobs_issued += 1
            if self.federation.schedule.local_steps and kind != "survey":
                own = {**own, "local_steps": self.plan_of(client).local_steps}
            jobs.append(
                Job(result.jobs_issued, kind, client, result.round, model.version, lr_factor=result.lr_factor, **own)
            )
        return jobs

    def plan_of(self, client: int) -> Plan:
        """With that client's local work in this round."""
        return self.federation.schedule.plan_of(self.plan, client, max(self.result.round, 1))

    def downloads(self, clients: Sequence[int]) -> dict[int, int]:
        """The bytes that each client fetches of the model's last version. One that was just surveyed has it already."""
        model = self.federation.model
        if self.plan.has_secret_cohorts:  # nothing may remember who came
            return dict.fromkeys(clients, model.working.tensors.shared_bytes)
        sizes = self.result.downloads.catch_up(model.working, clients)
        for client in clients:
            sizes[client] += model.working.tensors.shared_bytes * (self._has_version.get(client) != model.version)
            self._has_version[client] = model.version
        return sizes

    def run(self, jobs: Sequence[Job]) -> Uploads:
        executor, model = self.federation.executor, self.federation.model
        if not (self.plan.masks_uploads and jobs) or jobs[0].kind == "export":  # an exported model stays at its site
            return executor.run(model, jobs)
        uploads, notices = unmasked(executor.run(model, with_masking(jobs, self.plan)), jobs, self.plan)
        self.federation.notice(notices)
        return uploads

    def check(self, uploads: Uploads, occasion: str, *, is_full_cohort: bool = True) -> None:
        """Name the clients that are left out. Stop if that is all of them, unless they are few or failed before."""
        rejected = [upload.client for upload in uploads.each if not upload.accepted]
        if self.plan.has_secret_cohorts or not rejected:
            return
        named = f"{'clients' if len(rejected) > 1 else 'client'} {', '.join(map(self.plan.name_of, rejected))}"
        fault = "NaN, infinite or overflowing values"
        left_out = self.result.left_out
        is_news = is_full_cohort and not left_out.issuperset(rejected)
        if not uploads.accepted and (is_news or left_out.union(rejected).issuperset(self.plan.with_data)):
            raise UserError(
                f"In {occasion} every client returned {fault} ({named}). Lower the learning rate, or check the data."
            )
        log.warning(f"In {occasion}: left out {named}, which returned {fault}.")

    def receive(self, uploads: Uploads) -> None:
        """Count the uploads' bytes, and let their clients go on from their new states."""
        result = self.result
        self.federation.executor.commit()
        for upload in uploads.each:
            result.costs.bytes_up += upload.nbytes
            result.reply_bytes |= upload.reply_bytes
            self.federation.notice(upload.notices)
            if upload.accepted:
                result.left_out.discard(upload.client)
            elif not self.plan.has_secret_cohorts:
                result.left_out.add(upload.client)

    def answers_to(self, method: str, uploads: Uploads, aggregation_weights: Mapping[int, float]) -> Answers:
        if self.plan.has_secret_cohorts:
            return Answers([], uploads.sums_of(method))
        visits, device = list[Visit](), self.federation.model.working.device
        for upload in uploads.accepted:
            client = upload.client
            if self.plan.masks_uploads:
                visits.append(MaskedVisit(client, self.plan.sizes[client], aggregation_weights[client]))
                continue
            sent = {name: value.to(device) for name, value in upload.replies[method].individual.items()}
            visits.append(Visit(client, self.plan.sizes[client], aggregation_weights[client], upload.loss, sent))
        return Answers(visits, uploads.sums_of(method))

    def survey(self, method: str, message: Message, clients: Sequence[int], *, embedded: bool) -> Answers:
        costs, timing = self.result.costs, self.federation.schedule.timing
        if not clients:
            return Answers([], {})
        question = {"messages": {method: sent_copy(message)}, "embedded": embedded}
        with costs.timed("clients"):
            uploads = self.run(self.jobs("survey", dict.fromkeys(clients, question)))
        self.check(uploads, f"{method}'s survey", is_full_cohort=len(clients) == self.plan.population)
        # Clients are taken to have the initial model, but a trained one has to reach them all.
        models = self.downloads(clients) if self.result.round else dict.fromkeys(clients, 0)
        costs.bytes_down += sum(models.values()) + len(clients) * size_of(message)
        if timing and not self.result.timeline.in_flight:
            traffic = {own.client: models[own.client] + size_of(message) + own.nbytes for own in uploads.each}
            self.result.timeline.seconds += max(
                timing.seconds(own, self.result.round, 0, traffic[own]) for own in traffic
            )
        self.receive(uploads)
        return self.answers_to(method, uploads, dict.fromkeys(clients, 1 / max(len(uploads.accepted), 1)))
