"""The executor whose sites keep their data and their states to themselves."""

import logging
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fl_lightning.core.global_model import GlobalModel
from fl_lightning.core.messages import Job, Upload, Uploads
from fl_lightning.core.method import Method
from fl_lightning.executors.collecting import Collector
from fl_lightning.executors.remote.asking import Step
from fl_lightning.executors.remote.checks import ReplyForms, check_upload
from fl_lightning.executors.remote.remote_sites import RemoteSites
from fl_lightning.executors.remote.requests import Work
from fl_lightning.server.store import Store
from fl_lightning.site.state_files import version_after

log = logging.getLogger("fl_lightning")
# Keys in the store.
RUN_ID = "run-id"  # under which the sites keep this run's states apart from other runs'
STATE_VERSIONS = "state-versions"  # for each client, which version of its state counts
MISSED_JOBS = "missed-jobs"


class RemoteExecutor:
    def __init__(self, sites: RemoteSites, methods: Sequence[Method], store: Store) -> None:
        self._sites, self._methods, self._store = sites, methods, store
        if RUN_ID not in store.index:
            store.put(RUN_ID, 0, secrets.token_hex(16))
        self._run_id: str = store.get(RUN_ID)
        self._states: dict[int, str | None] = store.get_checkpointed(STATE_VERSIONS) or {}
        self._new_states: dict[int, str | None] = {}
        self._missed: dict[int, dict[str, Any]] = store.get_checkpointed(MISSED_JOBS) or {}  # by the job's id
        self._round = 0

    @property
    def missing(self) -> list[dict[str, Any]]:
        """The jobs that the run went on without, each by its site, round and kind."""
        return list(self._missed.values())

    def run(self, model: GlobalModel, jobs: Sequence[Job]) -> Uploads:
        began, uploads, self._new_states = time.perf_counter(), dict[int, Upload](), {}
        sites, attempt = self._sites, secrets.token_hex(16)
        by_client = {job.client: replace(job, state=self._states.get(job.client)) for job in jobs}
        checkpointed = self._store.get_checkpointed(STATE_VERSIONS) or {}
        steps = {
            client: Step(
                partial(self._with_news, Work(self._run_id, attempt, job, checkpointed.get(client)), model),
                Upload,
                partial(check_upload, job=job, working=model.working, methods=self._methods),
            )
            for client, job in sorted(by_client.items())
        }
        self._round = jobs[0].round if jobs else self._round
        occasion = f"in round {self._round}" if self._round else "before round 1"
        # A method that surveys counts on every answer, as one that fits the pooled data's model does.
        needed = None if any(job.kind == "survey" for job in jobs) else sites.quorum
        collector, forms = Collector(self._methods, len(jobs), model.working.device), ReplyForms()
        for client, sent in sites.caller.ask(steps, occasion, sites.deadline, needed):
            job = by_client[client]
            forms.check(sites.names[client], sent)
            uploads[client] = upload = collector.add(job, sent)
            sites.caller.model_versions[client] = model.version
            if upload.accepted and upload.has_state is not None:
                self._new_states[client] = version_after(job.id) if upload.has_state else None
        self._note_missing(jobs, [job for job in jobs if job.client not in uploads], occasion)
        collector.sums.flush()
        in_order = [uploads[client] for client in sorted(uploads)]
        return Uploads(in_order, collector.sums.totals(), time.perf_counter() - began)

    def _with_news(self, work: Work, model: GlobalModel) -> Work:
        """With the parts of the model that the site is not known to have."""
        version, start = self._sites.caller.model_versions.get(work.job.client), model.working.start
        if version is None or model.shared_version > version:
            work = replace(work, weights=start.weights, statistics=start.statistics)
        if version is None or model.extras_version > version:
            work = replace(work, extras=model.extras_since(version))
        return work

    def _note_missing(self, jobs: Sequence[Job], missed: Sequence[Job], occasion: str) -> None:
        names, ids = self._sites.names, {job.id for job in jobs}
        noted = {own: entry for own, entry in self._missed.items() if own not in ids}  # a resumed run repeats jobs
        noted |= {job.id: {"site": names[job.client], "round": job.round, "job": job.kind} for job in missed}
        if missed:
            absent = ", ".join(names[job.client] for job in missed)
            log.warning(f"Going on {occasion} without {absent}, who did not {missed[0].kind} in time.")
        if noted != self._missed:
            self._missed = noted
            self._store.put(MISSED_JOBS, self._round, noted)

    def commit(self) -> None:
        if self._new_states:
            self._states |= self._new_states
            self._store.put(STATE_VERSIONS, self._round, self._states)
        self._new_states = {}
