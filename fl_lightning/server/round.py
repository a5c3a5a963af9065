"""Rank 0's round: sample, train, aggregate, refine, evaluate."""

import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fl_callbacks._helpers.errors import UserError
from fl_callbacks._helpers.isolation import CPU, derive_seed, seed_all
from fl_callbacks.maths.landscape import Plane, Point
from fl_callbacks.maths.wide_head import WideHead
from fl_lightning.client import evaluation
from fl_lightning.client.optimiser import ClientOptimiser
from fl_lightning.core.client import Message
from fl_lightning.core.method import Method, uses
from fl_lightning.core.plan import Plan, normalised, place
from fl_lightning.core.server import Answers, Server, Visit
from fl_lightning.core.store import Store, file_name
from fl_lightning.core.tensors import ModelTensors
from fl_lightning.runtime.crew import Crew
from fl_lightning.runtime.worker import Job, Report, Share, client_key

log = logging.getLogger("fl_lightning")
TIME_PARTS = ("clients", "waiting", "server", "evaluation")


class Federation:
    def __init__(
        self, module: LightningModule, plan: Plan, methods: Sequence[Method], crew: Crew, store: Store, out: Path | None
    ) -> None:
        self.module, self.plan, self.methods, self.crew, self.store, self.out = module, plan, methods, crew, store, out
        self.device, self.working, self.tensors = crew.team.device, crew.worker.working, ModelTensors(module)
        self.sizes = [len(shard) for shard in plan.clients]
        self.clients = [client for client, size in enumerate(self.sizes) if size]
        self.base_lr = ClientOptimiser(self.working.module).lr
        self.round, self.factor, self.should_stop = 0, 1.0, False
        self.history: list[dict[str, float]] = []
        self.row: dict[str, float] = {}
        self.update = self.statistics_update = torch.zeros(0)
        self.views = {method.name: Server(self, method.name) for method in methods}
        self._model_bytes = sum(
            tensor.nbytes for tensor in (*self.tensors.weights.tensors, *self.tensors.statistics.tensors)
        )
        self._tally: Counter[str] = Counter()  # bytes and seconds since the last row
        self.survey_bytes: Counter[str] = Counter()  # not in a row yet
        self._reports: list[Report] = []
        self._weights: dict[int, float] = {}
        self._totals: dict[Any, Tensor] = {}
        self.uploads: dict[str, int] = {}  # the bytes of each entry that a client has sent beside its model
        crew.tell("use_folder", store.folder)

    def hook(self, method: Method, name: str, *arguments: Any) -> Any:
        if uses(method, name):
            seed_all(derive_seed(self.plan.seed, self.round, method.name, name), self.device)
        return getattr(method, name)(self.views[method.name], *arguments)

    def each(self, name: str) -> None:
        for method in self.methods:
            self.hook(method, name)

    @contextmanager
    def timed(self, part: str) -> Iterator[None]:
        """Count the block's time under `part`, less what blocks inside it count."""
        began, counted = time.perf_counter(), self._counted_seconds()
        yield
        inner = self._counted_seconds() - counted
        self._tally[f"time/{part}_seconds"] += time.perf_counter() - began - inner  # type: ignore[assignment]

    def _counted_seconds(self) -> float:
        return sum(self._tally[f"time/{part}_seconds"] for part in TIME_PARTS)

    def share_model(self, *, constants: bool = False) -> None:
        """Bring every worker up to the global model."""
        if constants:
            self.crew.ask("take_constants", [tensor.detach().cpu() for tensor in self.tensors.constants])
        parameters = self.tensors.weights.tensors
        statistics = self.tensors.read_statistics()
        with torch.no_grad():
            same = all(map(torch.equal, parameters, self.working.start)) and torch.equal(
                statistics, self.working.statistics
            )
            if constants or not same:
                torch._foreach_copy_(self.working.start, parameters)
                self.working.statistics.copy_(statistics)
                self.crew.tell("take_weights")

    def embed(self, wide: WideHead | None = None) -> None:
        self.share_model()
        for group, found in enumerate(zip(*self.crew.ask("look_up_features", wide), strict=True)):
            if not all(found):
                with self.timed("clients"):
                    self.crew.ask("compute_features", group)
                self.crew.tell("exchange_features", group)
        self.crew.ask("adopt_features")

    def skip_frozen_backbone(self) -> None:
        if self.crew.worker.can_skip_backbone():
            log.info("Only the head trains, so the features are computed once.")
            self.embed()
            self.crew.ask("skip_backbone")

    def survey(self, method: str, message: Message, embedded: bool) -> Answers:
        self.share_model(constants=True)
        jobs = [
            [Job(client) for client in share]
            for share in place({c: self.sizes[c] for c in self.clients}, self.crew.team.size)
        ]
        with self.timed("clients"):
            reports, totals = self._gather(
                self.crew.ask("survey", method, self.round, jobs, _detached(message), embedded)
            )
        self.survey_bytes["comm/bytes_down"] += len(reports) * _size(message)
        self.survey_bytes["comm/bytes_up"] += sum(sum(report.uploads.values()) for report in reports)
        reports = _accepted(reports, f"{method}'s survey")
        return self._answers(method, reports, dict.fromkeys(self.clients, 1 / len(reports)), totals)

    def _gather(self, shares: Sequence[Share]) -> tuple[list[Report], dict[Any, Tensor]]:
        forms = {name: form for share in shares for name, form in share.forms.items()}
        reports = sorted((report for share in shares for report in share.reports), key=lambda report: report.client)
        self.uploads |= {name: size for report in reports for name, size in report.uploads.items()}
        return reports, self.crew.tell("reduce", forms)

    def _answers(
        self, method: str, reports: list[Report], weights: dict[int, float], totals: dict[Any, Tensor]
    ) -> Answers:
        visits = [
            Visit(
                report.client, self.sizes[report.client], weights[report.client], report.loss,
                {name: value.to(self.device) for name, value in report.individual[method].items()},
            )
            for report in reports
        ]  # fmt: skip
        return Answers(visits, {key[1]: total for key, total in totals.items() if key[0] == method})

    def train_clients(self) -> None:
        """The first half of a round, which changes nothing that a checkpoint holds."""
        eligible = list(self.clients)
        with self.timed("server"):
            for method in self.methods:
                eligible = self.hook(method, "select", eligible)
            invited, cohort = self.plan.draw_cohort(self.round, eligible)
            messages = {method.name: _detached(self.hook(method, "broadcast")) for method in self.methods}
            jobs = self._jobs(cohort)
        began, team = time.perf_counter(), self.crew.team
        remote = [(rank, job) for rank, share in enumerate(jobs) if not team.shares_disk(rank) for job in share]
        self.share_model()
        for rank, job in remote:
            if job.state_file:
                self.crew.tell("carry_file", job.state_file, 0, rank)
        shares = self.crew.ask("train", self.round, jobs, messages, self.factor)
        reports, self._totals = self._gather(shares)
        with_state = {report.client for report in reports if report.has_state}
        for rank, job in remote:
            if job.client in with_state:
                self.crew.tell("carry_file", file_name(client_key(job.client), self.round), rank, 0)
        busy = sum(share.seconds for share in shares) / len(shares)
        self._tally.update({"time/clients_seconds": busy, "time/waiting_seconds": time.perf_counter() - began - busy})
        self._tally["comm/bytes_down"] += len(invited) * (self._model_bytes + sum(map(_size, messages.values())))
        self._tally["comm/bytes_up"] += sum(self._model_bytes + sum(report.uploads.values()) for report in reports)
        self._accept(reports, [job for share in jobs for job in share])

    def _jobs(self, cohort: list[int]) -> list[list[Job]]:
        weights = self.plan.base_weights(cohort, next((m.weighting for m in self.methods if m.weighting), None))
        for method in self.methods if cohort else ():
            weights = normalised(self.hook(method, "weigh", weights))
        for_statistics = self.plan.base_weights(cohort)
        placed = place({client: self.plan.cost_of(self.sizes[client]) for client in cohort}, self.crew.team.size)
        return [
            [Job(c, weights[c], for_statistics[c], self.store.index.get(client_key(c))) for c in share]
            for share in placed
        ]

    def _accept(self, reports: list[Report], jobs: list[Job]) -> None:
        self._reports = _accepted(reports, f"round {self.round}")
        rejected = {report.client for report in reports if not report.accepted}
        kept = sorted((job for job in jobs if job.client not in rejected), key=lambda job: job.client)
        self._weights = {job.client: job.weight for job in kept}
        if rejected:
            self._totals["update"] /= math.fsum(self._weights.values()) or 1.0
            self._totals["statistics"] /= math.fsum(job.statistics_weight for job in kept)
            self._weights = normalised(self._weights)
        self.row |= {"clients/trained": len(self._reports), "clients/left_out": len(rejected)}

    def aggregate(self) -> None:
        """The second half of a round."""
        reports, totals, self._reports, self._totals = self._reports, self._totals, [], {}
        if not reports:
            return
        with self.timed("server"):
            for report in reports:
                if report.has_state:
                    self.store.commit(client_key(report.client), self.round)
            for name, view in self.views.items():
                answers = self._answers(name, reports, self._weights, totals)
                view.visits, view.summed = answers.visits, answers.summed
            self.update, self.statistics_update = totals["update"], totals["statistics"]
            with torch.no_grad():
                self.each("aggregate")
                torch._foreach_add_(self.tensors.weights.tensors, self.tensors.weights.views(self.update))
                self.tensors.statistics.write(self.working.statistics + self.statistics_update)
            self.each("refine")
            if not torch.stack(torch._foreach_norm(self.tensors.weights.tensors, 2)).isfinite().all():
                raise UserError(
                    f"In round {self.round} the server's step made the model NaN or infinite. Lower its rate."
                )
            for view in self.views.values():
                view.visits, view.summed = [], {}
            self._record_clients(reports)

    def _record_clients(self, reports: list[Report]) -> None:
        logged = defaultdict(list)
        for report in reports:
            for name, value in report.logged.items():
                logged[name if "/" in name else f"train/{name}"].append((value, self.sizes[report.client]))
        self.row |= {name: evaluation.weighted_mean(entries) for name, entries in logged.items()}
        self.row["train/loss"] = evaluation.weighted_mean(
            [(report.loss, self.sizes[report.client]) for report in reports]
        )
        self.row["train/lr"] = self.base_lr * self.factor
        self.row["clients/drift"] = math.fsum(report.drift for report in reports) / len(reports)

    def evaluate(self) -> None:
        with self.timed("evaluation"):
            self.share_model()
            results = [result for share in self.crew.ask("evaluate") for result in share]
            figures, by_class = evaluation.summarise(results, self.working.metrics)
            self.row |= {name if "/" in name else f"test/{name}": value for name, value in figures.items()}
            if by_class is not None and (counts := self.label_counts) is not None and counts.shape[1] <= len(by_class):
                # What each client would score on test data with its own mix of labels.
                by_class = by_class[: counts.shape[1]]
                mix = counts[self.clients] * ~np.isnan(by_class)
                mix = mix[mix.sum(1) > 0]
                if len(mix):
                    scores = (mix * np.nan_to_num(by_class)).sum(1) / mix.sum(1)
                    self.row |= {
                        "clients/accuracy_std": float(scores.std()),
                        "clients/accuracy_p10": float(np.quantile(scores, 0.1)),
                    }

    @cached_property
    def label_counts(self) -> np.ndarray | None:
        """Clients by classes, where the labels are known without reading the samples."""
        labels = [shard.known_labels() for shard in self.plan.clients]
        known = [part for part in labels if part is not None]
        if (
            len(known) < len(labels)
            or (joined := torch.cat(known)).min() < 0
            or (classes := int(joined.max()) + 1) * len(known) > 1e8
        ):
            return None
        return np.stack([np.bincount(part, minlength=classes) for part in known])

    def close_row(self, seconds: float) -> dict[str, float]:
        row = {"round": self.round, "train/loss": math.nan, **self.row}
        for name in ("comm/bytes_up", "comm/bytes_down"):
            row[name] = (self._tally[name] + self.survey_bytes.pop(name, 0)) * self.plan.has_traffic
        row["time/round_seconds"] = seconds
        row |= {name: self._tally[name] for name in (f"time/{part}_seconds" for part in TIME_PARTS)}
        self.row, self._tally = {}, Counter()
        self.history.append(row)
        return row

    def measure_plane(self, plane: Plane, points: Sequence[Point], samples: int) -> list[float]:
        self.share_model()
        shares = self.crew.ask("measure_plane", plane, list(points), samples)
        return [shares[index % len(shares)][index // len(shares)] for index in range(len(points))]


def _accepted(reports: list[Report], occasion: str) -> list[Report]:
    if rejected := [str(report.client) for report in reports if not report.accepted]:
        named = f"client{'s' * (len(rejected) > 1)} {', '.join(rejected)}"
        fault = "NaN, infinite or overflowing values"
        if len(rejected) == len(reports):
            raise UserError(
                f"In {occasion} every client returned {fault} ({named}). Lower the rate, or check the data."
            )
        log.warning(f"In {occasion}: left out {named}, which returned {fault}.")
    return [report for report in reports if report.accepted]


def _detached(message: Message) -> Message:
    """A copy, so that rank 0's clients cannot reach the server's tensors either."""
    return {name: value.detach().to(CPU, copy=True) for name, value in message.items()}


def _size(message: Message) -> int:
    return sum(value.nbytes for value in message.values())
