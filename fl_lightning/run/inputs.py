"""From what `fit` was given to a plan, and to the data that this process holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fl_common.errors import UserError
from fl_lightning.core.method import Method
from fl_lightning.core.plan import ClientInfo, Plan
from fl_lightning.core.stacking import arranged, refuse_simulation
from fl_lightning.data.client_data import Clients, read_clients, read_server_sets, with_training_samples
from fl_lightning.data.datamodules import is_datamodule
from fl_lightning.data.shard import Shard
from fl_lightning.executors.remote.agreement import Agreement
from fl_lightning.executors.remote.remote_sites import RemoteSites
from fl_lightning.site.site_setup import reading_for


@dataclass
class Inputs:
    """The plan and the clients are there twice: as they were asked for, and as the methods have arranged them."""

    asked: Plan
    plan: Plan
    asked_clients: Clients
    clients: Clients  # without any data, where the sites are remote
    server_sets: Mapping[str, Shard]
    remote: RemoteSites | None = None


def read_inputs(
    module: Any,
    settings: Plan,
    methods: Sequence[Method],
    clients: Any,
    val: Any,
    test: Any,
    eval_train_fraction: float,
) -> Inputs:
    """`settings` is a plan that has no clients yet."""
    reading = reading_for(module, settings)
    server_sets = read_server_sets(val, test, reading, clients)
    settings = replace(settings, server_sets={split: len(shard) for split, shard in server_sets.items()})
    data = with_training_samples(read_clients(clients, reading), eval_train_fraction)
    held_out = {client: data[client].held_out_sizes for client in data.held_out}
    asked = _with_clients(settings, data.names, data.describe(), held_out)
    inputs = Inputs(asked, asked, data, data, server_sets)

    def simulate(method: Method, plan: Plan) -> Plan:
        inputs.clients = method.simulate(plan, inputs.clients)
        return replace(plan, clients=inputs.clients.describe())

    inputs.plan = arranged(asked, methods, simulate)
    if not inputs.plan.held_out:
        inputs.clients = replace(inputs.clients, held_out={})
    of_datamodules = [split for split, given in (("val", val), ("test", test)) if is_datamodule(given)]
    _check_server_sets_are_unseen(inputs, of_datamodules)
    return inputs


def ask_for_inputs(
    module: Any, agreement: Agreement, sites: RemoteSites, val: Any, test: Any, device: torch.device
) -> Inputs:
    """Where the sites keep their data. It waits until all of them have joined."""
    server_sets = read_server_sets(val, test, reading_for(module, agreement.settings))
    settings = replace(agreement.settings, server_sets={split: len(shard) for split, shard in server_sets.items()})
    asked, nobody = (
        _with_clients(settings, sites.names, *sites.describe(agreement, device)),
        Clients(sites.names, [], {}),
    )
    return Inputs(asked, arranged(asked, agreement.methods, refuse_simulation), nobody, nobody, server_sets, sites)


def _with_clients(
    settings: Plan, names: Sequence[str], infos: Sequence[ClientInfo], held_out: Mapping[int, Mapping[str, int]]
) -> Plan:
    if not any(info.samples for info in infos):
        raise UserError("No client has any data.")
    if (cohort := settings.clients_per_round or len(infos)) > len(infos):
        raise UserError(f"clients_per_round is {cohort}, but there are only {len(infos)} clients.")
    return replace(settings, clients=infos, clients_per_round=cohort, names=names, held_out=held_out)


def _check_server_sets_are_unseen(inputs: Inputs, of_datamodules: Sequence[str]) -> None:
    private = inputs.plan.publication.private_method
    for split, shard in inputs.server_sets.items():
        if private and inputs.clients.holds_samples_of(shard):
            raise UserError(
                f"The {split} data holds samples that clients train on, and the privacy guarantee of {private} would "
                f"not cover scores on them. Give public data as {split}=, or none."
            )
        if split in of_datamodules and any(_overlaps(shard, own) for own in inputs.clients.train):
            raise UserError(
                f"The {split} DataModule holds samples that clients train on. Each DataModule is set up under a "
                "different seed, so give a random split a generator with a fixed seed. To score on such samples on "
                f"purpose, give {split}= a DataLoader."
            )


def _overlaps(servers: Shard, clients: Shard) -> bool:
    """Whether DataModules of one class have taken the same rows of what looks like one dataset."""
    if type(clients.datamodule) is not type(servers.datamodule) or len(clients.source) != len(servers.source):
        return False
    if not np.isin(servers.indices, clients.indices).any():
        return False
    first, second = (replace(own, indices=np.arange(len(own.source))).trial_hash() for own in (servers, clients))
    return first == second
