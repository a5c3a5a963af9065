"""A site in a process of its own, which answers the server's requests."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fl_common.errors import UserError
from fl_common.files import save_tensors
from fl_common.isolation import CPU, do_nothing, own_randomness
from fl_lightning.core.messages import Gram, Job, Upload
from fl_lightning.core.method import Method, client_copies, stored_arguments
from fl_lightning.core.plan import Plan
from fl_lightning.core.stacking import arranged, refuse_simulation, stacked
from fl_lightning.data.client_data import SiteData, read_site, with_training_sample
from fl_lightning.data.data_fingerprints import sample_fingerprint
from fl_lightning.executors.local.hardware import Hardware
from fl_lightning.executors.local.launch import launched
from fl_lightning.executors.remote import wire
from fl_lightning.executors.remote.remote_sites import stand_in
from fl_lightning.executors.remote.wire import Link, SiteFailure
from fl_lightning.executors.sums import Sums
from fl_lightning.site import preparation, site_setup
from fl_lightning.site.choice import check_module
from fl_lightning.site.features import Features
from fl_lightning.site.notices import gathering_notices
from fl_lightning.site.own_evaluation import check_uses_no_stale_weights
from fl_lightning.site.site import Host, Site
from fl_lightning.site.solo_trainer import without_lightnings_advice
from fl_lightning.site.state_files import EXPORTED, StateFiles, version_after, version_in

OWN_MODEL = "own_model.safetensors"  # the tensors of the site's model that are not the global model's


def serve_site(
    link: Link,
    module: LightningModule,
    data: Any,
    folder: Path,
    methods: Iterable[Method] = (),
    *,
    collate_fn: Callable[..., Any] | None = None,
    accelerator: str = "auto",
) -> None:
    """Be one client of a run, until the server closes the link. The client's state stays in `folder`."""
    check_module(module)
    with ExitStack() as stack:
        team = stack.enter_context(launched(Hardware.choose(accelerator, 1, 1, 1, "32-true", "auto"), do_nothing))
        stack.enter_context(without_lightnings_advice())
        stack.enter_context(preparation.borrowed(module))
        process = _SiteProcess(
            module, data, StateFiles(folder, durable=True), stacked(methods), collate_fn, team.device
        )
        answers: dict[str, Callable[..., Any]] = {
            "describe": process.describe,
            "prepare": process.prepare,
            "site tensors": process.take_site_tensors,
            "job": process.do_job,
        }
        while True:
            try:
                request = wire.receive(link)
            except EOFError:
                return
            try:
                answer = answers[request.pop("kind")](**request)
            except Exception as error:
                answer = SiteFailure(str(error), isinstance(error, UserError))
            wire.send(link, answer)


class _SiteProcess:
    _data: SiteData
    _site: Site

    def __init__(
        self,
        module: LightningModule,
        given: Any,
        files: StateFiles,
        methods: list[Method],
        collate: Callable[..., Any] | None,
        device: torch.device,
    ) -> None:
        self._module, self._given, self._files, self._methods = module, given, files, methods
        self._collate, self._device = collate, device

    def describe(self, settings: Plan, share: float, client: int, name: str) -> dict[str, Any]:
        reading = site_setup.reading_for(self._module, replace(settings, collate=self._collate))
        data = read_site(self._given, client, name, reading)
        self._data = data = with_training_sample(data, share)
        fingerprint = sample_fingerprint([data.train, *data.held_out.values()])
        return {"info": data.describe(), "held_out": data.held_out_sizes, "fingerprint": fingerprint}

    def prepare(
        self, plan: Plan, methods: Mapping[str, Any], findings: preparation.Findings | None, blank_batch: Any = None
    ) -> dict[str, Any]:
        data, module = self._data, self._module
        if (own := {method.name: stored_arguments(method) for method in self._methods}) != methods:
            raise UserError(f"Site {data.name} has the methods {own}, and the server has {methods}.")
        plan = arranged(replace(plan, collate=self._collate), self._methods, refuse_simulation)
        examples = data.train or stand_in(blank_batch, plan.batch_size, list(data.held_out.values()))
        trial, copies = preparation.trial_data(plan, examples, {}), client_copies(self._methods)
        module.prepare_data()
        with gathering_notices():  # local training will give them again
            setup = site_setup.set_up(module, plan, self._device, trial)
            prepared = preparation.prepare(module, plan, self._device, [examples], copies, setup, trial, findings)
        working = prepared.working
        if plan.held_out and data.held_out and plan.rounds:
            check_uses_no_stale_weights(prepared, next(iter(data.held_out.values())))
        self._site = Site(data, Host(prepared, copies, Features(working, [data.train], None), self._files))
        with working.lent():
            hashes = site_setup.untrained_hashes(working, setup, data.train) if setup.unbuilt and data.train else {}
        if findings:
            return {"hashes": hashes}
        with own_randomness(0):
            blanks = {"blank_batch": _blank(examples.batch([0, -1], CPU)), "blank_example": _blank(working.example)}
        return {"findings": prepared.findings(), "hashes": hashes, **blanks}

    def take_site_tensors(self, names: list[str]) -> None:
        self._site.host.prepared.setup.site_tensors = names

    def do_job(self, job: Job, checkpointed: str | None, **news: Any) -> Upload:
        host, files = self._site.host, self._files
        working = host.prepared.working
        if "weights" in news:
            working.start.weights.copy_(news["weights"])
            working.start.statistics.copy_(news["statistics"])
        if "extras" in news:
            news["extras"].apply_to(working)
        for file in files.folder.glob("client-*.safetensors"):
            if version_in(file.name) not in (job.state, checkpointed):
                file.unlink()
        if (job.embedded or working.trains_head_only) and not host.prepared.needs_own_features(self._data.train):
            with working.lent():
                host.features.compute_alone()
        with working.lent():
            upload = self._site.handle(job)
        if job.kind == "export":
            tensors = files.load(job.client, version_after(job.id))[EXPORTED] if upload.has_state else {}
            save_tensors(files.folder / OWN_MODEL, tensors, format="pt")
        return _without_rows(upload, self._device)


def _without_rows(upload: Upload, device: torch.device) -> Upload:
    """The rows of a `Gram` are the samples' own features, so only their product leaves the site."""
    for reply in upload.replies.values():
        for name, value in reply.summed.items():
            if isinstance(value, Gram):
                sums = Sums(1, device)
                upload.accepted &= sums.add({("", name): (value, 1.0)})
                sums.flush()
                reply.summed[name] = Gram(value.rows[:0], sums.totals().get(("", name)))
    return upload


def _blank(batch: Any) -> Any:
    """A batch of the same form that shows nothing of the samples; None if it holds objects of other kinds."""
    try:
        return _blanked(batch)
    except TypeError:
        return None


def _blanked(value: Any) -> Any:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        return torch.zeros_like(value)
    if isinstance(value, Mapping):
        return {key: _blanked(member) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_blanked, value))
    if value is None or type(value) in (bool, int, float, str):
        return value and type(value)()
    raise TypeError
