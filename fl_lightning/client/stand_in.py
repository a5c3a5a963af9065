"""What a module sees in place of a Trainer while it is a client."""

import weakref
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.trainer.states import RunningStage, TrainerFn, TrainerState, TrainerStatus
from torch import Tensor
from torchmetrics import Metric


class LogBook:
    """Collects what a module passes to `self.log`. Nothing is synchronised between ranks."""

    def __init__(self) -> None:
        self.batch_size = 1
        self.values: dict[str, list[tuple[Any, int]]] = defaultdict(list)
        self.metrics: dict[str, Metric] = {}

    def log(self, name: str, value: Any, *_: Any, batch_size: int | None = None, **__: Any) -> None:
        if isinstance(value, Metric):
            self.metrics[name] = value
        else:
            self.values[name].append(
                (value.detach() if isinstance(value, Tensor) else value, batch_size or self.batch_size)
            )

    def means(self) -> dict[str, float]:
        """Means weighted by batch size, and the values of the metrics that were logged."""
        means = {name: float(metric.compute()) for name, metric in self.metrics.items() if metric.update_count}
        for name, entries in self.values.items():
            means[name] = sum(float(value) * size for value, size in entries) / sum(size for _, size in entries)
        return means

    def clear(self) -> None:
        self.values.clear()
        self.metrics.clear()


class SoloStrategy:
    """Collectives for a process that acts alone."""

    def __init__(self) -> None:
        self._lightning_optimizers: list[Any] = []

    def barrier(self, *_: Any, **__: Any) -> None:
        pass

    def broadcast(self, value: Any, *_: Any, **__: Any) -> Any:
        return value

    reduce = all_gather = reduce_boolean_decision = broadcast

    def remove_checkpoint(self, path: str) -> None:
        Path(path).unlink(missing_ok=True)


class StandIn:
    """The attributes of a Trainer that modules and callbacks commonly read."""

    is_global_zero, world_size, global_rank, local_rank, num_devices = True, 1, 0, 0, 1
    sanity_checking = fast_dev_run = should_stop = barebones = False
    accumulate_grad_batches, max_steps = 1, -1
    gradient_clip_val = gradient_clip_algorithm = progress_bar_callback = datamodule = ckpt_path = None

    def __init__(self, module: LightningModule) -> None:
        self._module = weakref.ref(module)
        self.current_epoch = self.global_step = 0
        self.max_epochs = self.estimated_stepping_batches = self.num_training_batches = 100  # until a visit
        self.state = TrainerState(TrainerStatus.RUNNING, TrainerFn.FITTING, RunningStage.TRAINING)
        self.strategy, self.precision_plugin = SoloStrategy(), Precision()
        self.optimizers: list[torch.optim.Optimizer] = []
        self.lr_scheduler_configs: list[SimpleNamespace] = []
        self.callback_metrics: dict[str, Tensor] = {}
        self.loggers: list[Any] = []

    lightning_module = model = property(lambda self: self._module())
    logger = property(lambda self: self.loggers[0] if self.loggers else None)
    training = property(lambda self: self.state.stage == RunningStage.TRAINING)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"trainer.{name} is not available in a federated run.")


def _alone() -> bool:
    return False


def attach(module: LightningModule) -> tuple[StandIn, LogBook]:
    """Make a working copy believe that a Trainer drives it, and that it is alone."""
    trainer, book = StandIn(module), LogBook()
    module.trainer = trainer  # type: ignore[assignment]
    for layer in module.modules():
        if isinstance(layer, LightningModule):
            layer.__dict__["log"] = book.log
        elif isinstance(layer, Metric):
            layer.distributed_available_fn, layer.dist_sync_on_step = _alone, False
    return trainer, book
