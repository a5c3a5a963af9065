"""Clients in the forms that users have them, and the one form that the run works with."""

import copy
import heapq
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from getpass import getuser
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch.utils.data import DataLoader, Dataset

from fl_common.errors import UserError
from fl_common.isolation import derive_seed, do_nothing, own_randomness, patched, seed_all
from fl_common.limits import check_clients
from fl_common.steps import TRANSFER_HOOKS, overrides
from fl_common.training_data import spread
from fl_lightning.data.data_fingerprints import fingerprint
from fl_lightning.data.shard import Shard

SPLITS = ("val", "test")
EXAMPLE_CLIENTS = 10
MOST_LABEL_COUNTS = 1e8
# What a DataModule may ask of its trainer while it is set up.
ALONE = SimpleNamespace(world_size=1, num_devices=1, num_nodes=1, global_rank=0, local_rank=0, is_global_zero=True)


@dataclass(frozen=True)
class ClientData:
    """One client's data. Each part is a map-style Dataset or a DataLoader; the client is scored on `val` and `test`."""

    train: Any
    val: Any = None
    test: Any = None


@dataclass(frozen=True)
class SiteData:
    """One client's data, as its site holds it."""

    name: str
    train: Shard
    held_out: Mapping[str, Shard]  # by split

    @property
    def held_out_sizes(self) -> dict[str, int]:
        return {split: len(shard) for split, shard in self.held_out.items()}


@dataclass(frozen=True)
class Clients:
    """The data of the clients that a process holds: in a simulation, all of them."""

    names: list[str]
    train: list[Shard]  # one for each client; or, once they are pooled, one for all
    held_out: dict[int, dict[str, Shard]]  # by client, for those that have any, and by split

    def __getitem__(self, client: int) -> SiteData:
        train = self.train[client if len(self.train) == len(self.names) else 0]
        return SiteData(self.names[client], train, self.held_out.get(client, {}))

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

    def holds_samples_of(self, other: Shard) -> bool:
        rows = [shard.indices for shard in self.train if shard.source is other.source]
        return bool(rows) and bool(np.isin(other.indices, np.concatenate(rows)).any())


def read_clients(clients: Any, collate: Callable[..., Any] | None, seed: int) -> Clients:
    if isinstance(clients, Dataset | str) or not isinstance(clients, Sequence | Mapping):
        raise UserError(
            "clients must be a list with one dataset for each client, or a dict of them; see fl_lightning.partition."
        )
    check_clients(len(clients))
    given = clients if isinstance(clients, Mapping) else dict(enumerate(clients))
    found = Clients([str(name) for name in given], [], {})
    if len(set(found.names)) < len(given):
        raise UserError("Two clients have names that read the same, as 1 and '1' do.")
    for client, (name, data) in enumerate(zip(found.names, given.values(), strict=True)):
        site = read_site(data, client, name, collate, seed)
        found.train.append(site.train)
        if site.held_out:
            found.held_out[client] = dict(site.held_out)
    return found


def read_site(data: Any, client: int, name: str, collate: Callable[..., Any] | None, seed: int) -> SiteData:
    parts = _parts_of(data, f"Client {name}", derive_seed(seed, client, "data"))
    train, held_out = Shard.of(parts.train, f"Client {name}'s data", collate), {}
    if len(train) and train.loader is not None and not train.batches_an_epoch(1):
        raise UserError(
            f"Client {name} would never train: its loader makes no batch of its {len(train)} samples. "
            "ClientModule drop_last off, or lower the batch size."
        )
    for split in SPLITS:
        part, label = getattr(parts, split), f"Client {name}'s {split} data"
        if part is not None and len(shard := Shard.of(part, label, collate)):
            held_out[split] = check_scorable(shard, label)
    if (datamodule := _as_modules_see_it(data)) is not None:
        for shard in (train, *held_out.values()):
            shard.datamodule = datamodule
    return SiteData(name, train, held_out)


def with_training_sample(site: SiteData, share: float) -> SiteData:
    """The client is also scored on a fixed share of its training data, as the split "train"."""
    train = site.train
    if not (share and len(train)):
        return site
    sample = train.part(sorted(spread(len(train), max(1, round(share * len(train))))))
    return replace(site, held_out={**site.held_out, "train": replace(sample, datamodule=train.datamodule)})


