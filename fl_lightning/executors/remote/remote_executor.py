"""The executor whose sites keep their data and their states to themselves."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fl_lightning.core.global_model import GlobalModel
from fl_lightning.core.messages import Job, Uploads
from fl_lightning.core.method import Method
from fl_lightning.executors.collecting import Collector
from fl_lightning.executors.remote.remote_sites import RemoteSites
from fl_lightning.server.store import Store
from fl_lightning.site.state_files import version_after

STATE_VERSIONS = "state-versions"  # in the store: for each client, which version of its state counts


class RemoteExecutor:
    def __init__(self, sites: RemoteSites, methods: Sequence[Method], store: Store) -> None:
        self._sites, self._methods, self._store = sites, methods, store
        self._states: dict[int, str | None] = store.get_checkpointed(STATE_VERSIONS) or {}
        self._new_states: dict[int, str | None] = {}
        self._model_versions: dict[int, int] = {}  # that the sites have
        self._round = 0

    def run(self, model: GlobalModel, jobs: Sequence[Job]) -> Uploads:
        began, uploads, self._new_states = time.perf_counter(), [], {}
        by_client = {job.client: replace(job, state=self._states.get(job.client)) for job in jobs}
        checkpointed = self._store.get_checkpointed(STATE_VERSIONS) or {}
        requests = {
            client: {"kind": "job", "job": job, "checkpointed": checkpointed.get(client)} | self._news(client, model)
            for client, job in sorted(by_client.items())
        }
        collector = Collector(self._methods, len(jobs), model.working.device)
        for client, sent in self._sites.ask(requests):
            job = by_client[client]
            uploads.append(upload := collector.add(job, replace(sent, client=client)))
            self._model_versions[client], self._round = model.version, job.round
            if upload.accepted and upload.has_state is not None:
                self._new_states[client] = version_after(job.id) if upload.has_state else None
        collector.sums.flush()
        return Uploads(uploads, collector.sums.totals(), time.perf_counter() - began)

    def _news(self, client: int, model: GlobalModel) -> dict[str, Any]:
        """The parts of the model that the site does not have yet."""
        version, start, news = self._model_versions.get(client), model.working.start, dict[str, Any]()
        if version is None or model.shared_version > version:
            news |= {"weights": start.weights, "statistics": start.statistics}
        if version is None or model.extras_version > version:
            news["extras"] = model.extras_since(version)
        return news

    def commit(self) -> None:
        if self._new_states:
            self._states |= self._new_states
            self._store.put(STATE_VERSIONS, self._round, self._states)
        self._new_states = {}
