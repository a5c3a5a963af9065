"""Clients in the forms that users have them, and the one form that the run works with."""

import copy
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from getpass import getuser
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from filelock import FileLock
from torch.utils.data import DataLoader, Dataset

from fl_common.errors import UserError
from fl_common.isolation import derive_seed, do_nothing, own_randomness, patched, seed_all
from fl_common.limits import check_clients
from fl_common.steps import TRANSFER_HOOKS, overrides
from fl_common.training_data import spread
from fl_lightning.data.shard import Shard, fingerprint

SPLITS = ("val", "test")
# What a DataModule may ask of its trainer while it is set up.
ALONE = SimpleNamespace(world_size=1, num_devices=1, num_nodes=1, global_rank=0, local_rank=0, is_global_zero=True)


@dataclass(frozen=True)
class ClientData:
    """One client's data. Each part is a map-style Dataset or a DataLoader; the client is scored on `val` and `test`."""

    train: Any
    val: Any = None
    test: Any = None


@dataclass(frozen=True)
class Clients:
    names: list[str]
    train: list[Shard]
    held_out: dict[int, dict[str, Shard]]  # by client, for those that have any, and by split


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
        parts = _parts_of(data, f"Client {name}", derive_seed(seed, client, "data"))
        found.train.append(train := Shard.of(parts.train, f"Client {name}'s data", collate))
        if len(train) and train.loader is not None and not train.batches_an_epoch(1):
            raise UserError(
                f"Client {name} would never train: its loader makes no batch of its {len(train)} samples. "
                "Turn drop_last off, or lower the batch size."
            )
        for split in SPLITS:
            part, label = getattr(parts, split), f"Client {name}'s {split} data"
            if part is not None and len(shard := Shard.of(part, label, collate)):
                found.held_out.setdefault(client, {})[split] = check_scorable(shard, label)
        if (datamodule := _as_modules_see_it(data)) is not None:
            for shard in (train, *found.held_out.get(client, {}).values()):
                shard.datamodule = datamodule
    if not any(found.train):
        raise UserError("No client has any data.")
    return found


def with_training_samples(clients: Clients, share: float) -> dict[int, dict[str, Shard]]:
    """What each client is scored on: its held-out data, and as the split "train" a fixed share of its training data."""
    if not share:
        return clients.held_out
    scored = {}
    for client, train in enumerate(clients.train):
        own = dict(clients.held_out.get(client, {}))
        if len(train):
            sample = train.part(sorted(spread(len(train), max(1, round(share * len(train))))))
            own["train"] = replace(sample, datamodule=train.datamodule)
        if own:
            scored[client] = own
    return scored


def all_shards(held_out: Mapping[int, Mapping[str, Shard]]) -> list[Shard]:
    return [shard for own in held_out.values() for shard in own.values()]


def check_scorable(shard: Shard, name: str) -> Shard:
    if not shard.batches_an_epoch(1):
        cure = "Turn drop_last off." if len(shard) else "Pass None to train without it."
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
    """For `self.trainer.datamodule`. Lightning would set it up again in each visit."""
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