def with_training_samples(clients: Clients, share: float) -> Clients:
    if not share:
        return clients
    sites = (with_training_sample(clients[client], share) for client in range(len(clients.names)))
    return replace(
        clients, held_out={client: dict(site.held_out) for client, site in enumerate(sites) if site.held_out}
    )


def read_server_sets(val: Any, test: Any, collate: Callable[..., Any] | None) -> dict[str, Shard]:
    given = {"val": (val, "The validation data"), "test": (test, "The test data")}
    return {
        split: check_scorable(Shard.of(data, name, collate), name)
        for split, (data, name) in given.items()
        if data is not None
    }


def all_shards(held_out: Mapping[int, Mapping[str, Shard]]) -> list[Shard]:
    return [shard for own in held_out.values() for shard in own.values()]


def check_scorable(shard: Shard, name: str) -> Shard:
    if not shard.batches_an_epoch(1):
        cure = "ClientModule drop_last off." if len(shard) else "Pass None to train without it."
        raise UserError(f"{name} {'makes no batch' if len(shard) else 'is empty'}. {cure}")
    return shard


def _parts_of(data: Any, name: str, seed: int) -> ClientData:
    if isinstance(data, ClientData):
        return data
    if _is_datamodule(data):
        with own_randomness(seed):
            return _from_datamodule(data, f"{name}'s {type(data).__name__}", seed)
    if type(data) in (tuple, list, dict):
        members = data.values() if isinstance(data, dict) else data[:1]
        if any(isinstance(member, Dataset | DataLoader) for member in members):
            raise UserError(f"{name} is a {type(data).__name__} of datasets. Say which is which with ClientData.")
    return ClientData(data)


def _from_datamodule(datamodule: Any, name: str, seed: int) -> ClientData:
    if hooks := [hook for hook in TRANSFER_HOOKS if overrides(datamodule, hook)]:
        raise UserError(f"{name} has {hooks[0]}, which would not run. Move it to the LightningModule.")
    if overrides(datamodule, "prepare_data"):
        with FileLock(Path(tempfile.gettempdir(), f"fl_lightning-{getuser()}.lock")):  # ranks download in turn
            datamodule.prepare_data()
    with patched(datamodule, trainer=datamodule.trainer or ALONE):
        seed_all(seed)  # each stage may split at random, and must split as the other does, on every rank
        datamodule.setup(stage="fit")
        train, val = _only_loader(datamodule, "train", name), _only_loader(datamodule, "val", name)
        if train is None:
            raise UserError(f"{name} needs a train_dataloader.")
        if not overrides(datamodule, "test_dataloader"):
            return ClientData(train, val)
        before = fingerprint([Shard.of(train, name)])
        seed_all(seed)
        datamodule.setup(stage="test")
        if fingerprint([Shard.of(train, name)]) != before:
            raise UserError(f'{name} changes its training data in setup("test"). Give the test set its own dataset.')
        return ClientData(train, val, _only_loader(datamodule, "test", name))


def _as_modules_see_it(data: Any) -> Any:
    """For `self.trainer.datamodule`. Lightning would set it up again in each local training."""
    if not _is_datamodule(data):
        return None
    twin = copy.copy(data)
    vars(twin).update(dict.fromkeys(("prepare_data", "setup", "teardown"), do_nothing))
    return twin


def _is_datamodule(data: Any) -> bool:
    return any(kind.__name__ == "LightningDataModule" for kind in type(data).__mro__)  # of either package


def _only_loader(datamodule: Any, stage: str, name: str) -> Any:
    hook = f"{stage}_dataloader"
    loaders = getattr(datamodule, hook)() if overrides(datamodule, hook) else None
    if isinstance(loaders, list | tuple) and len(loaders) < 2:
        loaders = loaders[0] if loaders else None
    if loaders is not None and not isinstance(loaders, DataLoader):
        raise UserError(f"{name} must return one DataLoader from {hook}, not a {type(loaders).__name__}.")
    return loaders


def position_of(client: str | int, names: Sequence[str]) -> int:
    """A number is a position, unless the clients' names are numbers."""
    if not isinstance(client, str) and not any(map(str.isdecimal, names)) and client in range(len(names)):
        return int(client)
    if str(client) not in names:
        shown = ", ".join(names[:10]) + ", ..." * (len(names) > 10)
        raise UserError(f"There is no client {client!r}. The {len(names):,} clients are {shown}.")
    return names.index(str(client))
