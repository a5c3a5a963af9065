"""The executor whose workers are this run's processes."""

import heapq
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from fl_common.attributes import Settings
from fl_lightning.core.executor import Evaluation, FeatureHead
from fl_lightning.core.messages import Job, Uploads, sent_copy
from fl_lightning.data.client_data import all_shards
from fl_lightning.data.shard import Shard
from fl_lightning.executors.local.worker import Work, Worker
from fl_lightning.site import head_only
from fl_lightning.site.evaluation import BatchScore, completed
from fl_lightning.site.own_evaluation import Task, check_uses_no_stale_weights, run_own_steps, stages_of

log = logging.getLogger("fl_lightning")
P = ParamSpec("P")
R = TypeVar("R")


def place(costs: Mapping[int, float], ranks: int) -> list[list[int]]:
    """The longest job first, to the least loaded rank."""
    jobs: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for client in sorted(costs, key=lambda client: (-costs[client], client)):
        load, rank = loads[0]
        jobs[rank].append(client)
        heapq.heapreplace(loads, (load + costs[client], rank))
    return jobs


class ProcessExecutor:
    """It lives on rank 0, whose worker holds the server's own module."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._team, self._working, self._plan = worker, worker.team, worker.working, worker.plan
        self._stages = stages_of(worker.module)
        self._latest: dict[int, Evaluation] = {}  # by round, until the model changes
        self.model_version = 0  # how often `publish` has found it changed
        if self._plan.evaluates and self._plan.rounds:
            sets = [*self._plan.server_sets.values(), *all_shards(self._plan.held_out)]
            check_uses_no_stale_weights(worker.prepared, sets[0])

    def _run(self, function: Callable[Concatenate[Worker, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        return self._team.run(self._worker, function, *args, **kwargs)

    def publish(self, settings: Settings | None = None) -> None:
        """Bring every worker up to the model as the server's module holds it."""
        start, tensors = self._working.start, self._working.tensors
        values = sent_copy({name: tensors[name] for name in start.differing(start.others)})
        flags = {name: parameter.requires_grad for name, parameter in tensors.parameters.items()}
        has_changed = bool(values or settings or flags != start.requires_grad)
        if self._working.trains_head_only and (
            has_changed or not torch.equal(tensors.read_statistics(), start.statistics)
        ):
            self._run(Worker.bypass_layers, [])  # the features no longer hold
        if has_changed:
            self._latest, self.model_version = {}, self.model_version + 1
            self._run(Worker.take_others, values, flags, settings or {})
        if start.read_shared():
            self._latest, self.model_version = {}, self.model_version + 1
            self._run(Worker.take_shared)

    def run_on_workers(self, function: Callable[Concatenate[Any, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        self.publish()
        return self._run(Worker.run_lent, function, args, kwargs)

    def train(self, jobs: Sequence[Job]) -> Uploads:
        costs = {job.client: self._plan.cost_of(self._plan.clients[job.client]) for job in jobs}
        return self._hand_out(jobs, costs, lambda placed: self._run(Worker.train, placed))

    def survey(self, jobs: Sequence[Job], *, embedded: bool) -> Uploads:
        return self._hand_out(jobs, self._sizes(jobs), lambda placed: self._run(Worker.survey, placed, embedded))

    def evaluate_clients(self, jobs: Sequence[Job]) -> Uploads:
        costs = {job.client: sum(map(len, self._plan.held_out[job.client].values())) for job in jobs}
        return self._hand_out(jobs, costs, lambda placed: self._run(Worker.with_own_models, placed, export=False))

    def export_clients(self, jobs: Sequence[Job]) -> Uploads:
        sizes = self._sizes(jobs)
        return self._hand_out(jobs, sizes, lambda placed: self._run(Worker.with_own_models, placed, export=True))

    def _sizes(self, jobs: Sequence[Job]) -> dict[int, float]:
        return {job.client: len(self._plan.clients[job.client]) for job in jobs}

    def _hand_out(
        self, jobs: Sequence[Job], costs: Mapping[int, float], run: Callable[[list[list[Job]]], list[Work]]
    ) -> Uploads:
        self.publish()
        by_client = {job.client: job for job in jobs}
        placed = [[by_client[client] for client in clients] for clients in place(costs, self._team.size)]
        remote = [
            (rank, job) for rank, own in enumerate(placed) if not self._team.is_on_first_node(rank) for job in own
        ]
        for rank, job in remote:
            if job.state_file:
                self._run(Worker.carry_file, job.state_file, 0, rank)
        by_rank = run(placed)
        uploads = sorted((upload for work in by_rank for upload in work.uploads), key=lambda upload: upload.client)
        totals = self._run(Worker.reduce, {key: form for work in by_rank for key, form in work.forms.items()})[0]
        with_state = {upload.client for upload in uploads if upload.has_state}
        for rank, job in remote:
            if job.client in with_state:
                self._run(Worker.carry_file, job.new_state_file, rank, 0)
        return Uploads(uploads, totals, sum(work.seconds for work in by_rank) / len(by_rank))

    def embed(self, head: FeatureHead | None) -> None:
        self.publish()
        for group, found in enumerate(zip(*self._run(Worker.look_up_features, head), strict=True)):
            if not all(found):
                self._run(Worker.compute_features, group)
                self._run(Worker.exchange_features, group)

    def share(self, key: str, batches: Iterable[Any]) -> None:
        for index, batch in enumerate(batches):
            self._run(Worker.keep_batch, key, index, batch)

    def shared_features(self, key: str) -> list[tuple[Tensor, Tensor]]:
        self.publish()
        by_index = {index: part for own in self._run(Worker.features_of_kept, key) for index, part in own.items()}
        return [by_index[index] for index in range(len(by_index))]

    def skip_frozen_backbone(self) -> None:
        self.publish()
        if self._worker.prepared.why_not_plain or not head_only.trains_only_the_head(self._working):
            return
        with self._working.lent():
            layers = head_only.layers_to_bypass(self._working, training=True)
        if layers:
            log.info("Only the head trains, so the features are computed once.")
            self.embed(None)
            self._run(Worker.bypass_layers, layers)

    def evaluate_with(self, head: FeatureHead) -> None:
        self._latest = {}
        self._run(Worker.take_feature_head, head)

    def evaluate(self, round_number: int, row: Mapping[str, float]) -> Evaluation:
        self.publish()
        if round_number not in self._latest:
            self._latest = {round_number: self._evaluate(round_number, row)}
        return self._latest[round_number]

    def _evaluate(self, round_number: int, row: Mapping[str, float]) -> Evaluation:
        """The test set comes last, and gives the accuracy by class."""
        evaluation = Evaluation({})
        for split, shard in self._scored_sets.items():
            own = self._run_own_steps(self._task(shard, split), round_number, row) if self._stages else Evaluation({})
            own = completed(own, self._working, split, partial(self._score_batches, split))
            evaluation = Evaluation(
                evaluation.figures | own.figures, own.class_accuracy, [*evaluation.notices, *own.notices]
            )
        return evaluation

    @property
    def _scored_sets(self) -> dict[str, Shard]:
        return {} if self._working.tensors.local else self._plan.server_sets

    def _task(self, shard: Shard, split: str) -> Task:
        if self._plan.val is None:
            return Task(self._stages[0], shard, split, is_only_set=True)
        return Task.of(self._stages, shard, split)

    def _score_batches(self, split: str) -> list[BatchScore]:
        return [score for scores in self._run(Worker.score_batches, split) for score in scores]

    def test_at_the_end(self, round_number: int, row: Mapping[str, float]) -> Evaluation:
        """With both steps and only a test set, a module is validated as it trains and tested once, as by `fit` and
        then `test`."""
        if len(self._stages) < 2 or list(sets := self._scored_sets) != ["test"]:
            return Evaluation({})
        self.publish()
        return self._run_own_steps(Task("test", sets["test"], "test"), round_number, row)

    def _run_own_steps(self, task: Task, round_number: int, row: Mapping[str, float]) -> Evaluation:
        worker = self._worker
        with worker.feature_head.attach(worker.module) if worker.feature_head else nullcontext():
            return run_own_steps(worker.prepared, task, round_number, row)
