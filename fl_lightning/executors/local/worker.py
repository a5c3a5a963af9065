"""One process of a run. Rank 0 runs its methods on all ranks through `Team.run`."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule
from torch import Tensor

from fl_common.attributes import Settings
from fl_common.console import progress
from fl_common.files import atomic, load_tree, save_tree
from fl_common.isolation import diverting_wandb, do_nothing, own_randomness
from fl_common.training_data import spread
from fl_lightning.core.executor import FeatureHead
from fl_lightning.core.messages import FROZEN, MODEL, Change, Job, Key, Reply, Upload, sent_copy
from fl_lightning.core.method import Method, holds_uploads
from fl_lightning.core.plan import Plan
from fl_lightning.core.tensors import is_dense
from fl_lightning.core.working_model import WorkingModel, bypass
from fl_lightning.data.shard import Shard, hash_tensors
from fl_lightning.executors.local.team import Team
from fl_lightning.executors.sums import Bin, Form, Sums, Term
from fl_lightning.site import evaluation, head_only, own_model, preparation
from fl_lightning.site.features import Features, features_of
from fl_lightning.site.turn import States, Turn
from fl_lightning.site.visit import Outcome, blaming, in_either_loop, survey_client, train_client


@dataclass
class Work:
    """One rank's part of a round or a survey."""

    uploads: list[Upload]
    forms: dict[Bin, Form]  # of the sums that the rank holds
    seconds: float


