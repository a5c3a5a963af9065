"""The executor of a simulation: any worker can be any site, given that client's state."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from fl_lightning.core.global_model import GlobalModel
from fl_lightning.core.messages import Job, Uploads
from fl_lightning.executors.local.worker import Worker
from fl_lightning.executors.local.workers import Workers
from fl_lightning.server.store import Store
from fl_lightning.site.state_files import EXPORTED, StateFiles, version_after, version_in


def place(costs: Mapping[int, float], ranks: int) -> list[list[int]]:
    """The longest job first, to the least loaded rank."""
    jobs: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for client in sorted(costs, key=lambda client: (-costs[client], client)):
        load, rank = loads[0]
        jobs[rank].append(client)
        heapq.heapreplace(loads, (load + costs[client], rank))
    return jobs


class LocalExecutor:
    """The clients' states lie beside the checkpoint on rank 0's disk, and are carried to other machines for a job."""

    def __init__(self, workers: Workers, store: Store) -> None:
        self._workers, self._store, self._files = workers, store, StateFiles(store.folder)
        self._new_states: dict[int, str | None] = {}  # by client, the versions that the last jobs left
        workers.run(Worker.keep_states_in, store.folder)

    def run(self, model: GlobalModel, jobs: Sequence[Job]) -> Uploads:
        workers, team = self._workers, self._workers.team
        workers.send(model)
        by_client = {job.client: replace(job, state=self._state_of(job.client)) for job in jobs}
        costs = {job.client: self._cost_of(job) for job in jobs}
        by_rank = [[by_client[client] for client in clients] for clients in place(costs, team.size)]
        elsewhere = [(rank, job) for rank, own in enumerate(by_rank) if not team.is_on_first_node(rank) for job in own]
        for rank, job in elsewhere:
            if job.state:
                workers.run(Worker.carry_state, job.client, job.state, 0, rank)
        parts = workers.run(Worker.run_jobs, by_rank)
        uploads = sorted((upload for part in parts for upload in part.uploads), key=lambda upload: upload.client)
        totals = workers.run(Worker.reduce, {key: form for part in parts for key, form in part.forms.items()})[0]
        self._new_states = {
            upload.client: version_after(by_client[upload.client].id) if upload.has_state else None
            for upload in uploads
            if upload.accepted and upload.has_state is not None
        }
        for rank, job in elsewhere:
            if version := self._new_states.get(job.client):
                workers.run(Worker.carry_state, job.client, version, rank, 0)
        return Uploads(uploads, totals, sum(part.seconds for part in parts) / len(parts))

    def commit(self) -> None:
        for client, version in self._new_states.items():
            self._store.commit(f"client-{client}", version and self._files.path(client, version).name)
        self._new_states = {}

    def take_exported(self, client: int) -> dict[str, Tensor]:
        """After export jobs: the tensors of the client's own model that are not the global model's."""
        if (version := self._new_states.pop(client, None)) is None:
            return {}
        tensors = self._files.load(client, version)[EXPORTED]
        self._files.path(client, version).unlink()
        return tensors

    def _state_of(self, client: int) -> str | None:
        file_name = self._store.index.get(f"client-{client}")
        return file_name and version_in(file_name)

    def _cost_of(self, job: Job) -> float:
        plan = self._workers.own.plan
        if job.kind == "train":
            return (replace(plan, local_steps=job.local_steps) if job.local_steps else plan).cost_of(
                plan.clients[job.client]
            )
        if job.kind == "evaluate":
            return sum(plan.held_out[job.client].values())
        return plan.sizes[job.client]
