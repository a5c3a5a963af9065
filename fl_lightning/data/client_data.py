"""Clients in the forms that users have them, and the one form that the run works with."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from fl_common.errors import UserError, check_range
from fl_common.isolation import derive_seed, do_nothing
from fl_common.limits import check_clients
from fl_common.training_data import spread
from fl_lightning.core.plan import ClientInfo
from fl_lightning.data import datamodules
from fl_lightning.data.several_loaders import read_loaders
from fl_lightning.data.shard import Shard

SPLITS = ("val", "test")
EXAMPLE_CLIENTS = 10
MOST_LABEL_COUNTS = 1e8


@dataclass(frozen=True)
class ClientData:
    """One client's training data, with the held-out data on which that client is scored.

    Each part is a map-style Dataset, a DataLoader, or several loaders in the forms that Lightning takes.

    Args:
        train: The training data.
        val: The validation data, which is scored as `clients/val/...`.
        test: The test data, which is scored as `clients/test/...`.
        weight: The client's weight in the mean, in place of its number of training samples. Give it to all clients or
            to none.
    """

    train: Any
    val: Any = None
    test: Any = None
    weight: float | None = None


@dataclass(frozen=True)
class Reading:
    """What it takes to read a client's data."""

    seed: int = 0
    collate: Callable[..., Any] | None = None  # for the datasets that come without a loader
    trainer: Callable[[], Any] = do_nothing  # gives what a DataModule finds as `self.trainer`


@dataclass(frozen=True)
class SiteData:
    """One client's data, as its site holds it."""

    name: str
    train: Shard
    held_out: Mapping[str, Shard]  # that it is scored on, by split
    validation: Shard | None = None  # for local training; a private run has this though it scores nothing
    weight: float | None = None

    def describe(self) -> ClientInfo:
        return replace(self.train.describe(), weight=self.weight, can_validate=self.validation is not None)

    @property
    def held_out_sizes(self) -> dict[str, int]:
        return {split: len(shard) for split, shard in self.held_out.items()}


@dataclass(frozen=True)
class Clients:
    """The data of the clients that a process holds: in a simulation, all of them."""

    names: list[str]
    train: list[Shard]  # one for each client; or, once they are pooled, one for all
    held_out: dict[int, dict[str, Shard]]  # by client, for those that have any, and by split
    validation: dict[int, Shard] = field(default_factory=dict)
    weights: dict[int, float] = field(default_factory=dict)

    def __getitem__(self, client: int) -> SiteData:
        train = self.train[client if len(self.train) == len(self.names) else 0]
        return SiteData(
            self.names[client],
            train,
            self.held_out.get(client, {}),
            self.validation.get(client),
            self.weights.get(client),
        )

    def describe(self) -> list[ClientInfo]:
        return [self[client].describe() for client in range(len(self.train))]

    def largest(self) -> list[Shard]:
        return heapq.nlargest(EXAMPLE_CLIENTS, filter(len, self.train), key=len)

    def label_counts(self) -> np.ndarray | None:
        """Clients by classes, where the labels are known without reading the samples."""
        labels = [shard.known_labels() for shard in self.train]
        known = [part for part in labels if part is not None]
        if len(known) < len(labels) or (joined := torch.cat(known)).min() < 0:
            return None
        classes = int(joined.max()) + 1
        if classes * len(known) > MOST_LABEL_COUNTS:
            return None
        return np.stack([np.bincount(part, minlength=classes) for part in known])

    @property
    def all_shards(self) -> list[Shard]:
        return [*self.train, *all_shards(self.held_out)]

    def holds_samples_of(self, other: Shard) -> bool:
        own = [member for shard in self.train for member in shard.members]
        for member in other.members:
            rows = [shard.indices for shard in own if shard.source is member.source]
            if rows and np.isin(member.indices, np.concatenate(rows)).any():
                return True
        return False


def read_clients(clients: Any, reading: Reading) -> Clients:
    if isinstance(clients, Dataset | str) or not isinstance(clients, Sequence | Mapping):
        raise UserError(
            "clients must be a list with one dataset for each client, or a dict of them; see fl_lightning.partition."
        )
    check_clients(len(clients))
    given = clients if isinstance(clients, Mapping) else dict(enumerate(clients))
    found = Clients([str(name) for name in given], [], {})
    if len(set(found.names)) < len(given):
        raise UserError("Two clients have the same name once it is written as a string, as 1 and '1' do. Rename one.")
    for client, (name, data) in enumerate(zip(found.names, given.values(), strict=True)):
        site = read_site(data, client, name, reading)
        found.train.append(site.train)
        if site.held_out:
            found.held_out[client] = dict(site.held_out)
        if site.validation:
            found.validation[client] = site.validation
        if site.weight is not None:
            found.weights[client] = site.weight
    for shard in found.all_shards:
        shard.searched = found.train[0].searched
    return found


