"""Running a function on every rank, under a stock Trainer or a federated one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from lightning.pytorch import LightningModule, Trainer

from fl_common.training_data import TrainingData, gather, spread

P = ParamSpec("P")
R = TypeVar("R")


class Worker(Protocol):
    """One rank, with the module as it is now."""

    module: LightningModule
    rank: int
    world_size: int

    def autocast(self) -> AbstractContextManager[Any]: ...

    def training_batches(self, samples: int) -> AbstractContextManager[list[Any]]:
        """A sample of the training data, the same on every rank. The module takes these batches in the block."""


class RunOnWorkers(Protocol):
    def __call__(self, function: Callable[Concatenate[Worker, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """Every rank's answer, in rank order. The function must be importable, and its arguments picklable."""


class _StockWorker:
    def __init__(self, trainer: Trainer, module: LightningModule, user: str) -> None:
        self.module, self.rank, self.world_size = module, trainer.global_rank, trainer.world_size
        self._trainer, self._data = trainer, TrainingData(trainer, module, user)

    def autocast(self) -> AbstractContextManager[Any]:
        return self._trainer.precision_plugin.forward_context()

    @contextmanager
    def training_batches(self, samples: int) -> Iterator[list[Any]]:
        yield list(self._data.batches(spread(self._data.size, samples)))

    def run(self, function: Callable[Concatenate[Worker, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        return gather(self._trainer, function(self, *args, **kwargs))


def runner_of(trainer: Trainer, module: LightningModule, user: str) -> RunOnWorkers:
    """A trainer whose callbacks run on one rank alone brings its own `run_on_workers`."""
    return getattr(trainer, "run_on_workers", None) or _StockWorker(trainer, module, user).run
