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
from lightning.pytorch import LightningModule
from torch import Tensor

from fl_common.console import progress
from fl_common.errors import UserError
from fl_common.files import atomic
from fl_common.isolation import own_randomness
from fl_common.training_data import spread
from fl_lightning.core.global_model import Extras
from fl_lightning.core.messages import Job, Key, Upload
from fl_lightning.core.method import Method
from fl_lightning.core.plan import Plan
from fl_lightning.core.publication import SIZES
from fl_lightning.core.tensors import is_dense
from fl_lightning.core.working_model import WorkingModel, bypass
from fl_lightning.data.client_data import Clients
from fl_lightning.data.shard import Shard, hash_tensors
from fl_lightning.executors.collecting import Collector
from fl_lightning.executors.local.team import Team
from fl_lightning.executors.masking import masked
from fl_lightning.executors.pairwise_masks import PairSecrets
from fl_lightning.executors.sums import Bin, Form, Sums
from fl_lightning.site import capturing, evaluation, head_only, preparation, site_setup
from fl_lightning.site.features import Features, features_of
from fl_lightning.site.notices import gathering_notices
from fl_lightning.site.shown_progress import cohorts_progress, showing_the_last_step
from fl_lightning.site.site import Host, Site
from fl_lightning.site.state_files import StateFiles, version_after
from fl_lightning.site.trained_attributes import take_cohort_means


@dataclass
class RankUploads:
    uploads: list[Upload]
    forms: dict[Bin, Form]  # of the sums that the rank holds
    seconds: float