def read_site(data: Any, client: int, name: str, reading: Reading) -> SiteData:
    parts = _parts_of(data, f"Client {name}", derive_seed(reading.seed, client, "data"), reading)
    train, held_out = read_loaders(parts.train, f"Client {name}'s data", reading.collate, training=True), {}
    if len(train) and train.loader is not None and not train.batches_an_epoch(1):
        raise UserError(
            f"Client {name} would never train: its loader makes no batch of its {len(train)} samples. "
            "Turn drop_last off, or lower the batch size."
        )
    for split in SPLITS:
        part, label = getattr(parts, split), f"Client {name}'s {split} data"
        if part is not None and len(shard := read_loaders(part, label, reading.collate, training=False)):
            held_out[split] = check_scorable(shard, label)
    if parts.weight is not None:
        check_range(f"Client {name}'s weight", parts.weight, exclusive=True)
    if datamodules.is_datamodule(data):
        datamodules.mark([train, *held_out.values()], data)
    weight = parts.weight or datamodules.aggregation_weight(train)
    return SiteData(name, train, held_out, held_out.get("val"), weight and float(weight))


def with_training_sample(site: SiteData, share: float) -> SiteData:
    """The client is also scored on a fixed share of its training data, as the split "train"."""
    train = site.train
    if not (share and len(train)):
        return site
    sample = train.part(sorted(spread(len(train), max(1, round(share * len(train))))))
    return replace(site, held_out={**site.held_out, "train": sample})


def with_training_samples(clients: Clients, share: float) -> Clients:
    if not share:
        return clients
    sites = (with_training_sample(clients[client], share) for client in range(len(clients.names)))
    return replace(
        clients, held_out={client: dict(site.held_out) for client, site in enumerate(sites) if site.held_out}
    )


def read_server_sets(val: Any, test: Any, reading: Reading, clients: Any = ()) -> dict[str, Shard]:
    """A DataModule that is also one of the `clients` is set up under that client's seed, so that it splits alike."""
    listed = (
        list(clients.values()) if isinstance(clients, Mapping) else clients if isinstance(clients, list | tuple) else []
    )
    found = {}
    for split, given, name in (("val", val, "The validation data"), ("test", test, "The test data")):
        if given is None:
            continue
        is_datamodule = datamodules.is_datamodule(given)
        owner = next((client for client, data in enumerate(listed) if data is given), "server")
        seed = derive_seed(reading.seed, owner, "data")
        data = datamodules.server_loaders(given, split, seed, reading.trainer()) if is_datamodule else given
        found[split] = check_scorable(read_loaders(data, name, reading.collate, training=False), name)
        if is_datamodule:
            datamodules.mark([found[split]], given)
    return found


def all_shards(held_out: Mapping[int, Mapping[str, Shard]]) -> list[Shard]:
    return [shard for own in held_out.values() for shard in own.values()]


def check_scorable(shard: Shard, name: str) -> Shard:
    if not shard.batches_an_epoch(1):
        cure = "Turn drop_last off." if len(shard) else "Pass None to train without it."
        raise UserError(f"{name} {'makes no batch' if len(shard) else 'is empty'}. {cure}")
    return shard


def _parts_of(data: Any, name: str, seed: int, reading: Reading) -> ClientData:
    if isinstance(data, ClientData):
        if datamodules.is_datamodule(data.train):
            raise UserError(
                f"{name} has a LightningDataModule inside ClientData. Give the DataModule in place of the ClientData."
            )
        return data
    if datamodules.is_datamodule(data):
        return ClientData(*datamodules.client_loaders(data, f"{name}'s {type(data).__name__}", seed, reading.trainer()))
    if type(data) in (tuple, list, dict):
        members = data.values() if isinstance(data, dict) else data[:1]
        if any(isinstance(member, Dataset | DataLoader) for member in members):
            raise UserError(
                f"{name} is a {type(data).__name__} of datasets. Say which is for training and which for evaluation, "
                "as ClientData(train, val=..., test=...)."
            )
    return ClientData(data)


def position_of(client: str | int, names: Sequence[str]) -> int:
    """A number is a position, unless the clients' names are numbers."""
    if not isinstance(client, str) and not any(map(str.isdecimal, names)) and client in range(len(names)):
        return int(client)
    if str(client) not in names:
        shown = ", ".join(names[:10]) + ", ..." * (len(names) > 10)
        raise UserError(f"There is no client {client!r}. The {len(names):,} clients are {shown}.")
    return names.index(str(client))
