"""What every rank does on rank 0's command."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_callbacks._helpers.errors import UserError
from fl_callbacks._helpers.files import atomic, load_tree, save_tree
from fl_callbacks._helpers.isolation import CPU, derive_seed, own_randomness, seed_all
from fl_callbacks._helpers.loaders import spread
from fl_callbacks.maths import landscape
from fl_callbacks.maths.wide_head import WideHead
from fl_lightning.client import embedding, evaluation
from fl_lightning.client.local import LocalTraining, WorkingModel
from fl_lightning.core.client import Client, Message, Reply
from fl_lightning.core.method import Method, uses
from fl_lightning.core.plan import Plan
from fl_lightning.core.shard import Shard
from fl_lightning.core.store import file_name
from fl_lightning.core.tensors import copy_into
from fl_lightning.runtime.sums import Sums, Term
from fl_lightning.runtime.team import Team


class ClientError(RuntimeError):
    """An exception in a client's module, data or method hooks."""


@dataclass
class Job:
    client: int
    weight: float = 1.0  # in the mean of the updates
    statistics_weight: float = 1.0
    state_file: str | None = None


@dataclass
class Report:
    """How one visit went."""

    client: int
    accepted: bool = True
    loss: float = math.nan
    drift: float = 0.0
    has_state: bool = False
    uploads: dict[str, int] = field(default_factory=dict)  # bytes of each "method/entry"
    individual: dict[str, Message] = field(default_factory=dict)
    logged: dict[str, float] = field(default_factory=dict)


@dataclass
class Share:
    """One rank's part of a round or a survey."""

    reports: list[Report]
    forms: dict[Any, Any]
    seconds: float


def client_key(client: int) -> str:
    return f"client-{client}"


@contextmanager
def _blaming(client: int, round_number: int) -> Iterator[None]:
    where = f"in round {round_number}" if round_number else "before round 1"
    try:
        yield
    except UserError as error:
        raise UserError(f"Client {client} failed {where}: {error}") from error
    except Exception as error:
        raise ClientError(f"Client {client} failed {where}: {type(error).__name__}: {error}") from error


