"""What a site in a process of its own does for each of the coordinator's questions."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule

from fl_common.files import save_tensors
from fl_common.isolation import CPU, own_randomness
from fl_lightning.core.messages import Upload
from fl_lightning.core.method import client_copies
from fl_lightning.core.plan import Plan
from fl_lightning.data.client_data import read_site, with_training_sample
from fl_lightning.data.data_fingerprints import sample_fingerprint
from fl_lightning.executors.masking import masked
from fl_lightning.executors.pairwise_masks import PairSecrets
from fl_lightning.executors.remote import disclosure, wire
from fl_lightning.executors.remote.admission import Admission
from fl_lightning.executors.remote.agreement import (
    Agreement,
    census_of,
    differing,
    other_machine_message,
    side_by_side,
    terms_for,
    this_machine,
)
from fl_lightning.executors.remote.checks import check_findings, require
from fl_lightning.executors.remote.masking_keys import Identity, MaskingKeys
from fl_lightning.executors.remote.remote_sites import stand_in
from fl_lightning.executors.remote.requests import (
    Describe,
    Description,
    Introduce,
    Introduction,
    KeepTensors,
    NotReady,
    Preparation,
    Prepare,
    Question,
    Refused,
    Work,
)
from fl_lightning.site import preparation, site_setup
from fl_lightning.site.evaluation_trials import check_evaluation
from fl_lightning.site.features import Features
from fl_lightning.site.notices import gathering_notices
from fl_lightning.site.site import Host, Site
from fl_lightning.site.state_files import EXPORTED, StateFiles, version_after, version_in

log = logging.getLogger("fl_lightning")
OWN_MODEL = "own_model.safetensors"  # the tensors of the site's model that are not the global model's


class SiteWork:
    _host: Host
    _admission: Admission
    _secrets: PairSecrets

    def __init__(
        self,
        name: str,
        module: LightningModule,
        data: Any,
        agreement: Agreement,
        folder: Path,
        inputs: Mapping[str, Any],
        device: torch.device,
        identity: Identity | None,
    ) -> None:
        self._module, self._agreement, self._folder, self._inputs = module, agreement, folder, inputs
        self._client, self._device = list(agreement.settings.names).index(name), device
        own = read_site(data, self._client, name, site_setup.reading_for(module, agreement.settings))
        self.data = own = with_training_sample(own, agreement.eval_train_fraction)
        fingerprint = sample_fingerprint([own.train, *own.held_out.values()])
        self._description = Description(own.describe(), own.held_out_sizes, fingerprint, this_machine(device))
        self._prepared_by: tuple[bytes, Preparation] | None = None  # the question, and the answer
        self._module_is_new, self._has_model = True, False
        self._noticed: set[str] = set()
        self._keys: MaskingKeys | None = None
        if self.plan_so_far().masks_uploads:
            self._keys = MaskingKeys(name, agreement.settings.names, identity, folder)
            self._description.masking_key = self._keys.signed

    def plan_so_far(self) -> Plan:
        """As if all the sites were like this one. The methods have arranged it, and may have made it private."""
        own, settings = self._description, self._agreement.settings
        alike = replace(settings, clients=[replace(own.info, samples=1)] * len(settings.names))
        alike = replace(alike, held_out=dict.fromkeys(range(len(settings.names)), own.held_out) if own.held_out else {})
        return self._agreement.plan_at(self._client, own.info, own.held_out, census_of(alike))

    def answer(self, question: Question) -> Any:
        match question:
            case Introduce():
                self._check_same(self._agreement.described, question.terms)
                return Introduction(dict(self._inputs))
            case Describe():
                return self._describe(question)
            case Prepare():
                return self._prepare_once(question)
            case KeepTensors() if self._prepared_by:
                names = self._host.prepared.working.tensors.names
                require(set(question.names) <= set(names), "it names an unknown tensor")
                disclosure.check_may_leave(question.names, self._host.prepared.working.plan)
                self._host.prepared.setup.site_tensors = question.names
                return None
            case Work() if self._prepared_by and (self._has_model or question.brings_the_model):
                return self._do(question)
        return NotReady()

    def _check_same(self, own: Mapping[str, str], coordinators: Mapping[str, str]) -> None:
        own = terms_for(self.data.name, own)
        if names := differing(own, coordinators):
            raise Refused("differs", side_by_side(own, coordinators, "the coordinator"), names)

    def _describe(self, question: Describe) -> Description:
        machine = self._description.machine
        self._check_same(self._agreement.terms, question.terms)
        if question.machine.get("Python") == machine["Python"]:
            self._check_same(self._agreement.code, question.code)
        log.info("Joined: the coordinator runs the same experiment.")
        if message := other_machine_message(machine, question.machine, "the coordinator"):
            log.warning(message)
        self._has_model = False
        return self._description

    def _prepare_once(self, question: Prepare) -> Preparation:
        """A resumed coordinator asks again, but a module cannot be set up twice."""
        asked = wire.encoded(question)
        if self._module_is_new:
            self._module_is_new = False
            self._prepared_by = asked, self._prepare(question)
        if self._prepared_by is None or self._prepared_by[0] != asked:
            raise Refused("prepared", "setting up has failed before, or the sites' sizes have changed. Join again")
        return self._prepared_by[1]

    def _prepare(self, question: Prepare) -> Preparation:
        data, module, own, findings = self.data, self._module, self._description, question.findings
        require(len(question.census.clients) == len(self._agreement.settings.names), "it counts other sites")
        if self._keys:
            self._secrets = self._keys.shared_with(question.masking_keys)
        plan = self._agreement.plan_at(self._client, own.info, own.held_out, question.census)
        examples = data.train or stand_in(question.blank_batch, plan.batch_size, list(data.held_out.values()))
        trial, copies = preparation.trial_data(plan, examples, {}), client_copies(self._agreement.methods)
        module.prepare_data()
        with gathering_notices():  # local training will give them again
            setup = site_setup.set_up(module, plan, self._device, trial)
            if findings:
                check_findings(findings, module)
            prepared = preparation.prepare(module, plan, self._device, [examples], copies, setup, trial, findings)
        working = prepared.working
        if plan.held_out and data.held_out:
            check_evaluation(prepared, copies, next(iter(data.held_out.values())))
        self._host = Host(prepared, copies, Features(working, [data.train], None), StateFiles(self._folder))
        self._admission = Admission(self._agreement, self._client, prepared)
        with working.lent():
            hashes = site_setup.untrained_hashes(working, setup, data.train) if setup.unbuilt and data.train else {}
        answer = Preparation(prepared.optimiser_settings, hashes)
        if findings is None:
            answer.findings = prepared.findings()
            answer.findings.probe["failure"] = "the error's text stays at the site"
            with own_randomness(0):
                answer.blank_batch = disclosure.blank(examples.batch([0, -1], CPU))
                answer.blank_example = disclosure.blank(working.example)
        return answer

    def _do(self, work: Work) -> Upload:
        job, working = work.job, self._host.prepared.working
        self._admission.admit(work)
        self._has_model = True
        files = StateFiles(self._folder / f"run-{work.run}", durable=True)
        if job.state and not (needed := files.path(self._client, job.state)).exists():
            raise Refused("no state", f"{needed} is missing. Restore it")
        self._admission.count(work)
        # The job says which state counts. One that an earlier job left is dropped unless the coordinator took it.
        for file in files.folder.glob("client-*.safetensors"):
            if version_in(file.name) not in (job.state, work.checkpointed):
                file.unlink()
        if (job.embedded or working.trains_head_only) and not self._host.prepared.needs_own_features(self.data.train):
            with working.lent():
                self._host.features.compute_alone()
        with working.lent():
            upload = Site(self.data, replace(self._host, files=files)).handle(job)
        if job.kind == "train":
            disclosure.check_no_rows_leave(upload, working.tensors)
            log.info(f"Round {job.round} of {working.plan.rounds}: trained, with a loss of {upload.loss:.4g}.")
        if job.kind == "export":
            tensors = files.load(job.client, version_after(job.id))[EXPORTED] if upload.has_state else {}
            save_tensors(files.folder / OWN_MODEL, tensors, durable=True, format="pt")
            log.info(f"The site's local tensors are in {files.folder / OWN_MODEL}.")
        if job.masking:
            if job.kind == "evaluate":  # nobody else learns them
                scores = ", ".join(f"{name} {own.value:.4g}" for name, own in upload.logged.items())
                log.info(f"The site's scores after round {job.round}: {scores}.")
            upload = masked(upload, job, working, self._secrets)
        for notice in upload.notices:
            if notice not in self._noticed:
                self._noticed.add(notice)
                log.warning(notice)
        return disclosure.as_it_may_leave(upload, working.plan, self._device)
