"""What the server knows during a run. Of a client, that is its id, its size and what it uploaded."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from fl_common.errors import UserError
from fl_lightning.core.executor import Executor
from fl_lightning.core.messages import Answers, Change, Job, Message, Uploads, Visit, sent_copy, size_of
from fl_lightning.core.working_model import WorkingModel
from fl_lightning.server.secret import Secrets
from fl_lightning.server.store import Store, client_key

log = logging.getLogger("fl_lightning")
TIME_PARTS = ("clients", "waiting", "server", "evaluation")
TRAFFIC = ("comm/bytes_up", "comm/bytes_down")


class Federation:
    def __init__(
        self, working: WorkingModel, executor: Executor, store: Store, secrets: Secrets, out: Path | None, lr: float
    ) -> None:
        self.working, self.executor, self.store, self.out, self.base_lr = working, executor, store, out, lr
        self.module, self.plan, self.device = working.module, working.plan, working.device
        self.sizes = [len(shard) for shard in self.plan.clients]
        self.clients = [client for client, size in enumerate(self.sizes) if size]
        self.round, self.lr_factor, self.should_stop = 0, 1.0, False
        self.history: list[dict[str, float]] = []
        self.row: dict[str, float] = {}
        self.change = Change()  # the cohort's, from `aggregate` on
        self.answers: dict[str, Answers] = {}  # by method, in `aggregate` and `refine`
        self.update_reads = 0  # how often a hook has looked at the change
        self.traffic: Counter[str] = Counter()  # bytes since the last row
        self.seconds: dict[str, float] = dict.fromkeys(TIME_PARTS, 0.0)  # since the last row
        # The seconds and bytes of work before round 1, where that has no row of its own.
        self.preparation: dict[str, float] = dict.fromkeys(("seconds", *TRAFFIC), 0)
        self.samples: Counter[str] = Counter()  # run through the model in rounds, on the "workers" or "rank 0" alone
        self.reply_bytes: dict[str, int] = {}  # of each entry that a client has sent beside its model
        self.left_out: set[int] = set()  # the clients whose last upload was not accepted
        self.client_figures: dict[int, dict[str, float]] = {}  # of the last evaluation, by client
        self.client_figures_round = 0
        self.notes: dict[str, float | None] = {}  # for summary.json
        self.secrets = secrets
        self._noticed: set[str] = set()

    @property
    def has_global_model(self) -> bool:
        """With local tensors, the server's model is not whole, and a figure for it would mean nothing."""
        return not self.working.tensors.local

    @property
    def preparation_bytes(self) -> float:
        return sum(self.preparation[name] for name in TRAFFIC)

    @contextmanager
    def timed(self, part: str) -> Iterator[None]:
        """Count the block's time under `part`, less what blocks inside it count."""
        began, counted = time.perf_counter(), sum(self.seconds.values())
        yield
        self.seconds[part] += time.perf_counter() - began - (sum(self.seconds.values()) - counted)

    def record(self, metrics: Mapping[str, float]) -> None:
        """Add to the round's row, as far as the run may publish it."""
        self.row |= self.plan.publication.only("column", metrics)

    def notice(self, texts: Sequence[str]) -> None:
        for text in texts:
            if text not in self._noticed:
                self._noticed.add(text)
                log.warning(text)

    def job(self, client: int, messages: dict[str, Message], weight: float = 1, statistics_weight: float = 1) -> Job:
        key = client_key(client)
        files = self.store.index.get(key), self.store.new_file(key, self.round)
        return Job(client, self.round, messages, *files, weight, statistics_weight, self.lr_factor)

    def check(self, uploads: Uploads, occasion: str, *, is_full_cohort: bool = True) -> None:
        """Name the clients that are left out. Stop if that is all of them, unless they are few or failed before."""
        rejected = [upload.client for upload in uploads.each if not upload.accepted]
        if self.plan.has_secret_cohorts or not rejected:
            return
        named = f"client{'s' * (len(rejected) > 1)} {', '.join(map(self.plan.name_of, rejected))}"
        fault = "NaN, infinite or overflowing values"
        is_news = is_full_cohort and not self.left_out.issuperset(rejected)
        if not uploads.accepted and (is_news or self.left_out.union(rejected).issuperset(self.clients)):
            raise UserError(
                f"In {occasion} every client returned {fault} ({named}). Lower the learning rate, or check the data."
            )
        log.warning(f"In {occasion}: left out {named}, which returned {fault}.")

    def receive(self, jobs: Sequence[Job], uploads: Uploads) -> None:
        """Count the uploads' bytes, and adopt the states that their clients have written."""
        files = {job.client: job.new_state_file for job in jobs}
        for upload in uploads.each:
            self.traffic["comm/bytes_up"] += upload.change_bytes + sum(upload.reply_bytes.values())
            self.reply_bytes |= upload.reply_bytes
            self.notice(upload.notices)
            if not self.plan.has_secret_cohorts:
                (self.left_out.discard if upload.accepted else self.left_out.add)(upload.client)
            if upload.accepted and upload.has_state is not None:
                self.store.commit(client_key(upload.client), files[upload.client] if upload.has_state else None)

    def answers_to(self, method: str, uploads: Uploads, weights: Mapping[int, float]) -> Answers:
        if self.plan.has_secret_cohorts:
            return Answers([], uploads.sums_of(method))
        visits = []
        for upload in uploads.accepted:
            sent = {name: value.to(self.device) for name, value in upload.replies[method].individual.items()}
            visits.append(Visit(upload.client, self.sizes[upload.client], weights[upload.client], upload.loss, sent))
        return Answers(visits, uploads.sums_of(method))

    def survey(self, method: str, message: Message, *, embedded: bool) -> Answers:
        messages = {method: sent_copy(message)}
        jobs = [self.job(client, messages) for client in self.clients]
        with self.timed("clients"):
            uploads = self.executor.survey(jobs, embedded=embedded)
        self.check(uploads, f"{method}'s survey")
        # Clients are taken to have the initial model, but a trained one has to reach them all.
        model_bytes = self.working.tensors.shared_bytes if self.round else 0
        self.traffic["comm/bytes_down"] += len(jobs) * (model_bytes + size_of(message))
        self.receive(jobs, uploads)
        return self.answers_to(method, uploads, dict.fromkeys(self.clients, 1 / len(uploads.accepted)))