class Worker:
    """The methods that talk to other ranks do little else, so that none fails alone."""

    prepared: preparation.Prepared
    working: WorkingModel
    features: Features

    def __init__(
        self, module: LightningModule, plan: Plan, methods: Sequence[Method], team: Team, folder: Path
    ) -> None:
        self.module, self.plan, self.methods, self.team, self.folder = module, plan, methods, team, folder
        self.rank, self.world_size, self.device = team.rank, team.size, team.device
        self.hooks_done: list[str] = []
        self.shows_progress = False
        self.feature_head: FeatureHead | None = None  # evaluation predicts with it
        self._sums = Sums(1, team.device)
        self._kept: dict[str, dict[int, Any]] = {}  # its share of the server's batches, by owner and position
        self._sends_changes_whole = any(map(holds_uploads, methods))

    def prepare_data(self) -> None:
        if self.rank % self.team.local_size == 0 if self.module.prepare_data_per_node else self.rank == 0:
            self.module.prepare_data()

    def set_up(self) -> None:
        self.hooks_done = preparation.set_up(self.module, self.plan, self.device)

    def hash_frozen(self) -> dict[str, str]:
        return {name: hash_tensors([own]) for name, own in self.module.named_parameters() if not own.requires_grad}

    @torch.no_grad()
    def take_initial_values(self, agreed: Collection[str]) -> None:
        """Rank 0's, but for the parameters on which all ranks agree already."""
        tensors = [own for name, own in self.module.named_parameters() if name not in agreed]
        for tensor in filter(is_dense, (*tensors, *self.module.buffers())):
            self.team.broadcast(received := tensor.flatten().clone().view(torch.uint8))
            if not torch.equal(value := received.view(tensor.dtype).view(tensor.shape), tensor):
                tensor.copy_(value)

    def prepare(self) -> None:
        with diverting_wandb(do_nothing):  # the trial steps run on a client's data
            self.prepared = preparation.prepare(self.module, self.plan, self.methods, self.device, self.hooks_done)
        self.working = self.prepared.working
        self.features = Features(self.working)

    def use_folder(self, folder: Path) -> None:
        if self.team.is_on_first_node(self.rank):
            self.folder = folder

    def take_shared(self) -> None:
        start = self.working.start
        self.team.broadcast(start.weights)
        self.team.broadcast(start.statistics)

    def take_others(self, values: Mapping[str, Tensor], requires_grad: Mapping[str, bool], settings: Settings) -> None:
        """What the server has changed beside the weights and statistics."""
        working = self.working
        for name, value in values.items():
            working.start.others[name].copy_(value)
        working.start.changed_others.update(values)
        working.start.requires_grad |= requires_grad
        working.fresh.amend(settings)
        working.ready.amend(settings)

    def carry_file(self, name: str, source: int, destination: int) -> None:
        """Move a client's state between rank 0's disk and another machine's."""
        path = self.folder / name
        if self.rank == source:
            self.team.send(path.read_bytes(), destination)
            if source:
                path.unlink()
        elif self.rank == destination:
            content = self.team.receive(source)
            with atomic(path) as partial_path:
                partial_path.write_bytes(content)

    def _turn(self, job: Job, load_states: Callable[[], States], lean: bool) -> Turn:
        shard = self.features.of_client(job.client) if self.working.trains_head_only else self.plan.clients[job.client]
        return Turn(self.prepared, job, shard, load_states(), lean=lean)

    def train(self, jobs: Sequence[Sequence[Job]]) -> Work:
        def visit(job: Job, load_states: Callable[[], States]) -> Outcome:
            return in_either_loop(
                self.prepared, lambda lean: train_client(self._turn(job, load_states, lean), self.methods)
            )

        return self._work_through(jobs[self.rank], sum(map(len, jobs)), visit)

    def survey(self, jobs: Sequence[Sequence[Job]], embedded: bool) -> Work:
        method = next(method for method in self.methods if method.name in jobs[0][0].messages)

        def answer(job: Job, load_states: Callable[[], States]) -> Outcome:
            features = self.features.of_client(job.client) if embedded else None
            return survey_client(
                Turn(self.prepared, job, self.plan.clients[job.client], load_states()), method, features
            )

        own = progress(jobs[self.rank], f"Surveying the clients for {method.name}", hidden=not self.shows_progress)
        return self._work_through(own, sum(map(len, jobs)), answer)

    def with_own_models(self, jobs: Sequence[Sequence[Job]], export: bool) -> Work:
        """Score each client's own model, or with `export` write down its tensors."""

        def work(job: Job, load_states: Callable[[], States], lean: bool) -> Outcome:
            if own_model.is_personal(self.working, self.methods):
                own_model.take_on(self._turn(job, load_states, lean), self.methods)
            return (
                own_model.export(self.working, job)
                if export
                else own_model.score(self.prepared, job, self.feature_head)
            )

        def answer(job: Job, load_states: Callable[[], States]) -> Outcome:
            return in_either_loop(self.prepared, partial(work, job, load_states))

        own = progress(jobs[self.rank], "Saving the clients' models", hidden=not (self.shows_progress and export))
        return self._work_through(own, 1, answer)

    def _work_through(
        self, own: Iterable[Job], cohort: int, do: Callable[[Job, Callable[[], States]], Outcome]
    ) -> Work:
        began, uploads = time.perf_counter(), []
        self._sums = Sums(cohort, self.device)
        dropped: set[str] = set()

        def drop(*_: Any, **__: Any) -> None:
            """It would reach the run's record from rank 0's clients alone, and whether or not the run is private."""
            dropped.add("What clients give to wandb.log is dropped. Numbers go through self.log.")

        with self.working.lent(), diverting_wandb(drop):
            for job in own:
                with blaming(job, self.plan.name_of(job.client)):
                    outcome = do(job, partial(self._load_states, job))
                    uploads.append(upload := self._submit(job, outcome.upload))
                    upload.notices = [*upload.notices, *dropped]
                    if upload.accepted and outcome.states is not None:
                        upload.has_state = any(outcome.states.values())
                    if upload.has_state:
                        save_tree(self.folder / job.new_state_file, outcome.states)
                if job.state_file and not self.team.is_on_first_node(self.rank):
                    (self.folder / job.state_file).unlink()
        self._sums.flush()
        return Work(uploads, self._sums.forms, time.perf_counter() - began)

    def _load_states(self, job: Job) -> States:
        return dict(move_data_to_device(load_tree(self.folder / job.state_file), self.device)) if job.state_file else {}

    def _submit(self, job: Job, upload: Upload) -> Upload:
        """Add what can be summed to this rank's sums, and return the rest, ready to travel."""
        terms: dict[Key, Term] = {}
        replies, sizes, whole = {}, dict[str, int](), None
        for method, reply in upload.replies.items():
            terms |= {(method, name): (value, 1.0) for name, value in reply.summed.items()}
            sizes |= {f"{method}/{name}": size for name, size in reply.sizes().items()}
            replies[method] = Reply(individual=sent_copy(reply.individual))
        is_sound = not any(value.isnan().any() for reply in replies.values() for value in reply.individual.values())
        scale = math.prod(reply.update_scale for reply in upload.replies.values())
        if (change := upload.change) and self._sends_changes_whole:
            whole = Change((scale * change.update).cpu(), change.statistics.cpu(), sent_copy(change.frozen))
            is_sound &= all(part.isfinite().all() for part in (whole.update, whole.statistics, *whole.frozen.values()))
        elif change:
            terms[MODEL, "update"] = change.update, job.weight * scale
            terms[MODEL, "statistics"] = change.statistics, job.statistics_weight
            terms |= {(FROZEN, name): (value, job.statistics_weight) for name, value in change.frozen.items()}
        accepted = upload.accepted and is_sound and self._sums.add(terms)
        return replace(upload, change=whole, replies=replies, reply_bytes=sizes, accepted=accepted)

    def reduce(self, forms: Mapping[Bin, Form]) -> dict[Key, Tensor]:
        sums, self._sums = self._sums, Sums(1, self.device)
        return sums.reduce(self.team, forms)

    def look_up_features(self, head: FeatureHead | None) -> list[bool]:
        with self.working.lent():
            return self.features.look_up(head)

    def compute_features(self, group: int) -> None:
        with self.working.lent():
            self.features.groups[group].compute_own_batches(self.rank, self.world_size, self.shows_progress)

    def exchange_features(self, group: int) -> None:
        embedding = self.features.groups[group]
        self.team.add_up_everywhere(embedding.features)
        self.team.add_up_everywhere(embedding.labels)
        if self.rank % self.team.local_size == 0:
            embedding.save()

    def keep_batch(self, key: str, index: int, batch: Any) -> None:
        if index % self.world_size == self.rank:
            self._kept.setdefault(key, {})[index] = batch

    def features_of_kept(self, key: str) -> dict[int, tuple[Tensor, Tensor]]:
        with self.working.lent():
            return {index: features_of(self.working, batch, index) for index, batch in self._kept.get(key, {}).items()}

    def bypass_layers(self, layers: list[str]) -> None:
        self.working.bypassed = layers

    def take_feature_head(self, head: FeatureHead) -> None:
        self.feature_head = head

    def score_batches(self, split: str) -> list[evaluation.BatchScore]:
        working, head = self.working, self.feature_head
        score = partial(evaluation.score_batches, working, rank=self.rank, ranks=self.world_size)
        with working.lent():
            features = self.features.of_test_set(head) if split == "test" else None
            if features and (layers := working.bypassed or head_only.layers_to_bypass(working, training=False)):
                return score(
                    features,
                    256,
                    adapt=partial(bypass, self.module, layers, head.classify if head else working.probe.head),
                )
            shard = self.plan.server_sets[split]
            return score(shard, working.inference_batch_size, adapt=lambda: head and head.attach(self.module))

    def run_lent(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self.working.lent():
            return function(self, *args, **kwargs)

    def autocast(self) -> AbstractContextManager[Any]:
        return self.working.autocast()

    @contextmanager
    def training_batches(self, samples: int) -> Iterator[list[Any]]:
        working = self.working
        working.reset(working.ready, head_only=working.trains_head_only)
        pool = Shard.union(self.features.of_all_clients() if working.trains_head_only else self.plan.clients)
        order = spread(len(pool), samples)
        size = math.ceil(len(order) / math.ceil(len(order) / working.inference_batch_size))  # their means are averaged
        with own_randomness(0, self.device):
            yield list(working.batches(pool, size, order))
