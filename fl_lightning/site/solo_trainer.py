"""Lightning's own Trainer on a worker's one device, and a DataLoader for it."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from fl_common.errors import UserError
from fl_common.isolation import do_nothing
from fl_common.lightning_internals import (
    leave_metrics_on_their_device,
    leave_signals_alone,
    sparing_plugin_search,
)
from fl_lightning.data.shard import Shard

# A module from `import pytorch_lightning` needs that package's Trainer.
PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
ADVICE = (
    "The '.*dataloader' does not have many", "You defined a `validation_step`", r"Found \d+ module",
    "GPU available but not used", "The `srun` command is available", r"`isinstance\(treespec, LeafSpec\)`",
)  # fmt: skip


def lightning_of(value: object, base: str = "LightningModule") -> Any:
    """The package whose class `base` this is an instance of, or None."""
    homes = [kind.__module__.partition(".")[0] for kind in type(value).__mro__ if kind.__name__ == base]
    return next((import_module(PACKAGES[home]) for home in homes if home in PACKAGES), None)


def lightnings_log(module: Any, *args: Any, **kwargs: Any) -> None:
    """The class's own `log`, past whatever stands in for it on the object."""
    type(module).log(module, *args, **kwargs)


@cache
def _trainer_class(lightning: Any) -> Any:
    class SoloTrainer(lightning.Trainer):
        """It shows the module a logger without writing to it, and in evaluation the round as its epoch and step."""

        logger = None
        shown_round: int | None = None
        shown_datamodule: Any = None
        datamodule = property(lambda self: self.shown_datamodule, do_nothing)

        @property
        def current_epoch(self) -> int:
            return int(super().current_epoch if self.shown_round is None else max(self.shown_round - 1, 0))

        @property
        def global_step(self) -> int:
            return int(super().global_step if self.shown_round is None else self.shown_round)

    return SoloTrainer


def solo_trainer(module: Any, device: torch.device, hooks: dict[str, Callable[..., Any]], **options: Any) -> Any:
    """`hooks` are those of one callback. The module must be on the device already, and stays there."""
    lightning = lightning_of(module)
    environments = import_module(f"{lightning.__name__}.plugins.environments")
    with sparing_plugin_search(lightning):
        trainer = _trainer_class(lightning)(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            strategy=lightning.strategies.SingleDeviceStrategy(device),
            plugins=[environments.LightningEnvironment()],  # whatever SLURM or torchrun have set
            callbacks=[lightning.callbacks.LambdaCallback(on_exception=_pass_on_interrupt, **hooks)],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            inference_mode=False,
            **options,
        )
    leave_signals_alone(trainer)
    leave_metrics_on_their_device(trainer)
    trainer.strategy.model_to_device = trainer.strategy.teardown = do_nothing
    trainer.accelerator.setup = trainer.accelerator.setup_device = do_nothing
    return trainer


def _pass_on_interrupt(trainer: Any, module: Any, error: BaseException) -> None:
    if isinstance(error, KeyboardInterrupt):
        raise error  # Lightning would exit with status 1


@contextmanager
def without_lightnings_advice() -> Iterator[None]:
    """It is about loaders, modes and devices, which are not the user's to choose here."""
    with warnings.catch_warnings():
        for start in ADVICE:
            warnings.filterwarnings("ignore", start)
        yield


@contextmanager
def refusals_as_user_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # By name, since each package has the class.
        if type(error).__name__ == "MisconfigurationException" or str(error).startswith("Training with multiple optim"):
            raise UserError(str(error)) from error
        raise


class _Samples(Dataset[Any]):
    def __init__(self, shard: Shard, device: torch.device, training: bool) -> None:
        self.shard, self.device, self.training = shard, device, training

    def __len__(self) -> int:
        return len(self.shard)

    def __getitem__(self, position: int) -> Any:
        return self.shard.source[int(self.shard.indices[position])]

    def __getitems__(self, positions: Sequence[int]) -> Any:
        """A whole batch, which needs no collating."""
        return self.shard.batch(positions, self.device, training=self.training)


class _Shuffle(Sampler[int]):
    def __init__(self, order: Callable[[int], np.ndarray]) -> None:
        self.order, self.epoch = order, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.order(0))

    def __iter__(self) -> Iterator[int]:
        return iter(self.order(self.epoch).tolist())


def _as_it_is(batch: Any) -> Any:
    return batch


def loader_of(
    shard: Shard, batch_size: int, device: torch.device, order: Callable[[int], np.ndarray] | None = None
) -> DataLoader[Any]:
    """With `order`, from the epoch to its permutation, it is a training loader."""
    if (own := shard.seeded_loader(0)) is not None:
        return own
    samples, sampler = _Samples(shard, device, training=order is not None), _Shuffle(order) if order else None
    # A generator of its own, or each epoch would draw a number from the stream that dropout uses.
    return DataLoader(samples, batch_size, sampler=sampler, collate_fn=_as_it_is, generator=torch.Generator())