class Worker:
    """Its public methods are the commands. Those that talk to other ranks do little else, so none fails alone."""

    def __init__(
        self, module: LightningModule, plan: Plan, methods: Sequence[Method], team: Team, scratch: Path
    ) -> None:
        self.plan, self.methods, self.team, self.folder = plan, methods, team, scratch
        self.working = WorkingModel(module, plan, team)
        self._sums = Sums(1, team.device)
        self._embeddings: list[embedding.Embedding] = []
        self._embedded: list[list[Shard]] = []  # the clients' features, then the test set's
        self._embedded_backbone = ""
        self._skipped: list[nn.Module] = []
        self._wide: WideHead | None = None

    def use_folder(self, folder: Path) -> None:
        if self.team.shares_disk(self.team.rank):
            self.folder = folder

    def take_constants(self, values: list[Tensor]) -> None:
        tensors = self.working.tensors
        copy_into(tensors.constants, values)
        copy_into(self.working.counters, tensors.counters)

    def take_weights(self) -> None:
        self.team.broadcast(self.working.weights)
        self.team.broadcast(self.working.statistics)

    def global_state(self) -> dict[str, Any]:
        self.working.reset()
        return self.working.module.state_dict()

    def carry_file(self, name: str, source: int, destination: int) -> None:
        """Move a client's state between rank 0's disk and another machine's."""
        path = self.folder / name
        if self.team.rank == source:
            self.team.send(path.read_bytes(), destination)
            if source:
                path.unlink()
        elif self.team.rank == destination:
            content = self.team.receive(source)
            with atomic(path) as partial_path:
                partial_path.write_bytes(content)

    def train(self, round_number: int, jobs: list[list[Job]], messages: dict[str, Message], factor: float) -> Share:
        began, reports = time.perf_counter(), []
        self._sums = Sums(sum(map(len, jobs)), self.team.device)
        messages = move_data_to_device(messages, self.team.device)
        with embedding.head_only(self._skipped, self.working.probe.head if self._skipped else self.working.module):
            for job in jobs[self.team.rank]:
                with _blaming(job.client, round_number):
                    reports.append(self._visit(job, round_number, messages, factor))
        return self._share(reports, began)

    def _visit(self, job: Job, round_number: int, messages: Mapping[str, Message], factor: float) -> Report:
        working = self.working
        shard = (self._embedded[0] if self._skipped else self.plan.clients)[job.client]
        seed = derive_seed(self.plan.seed, round_number, job.client, "train")
        seed_all(seed, working.device)
        working.reset()
        states = self._load_state(job.state_file)
        training = LocalTraining(working, shard, factor, seed)
        view = partial(Client, job.client, round_number, working=working, shard=shard, training=training)
        pairs = [(m, view(m.name, message=messages[m.name], state=states.setdefault(m.name, {}))) for m in self.methods]
        for method, client in pairs:
            method.prepare(client)
        training.run(
            [partial(method.loss, client) for method, client in pairs if uses(method, "loss")],
            [partial(method.adjust_gradients, client) for method, client in pairs if uses(method, "adjust_gradients")],
        )
        working.measure_update()
        report = Report(
            job.client, loss=training.mean_loss(), drift=float(working.update.norm()), logged=working.book.means()
        )
        if not (math.isfinite(report.drift) and math.isfinite(report.loss)):
            return Report(job.client, accepted=False)
        statistics = working.tensors.read_statistics()
        with torch.no_grad():
            replies = {method.name: method.reply(client) or Reply() for method, client in pairs}
        model_terms: dict[Any, Term] = {
            "update": (working.update, job.weight * math.prod(reply.update_scale for reply in replies.values())),
            # Through where(), so that a constant infinity, as in a mask, is no change.
            "statistics": (
                torch.where(statistics == working.statistics, 0, statistics - working.statistics),
                job.statistics_weight,
            ),
        }
        self._submit(report, replies, model_terms)
        report.has_state = report.accepted and any(states.values())
        if report.has_state:
            save_tree(self.folder / file_name(client_key(job.client), round_number), states)
        return report

    def _load_state(self, name: str | None) -> dict[str, dict[str, Any]]:
        if name is None:
            return {}
        states = load_tree(self.folder / name)
        if not self.team.shares_disk(self.team.rank):
            (self.folder / name).unlink()
        return dict(move_data_to_device(states, self.team.device))

    def _submit(self, report: Report, replies: Mapping[str, Reply], terms: dict[Any, Term]) -> None:
        for method, reply in replies.items():
            terms |= {(method, name): (value, 1.0) for name, value in reply.summed.items()}
            report.uploads |= {f"{method}/{name}": size for name, size in reply.sizes().items()}
            report.individual[method] = {
                name: value.detach().to(CPU, copy=True) for name, value in reply.individual.items()
            }
        sent = (value for message in report.individual.values() for value in message.values())
        report.accepted = not any(value.isnan().any() for value in sent) and self._sums.add(terms)

    def _share(self, reports: list[Report], began: float) -> Share:
        self._sums.flush()
        return Share(reports, self._sums.forms, time.perf_counter() - began)

    @torch.no_grad()
    def survey(self, name: str, round_number: int, jobs: list[list[Job]], message: Message, embedded: bool) -> Share:
        began, reports, working = time.perf_counter(), [], self.working
        self._sums = Sums(sum(map(len, jobs)), self.team.device)
        method = next(method for method in self.methods if method.name == name)
        message = move_data_to_device(message, self.team.device)
        working.reset()
        for job in jobs[self.team.rank]:
            with _blaming(job.client, round_number):
                seed_all(derive_seed(self.plan.seed, round_number, job.client, "survey"), working.device)
                shard, features = self.plan.clients[job.client], self._embedded[0][job.client] if embedded else None
                client = Client(
                    job.client,
                    round_number,
                    name,
                    working=working,
                    shard=shard,
                    message=message,
                    state={},
                    embedded=features,
                )
                reports.append(Report(job.client))
                self._submit(reports[-1], {name: method.survey(client)}, {})
        return self._share(reports, began)

    def reduce(self, forms: dict[Any, Any]) -> dict[Any, Tensor]:
        sums, self._sums = self._sums, Sums(1, self.team.device)
        return sums.reduce(self.team, forms)

    def can_skip_backbone(self) -> bool:
        self.working.reset()
        return bool(embedding.skippable_layers(self.working))

    def skip_backbone(self) -> None:
        self.working.reset()
        self._skipped = embedding.skippable_layers(self.working)

    def look_up_features(self, wide: WideHead | None) -> list[bool]:
        """For the clients and for the test set: whether this rank now has their features."""
        self.working.reset()
        backbone = embedding.backbone_hash(self.working)
        if wide or not self._embeddings or self._embeddings[0].wide or backbone != self._embedded_backbone:
            groups = [self.plan.clients, *([[self.plan.test]] if self.plan.test else [])]
            self._embeddings = [embedding.Embedding(self.working, shards, wide) for shards in groups]
            self._embedded_backbone = backbone
        return [len(part.labels) > 0 or part.load() for part in self._embeddings]

    def compute_features(self, group: int) -> None:
        self._embeddings[group].compute_share()

    def exchange_features(self, group: int) -> None:
        self._embeddings[group].exchange()

    def adopt_features(self) -> None:
        self._embedded = [part.shards() for part in self._embeddings]

    def take_wide_head(self, wide: WideHead) -> None:
        self._wide = wide

    def evaluate(self) -> list[evaluation.BatchResult]:
        working = self.working
        assert self.plan.test is not None
        working.reset()
        if self._wide:
            return evaluation.evaluate_features(working, self._embedded[1][0], self._wide.classify)
        if self._embedded and not (self._skipped or self._embedded_backbone == embedding.backbone_hash(working)):
            self._embeddings, self._embedded = [], []  # the backbone has trained on
        if (
            self._embedded
            and not evaluation.own_step(working)
            and embedding.ends_in_head(working.probe, working.example)
        ):
            return evaluation.evaluate_features(working, self._embedded[1][0], working.probe.head)
        return evaluation.evaluate(working, self.plan.test)

    def measure_plane(self, plane: landscape.Plane, points: list[landscape.Point], samples: int) -> list[float]:
        working = self.working
        working.reset()
        pool = Shard.union(self._embedded[0] if self._skipped else self.plan.clients)
        largest = evaluation.inference_batch_size(working)
        order = spread(len(pool), samples)
        size = math.ceil(len(order) / math.ceil(len(order) / largest))  # even batches, since their means are averaged
        head = working.probe.head if self._skipped else working.module
        with own_randomness(0, working.device), embedding.head_only(self._skipped, head), self.team.autocast():
            batches = list(working.batches(pool, size, order))
            return landscape.losses_on(working.module, plane, points[self.team.rank :: self.team.size], batches)
