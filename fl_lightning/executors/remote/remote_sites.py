"""The server's side of its links to the sites, and what it asks them before round 1."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from lightning.fabric.utilities import move_data_to_device

from fl_common.errors import UserError
from fl_common.steps import copy_of
from fl_lightning.core.method import stored_arguments
from fl_lightning.core.plan import ClientInfo, Plan
from fl_lightning.data.shard import Shard
from fl_lightning.executors.local.worker import Worker
from fl_lightning.executors.remote import wire
from fl_lightning.executors.remote.wire import Link, SiteFailure
from fl_lightning.site.site_setup import names_that_differ


class RemoteSites:
    """Takes the place of `fit`'s clients. At the other end of each link, `serve_site` runs."""

    def __init__(self, links: Mapping[str, Link]) -> None:
        self.names, self._links = list(links), list(links.values())
        self.fingerprints: dict[str, str] = {}

    def ask(self, requests: Mapping[int, Mapping[str, Any]]) -> Iterator[tuple[int, Any]]:
        """The sites work at the same time. Their answers are read one by one, so only one is held."""
        for client, request in requests.items():
            wire.send(self._links[client], request)
        failures = []
        for client in requests:
            if isinstance(answer := wire.receive(self._links[client]), SiteFailure):
                failures.append(answer)
            else:
                yield client, answer
        if failures:
            raise failures[0].exception()

    def describe(
        self, settings: Plan, eval_train_fraction: float
    ) -> tuple[list[ClientInfo], dict[int, dict[str, int]]]:
        """Each site's training data, and the sizes of the held-out data of those that have any."""
        request = {"kind": "describe", "settings": replace(settings, collate=None), "share": eval_train_fraction}
        requests = {client: request | {"client": client, "name": name} for client, name in enumerate(self.names)}
        answers = dict(self.ask(requests))
        digest = hashlib.sha256(repr([answer["fingerprint"] for answer in answers.values()]).encode())
        self.fingerprints = {"the training samples": digest.hexdigest()[:16]}
        held_out = {client: answer["held_out"] for client, answer in answers.items() if answer["held_out"]}
        return [answer["info"] for answer in answers.values()], held_out

    def prepare(self, worker: Worker, asked: Plan) -> None:
        """The largest site tries the module on its data. The others, and the server's worker, take its findings."""
        anonymous = replace(asked, collate=None, names=[str(client) for client in range(len(self.names))])
        methods = {method.name: stored_arguments(method) for method in worker.methods}
        request = {"kind": "prepare", "plan": anonymous, "methods": methods, "findings": None}
        largest = int(np.argmax(asked.sizes))
        ((_, found),) = self.ask({largest: request})
        request |= {"findings": found["findings"], "blank_batch": found["blank_batch"]}
        others = dict(self.ask({client: request for client in range(len(self.names)) if client != largest}))
        own_sets = list(worker.server_sets.values())
        worker.example_data = [stand_in(found["blank_batch"], asked.batch_size, own_sets)]
        worker.set_up()
        worker.prepare(found["findings"])
        if hashes := [answer["hashes"] for answer in (found, *others.values()) if answer["hashes"]]:
            worker.take_site_tensors(names := names_that_differ(hashes, worker.plan))
            dict(self.ask({client: {"kind": "site tensors", "names": names} for client in range(len(self.names))}))
        if found["blank_example"] is not None:
            worker.working.example = move_data_to_device(found["blank_example"], worker.device)


def stand_in(blank_batch: Any, samples: int, own_data: list[Shard]) -> Shard:
    """What a process without training data begins a fit on."""
    if blank_batch is not None:
        datamodule = next((shard.datamodule for shard in own_data if shard.datamodule is not None), None)
        return Shard(range(samples), np.arange(samples), lambda _: copy_of(blank_batch), datamodule=datamodule)
    if not own_data:
        raise UserError("The clients' batches are objects that cannot be described. Give the server val= or test=.")
    return own_data[0]
