"""The sites as the coordinator sees them, and what it asks them before round 1."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import NoneType
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device

from fl_common.errors import UserError, check_count, check_range
from fl_common.steps import copy_of
from fl_lightning.core.plan import ClientInfo, Plan
from fl_lightning.data.shard import Shard
from fl_lightning.executors.local.worker import Worker
from fl_lightning.executors.remote.agreement import (
    Agreement,
    census_of,
    other_machine_message,
    side_by_side,
    terms_for,
    this_machine,
)
from fl_lightning.executors.remote.asking import Caller, SiteFailure, Step
from fl_lightning.executors.remote.checks import check_description, check_findings, require
from fl_lightning.executors.remote.disclosure import check_may_leave
from fl_lightning.executors.remote.links import Links
from fl_lightning.executors.remote.requests import (
    Describe,
    Description,
    Finish,
    Introduce,
    Introduction,
    KeepTensors,
    Preparation,
    Prepare,
)
from fl_lightning.executors.remote.wire import Malformed
from fl_lightning.site.site_setup import names_that_differ

log = logging.getLogger("fl_lightning")
DEADLINE_SECONDS = 600
FAREWELL_SECONDS = 20


class RemoteSites:
    """Takes the place of `fit`'s clients. At the other end of each link, `serve_site` runs.

    Args:
        names: Of the sites, in the order of the experiment's clients.
        links: Whoever makes the connections attaches them to this, before or during the run.
        deadline: The seconds after which a site that has not answered is asked again.
        quorum: At the deadline, go on if so many sites have answered. By default the run waits for all.
    """

    def __init__(
        self, names: Sequence[str], links: Links, *, deadline: float = DEADLINE_SECONDS, quorum: int | None = None
    ) -> None:
        check_range("deadline", deadline, exclusive=True)
        if quorum is not None:
            check_count("quorum", quorum)
            check_range("quorum", quorum, 1, len(names))
        self.names, self.deadline, self.quorum = list(names), deadline, quorum
        self.caller = Caller(names, links)
        self.fingerprints: dict[str, str] = {}
        self._descriptions: dict[int, Description] = {}

    def introduce(self, described: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        """What each site says that the model takes."""
        steps = {
            client: Step(partial(Introduce, terms_for(name, described)), Introduction)
            for client, name in enumerate(self.names)
        }
        answers = dict(self.caller.ask(steps, "before round 1", self.deadline))
        return {name: answers[client].inputs for client, name in enumerate(self.names)}

    def describe(
        self, agreement: Agreement, device: torch.device
    ) -> tuple[list[ClientInfo], dict[int, dict[str, int]]]:
        """Each site's training data, and the sizes of the held-out data of those that have any."""
        if self.quorum and (method := next((own for own in agreement.methods if own.uploads_per_step), None)):
            raise UserError(
                f"{type(method).__name__} is asynchronous, and needs an answer from every site that it asks. Leave "
                "out --quorum."
            )
        machine = this_machine(device)
        steps = {
            client: Step(
                partial(Describe, terms_for(name, agreement.terms), dict(agreement.code), machine),
                Description,
                partial(self._check_description, client, machine),
            )
            for client, name in enumerate(self.names)
        }
        answers: dict[int, Description] = self.caller.greet(steps, self.deadline)
        digest = hashlib.sha256(repr([answer.fingerprint for answer in answers.values()]).encode())
        self.fingerprints = {"the training samples": digest.hexdigest()[:16]}
        held_out = {client: answer.held_out for client, answer in answers.items() if answer.held_out}
        return [answer.info for answer in answers.values()], held_out

    def _check_description(self, client: int, machine: Mapping[str, str], description: Description) -> None:
        check_description(description)
        if self._descriptions.setdefault(client, description) != description:
            raise SiteFailure(
                f"{self.names[client]} has reconnected with data that differs from what it began with. Restore its "
                "data, and start it again."
            )
        if message := other_machine_message(machine, description.machine, self.names[client]):
            log.warning(message)

    def prepare(self, worker: Worker, asked: Plan) -> None:
        """The largest site tries the module on its data. The others, and the server's worker, take its findings."""
        if self.quorum and worker.plan.masks_uploads:
            raise UserError("Under SecureAggregation the masks cancel only if every site answers. Leave out --quorum.")
        keys = [own.masking_key for _, own in sorted(self._descriptions.items()) if own.masking_key]
        question, largest = Prepare(census_of(asked), masking_keys=keys), int(np.argmax(asked.sizes))
        step = Step(lambda: question, Preparation, lambda answer: require(answer.findings, "it has no findings"))
        answers: dict[int, Preparation] = self.caller.greet({largest: step}, self.deadline)
        found, own_sets = answers[largest], list(worker.server_sets.values())
        assert found.findings is not None
        worker.example_data = [stand_in(found.blank_batch, asked.batch_size, own_sets)]
        worker.set_up()
        try:
            check_findings(found.findings, worker.module)
        except Malformed as error:
            raise SiteFailure(f"Before round 1, {self.names[largest]}'s answer is refused: {error}.") from None
        worker.prepare(found.findings)
        step = Step(partial(replace, question, findings=found.findings, blank_batch=found.blank_batch), Preparation)
        answers |= self.caller.greet(
            {client: step for client, _ in enumerate(self.names) if client != largest}, self.deadline
        )
        optimiser = worker.host.prepared.optimiser_settings
        # These schedulers have set the momentum already, by the number of steps that each site will take.
        is_cycled = any(name in optimiser["scheduler"] for name in ("OneCycleLR", "CyclicLR"))
        ignored = dict.fromkeys(("betas", "momentum")) if is_cycled else {}
        for client, answer in answers.items():
            if difference := side_by_side(optimiser | ignored, answer.optimiser | ignored, self.names[client]):
                raise SiteFailure(f"The modules' optimisers differ: {difference}.")
        if hashes := [answer.hashes for answer in answers.values() if answer.hashes]:
            if any(not own.keys() == hashes[0].keys() <= set(worker.working.tensors.names) for own in hashes):
                raise SiteFailure(
                    "The module's setup builds different tensors at different sites. Give every site the same model."
                )
            check_may_leave(names := names_that_differ(hashes, worker.plan), worker.plan)
            worker.take_site_tensors(names)
            step = Step(partial(KeepTensors, names), NoneType)
            self.caller.greet({client: step for client, _ in enumerate(self.names)}, self.deadline)
        if found.blank_example is not None:
            worker.working.example = move_data_to_device(found.blank_example, worker.device)

    def finish(self) -> None:
        """Tell the sites that they may stop."""
        steps = {client: Step(Finish, NoneType) for client, _ in enumerate(self.names)}
        told = dict(self.caller.ask(steps, "at the end", min(self.deadline, FAREWELL_SECONDS), needed=0))
        if others := [name for client, name in enumerate(self.names) if client not in told]:
            log.warning(
                "These sites have not confirmed that the run has finished, and may need to be stopped by hand: "
                f"{', '.join(others)}."
            )


def stand_in(blank_batch: Any, samples: int, own_data: list[Shard]) -> Shard:
    """What a process without training data begins a fit on."""
    if blank_batch is not None:
        datamodule = next((shard.datamodule for shard in own_data if shard.datamodule is not None), None)
        return Shard(range(samples), np.arange(samples), lambda _: copy_of(blank_batch), datamodule=datamodule)
    if not own_data:
        raise UserError(
            "The clients' batches are custom objects, so the coordinator cannot build an example batch. Let the "
            "loaders give tensors in lists, tuples or dicts, and build the object in the module's steps."
        )
    return own_data[0]