class Worker:
    """The methods that talk to other ranks do little else, so that none fails alone."""

    working: WorkingModel
    host: Host

    def __init__(
        self,
        module: LightningModule,
        plan: Plan,
        methods: Sequence[Method],
        team: Team,
        clients: Clients,
        server_sets: Mapping[str, Shard],
        scratch: Path,
    ) -> None:
        """`clients` is empty where the sites are elsewhere."""
        self.module, self.plan, self.methods, self.team = module, plan, methods, team
        self.clients, self.server_sets, self.scratch = clients, server_sets, scratch
        self.rank, self.world_size, self.device = team.rank, team.size, team.device
        self.example_data = clients.largest()
        self.setup = site_setup.SetUp([])
        self.shows_progress = False
        self._sums = Sums(1, team.device)
        self._kept: dict[str, dict[int, Any]] = {}  # its share of the server's batches, by owner and position

    def prepare_data(self) -> None:
        if self.rank % self.team.local_size == 0 if self.module.prepare_data_per_node else self.rank == 0:
            self.module.prepare_data()

    @property
    def _trial_data(self) -> Shard:
        return preparation.trial_data(self.plan, self.example_data[0], self.server_sets)

    def set_up(self) -> None:
        with gathering_notices(), self._explaining_no_datamodule():  # local training will give the notices again
            self.setup = site_setup.set_up(self.module, self.plan, self.device, self._trial_data)

    @contextmanager
    def _explaining_no_datamodule(self) -> Iterator[None]:
        try:
            yield
        except AttributeError as error:
            sees_clients = self.clients.train and self.plan.publication.allows("fact", SIZES)
            if error.obj is not None or sees_clients or self._trial_data.datamodule is not None:
                raise
            raise UserError(
                f"The module cannot begin a fit on the server, which may not read a client's data ({error}). If it "
                "asks for self.trainer.datamodule, let it go on where that is None, as it is on the server. From "
                "Python, you can instead give a LightningDataModule of public data as val= or test=."
            ) from error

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

    def prepare(self, findings: preparation.Findings | None = None) -> None:
        with gathering_notices(), self._explaining_no_datamodule():
            prepared = preparation.prepare(
                self.module,
                self.plan,
                self.device,
                self.example_data,
                self.methods,
                self.setup,
                self._trial_data,
                findings,
            )
        working = self.working = prepared.working
        features = Features(
            working,
            [shard for shard in self.clients.train if not prepared.needs_own_features(shard)],
            self.server_sets.get("test"),
        )
        self.host = Host(prepared, self.methods, features, StateFiles(self.scratch), self.server_sets)

    def capture_step(self) -> str | None:
        """Returns why it is not captured, if so."""
        with self.working.lent(), gathering_notices():
            return capturing.capture(self.host.prepared, self.methods)

    def drop_captured_step(self) -> None:
        self.host.prepared.captured = None

    def hash_setups(self) -> list[dict[str, str]]:
        """For this rank's share of the clients."""
        shards = [shard for shard in self.clients.train if len(shard)][self.rank :: self.world_size]
        with self.working.lent(), gathering_notices():
            return [site_setup.untrained_hashes(self.working, self.setup, shard) for shard in shards]

    def take_site_tensors(self, names: list[str]) -> None:
        self.setup.site_tensors = names

    def keep_states_in(self, folder: Path) -> None:
        if self.team.is_on_first_node(self.rank):
            self.host = replace(self.host, files=StateFiles(folder))

    def take_shared(self) -> None:
        start = self.working.start
        self.team.broadcast(start.weights)
        self.team.broadcast(start.statistics)

    def take_extras(self, extras: Extras) -> None:
        if self.rank:  # rank 0 has the server's own module
            extras.apply_to(self.working)

    def carry_state(self, client: int, version: str, source: int, destination: int) -> None:
        """Move a client's state between rank 0's disk and another machine's."""
        path = self.host.files.path(client, version)
        if self.rank == source:
            self.team.send(path.read_bytes(), destination)
            if source:
                path.unlink()
        elif self.rank == destination:
            content = self.team.receive(source)
            with atomic(path) as partial_path:
                partial_path.write_bytes(content)

    def run_jobs(self, by_rank: Sequence[Sequence[Job]]) -> RankUploads:
        began, uploads, files = time.perf_counter(), [], self.host.files
        collector = Collector(self.methods, sum(map(len, by_rank)), self.device)
        with self.working.lent():
            for job in self._with_progress(by_rank[self.rank]):
                upload = Site(self.clients[job.client], self.host).handle(job)
                if job.masking:
                    upload = masked(upload, job, self.working, PairSecrets.simulated(job.client, job.masking.cohort))
                uploads.append(upload := collector.add(job, upload))
                if upload.has_state and not upload.accepted:
                    files.path(job.client, version_after(job.id)).unlink()
                if job.state and not self.team.is_on_first_node(self.rank):
                    files.path(job.client, job.state).unlink()
        self._sums = collector.sums
        self._sums.flush()
        return RankUploads(uploads, self._sums.forms, time.perf_counter() - began)

    def _with_progress(self, jobs: Sequence[Job]) -> Iterable[Job]:
        """Jobs that go to every client may take long, and are no part of the rounds' bar."""
        if not (jobs and self.shows_progress) or jobs[0].kind in ("train", "evaluate"):
            return jobs
        if jobs[0].kind == "survey":
            return progress(jobs, f"Surveying the clients for {next(iter(jobs[0].messages))}")
        return progress(jobs, "Saving the clients' models")

    def reduce(self, forms: Mapping[Bin, Form]) -> dict[Key, Tensor]:
        sums, self._sums = self._sums, Sums(1, self.device)
        return sums.reduce(self.team, forms)

    def look_up_features(self) -> list[bool]:
        with self.working.lent():
            return self.host.features.look_up()

    def compute_features(self, group: int) -> None:
        with self.working.lent():
            self.host.features.groups[group].compute_own_batches(self.rank, self.world_size, self.shows_progress)

    def exchange_features(self, group: int) -> None:
        embedding = self.host.features.groups[group]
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

    def score_batches(self, split: str, loader: int, row: Mapping[str, float]) -> list[evaluation.BatchScore]:
        working, head, shard = self.working, self.working.predicting_head, self.server_sets[split].members[loader]
        score = partial(evaluation.score_batches, working, rank=self.rank, ranks=self.world_size)

        def adapt(bypassed: Sequence[str] = ()) -> None:
            take_cohort_means(self.host.prepared, row)
            if bypassed:
                bypass(self.module, bypassed, head.classify if head else working.probe.head)
            elif head:
                head.attach(self.module)

        with working.lent(), showing_the_last_step(self.module, cohorts_progress(row)):
            features = self.host.features.of_test_set() if split == "test" else None
            if features:
                layers = working.bypassed or head_only.layers_to_bypass(
                    working, working.example_of(shard), training=False
                )
                if layers:
                    return score(features, 256, adapt=partial(adapt, layers))
            return score(shard, working.inference_batch_size, adapt=adapt)

    def run_lent(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self.working.lent():
            return function(self, *args, **kwargs)

    def autocast(self) -> AbstractContextManager[Any]:
        return self.working.autocast()

    @contextmanager
    def training_batches(self, samples: int) -> Iterator[list[Any]]:
        working, train = self.working, self.clients.train
        working.reset(working.ready, head_only=working.trains_head_only)
        pool = Shard.union(list(map(self.host.features.of, train)) if working.trains_head_only else train)
        order = spread(len(pool), samples)
        size = math.ceil(len(order) / math.ceil(len(order) / working.inference_batch_size))  # their means are averaged
        with own_randomness(0, self.device):
            yield list(working.batches(pool, size, order))
