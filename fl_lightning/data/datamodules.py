"""Setting a LightningDataModule up, once on each rank and under a seed, and taking its loaders."""

import copy
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from getpass import getuser
from pathlib import Path
from typing import Any

from filelock import FileLock

from fl_common.errors import UserError, check_range
from fl_common.isolation import do_nothing, own_randomness, patched, seed_all
from fl_common.steps import overrides
from fl_lightning.data.data_fingerprints import fingerprint
from fl_lightning.data.several_loaders import read_loaders
from fl_lightning.data.shard import Shard


def is_datamodule(data: Any) -> bool:
    return is_datamodule_class(type(data))


def is_datamodule_class(kind: type) -> bool:
    return any(base.__name__ == "LightningDataModule" for base in kind.__mro__)  # of either package


def client_loaders(datamodule: Any, name: str, seed: int, trainer: Any) -> tuple[Any, Any, Any]:
    """For training, validation and testing."""
    with _set_up(datamodule, "fit", seed, trainer):
        train, val = _loaders(datamodule, "train"), _loaders(datamodule, "val")
        if train is None:
            raise UserError(f"{name} needs a train_dataloader.")
        if not overrides(datamodule, "test_dataloader"):
            return train, val, None
        before = fingerprint([read_loaders(train, name, None, training=True)])
        seed_all(seed)  # each stage may split at random, and must split as the other does
        datamodule.setup(stage="test")
        if fingerprint([read_loaders(train, name, None, training=True)]) != before:
            raise UserError(
                f'{name} changes its training data in setup("test"). Give the test set a separate dataset object.'
            )
        return train, val, _loaders(datamodule, "test")


def server_loaders(datamodule: Any, split: str, seed: int, trainer: Any) -> Any:
    """Validation belongs to the fit, as it does for a client."""
    with _set_up(datamodule, "fit" if split == "val" else "test", seed, trainer):
        if (loaders := _loaders(datamodule, split)) is None:
            raise UserError(f"{split}= is a {type(datamodule).__name__} without a {split}_dataloader.")
        return loaders


@contextmanager
def _set_up(datamodule: Any, stage: str, seed: int, trainer: Any) -> Iterator[None]:
    with own_randomness(seed), patched(datamodule, trainer=trainer):
        if overrides(datamodule, "prepare_data"):
            with FileLock(Path(tempfile.gettempdir(), f"fl_lightning-{getuser()}.lock")):  # ranks download in turn
                datamodule.prepare_data()
        seed_all(seed)
        datamodule.setup(stage=stage)
        yield


def _loaders(datamodule: Any, split: str) -> Any:
    hook = f"{split}_dataloader"
    loaders = getattr(datamodule, hook)() if overrides(datamodule, hook) else None
    return None if isinstance(loaders, list | tuple) and not loaders else loaders


def mark(shards: Sequence[Shard], datamodule: Any) -> None:
    """Give the shards their DataModule, as a copy that Lightning cannot set up again."""
    twin = copy.copy(datamodule)
    vars(twin).update(dict.fromkeys(("prepare_data", "setup", "teardown"), do_nothing), trainer=None)
    for shard in shards:
        for own in (shard, *shard.members):
            own.datamodule = twin


def aggregation_weight(train: Shard) -> float | None:
    """The sum over a client's samples, if its DataModule says what each counts for."""
    weight_of = getattr(train.datamodule, "aggregation_weight", None)
    if not callable(weight_of):
        return None
    with own_randomness(0):
        weights = [weight_of(member.source[row]) for member in train.members for row in member.indices.tolist()]
    if all(weight is None for weight in weights):
        return None
    name = f"{type(train.datamodule).__name__}.aggregation_weight"
    for weight in weights:
        check_range(name, weight)
    check_range(f"A client's sum of {name}", sum(weights), exclusive=True)
    return float(sum(weights))
