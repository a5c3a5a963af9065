"""Where clients run, as the server sees it."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from fl_common.probe import Probe
from fl_common.workers import RunOnWorkers
from fl_lightning.core.messages import Job, Uploads


class FeatureHead(Protocol):
    """A head that reads more of the backbone than the input of the module's own."""

    sizes: list[int]  # of the parts of what `tap` gives; the last is the own head's input

    def tap(self, probe: Probe, batch: Any) -> Tensor: ...

    def classify(self, features: Tensor) -> Tensor: ...

    def attach(self, module: nn.Module) -> AbstractContextManager[Any]: ...


@dataclass
class Evaluation:
    figures: dict[str, float]  # by their names in the round's row
    class_accuracy: np.ndarray | None = None  # NaN for a class without samples
    notices: Sequence[str] = ()


class Executor(Protocol):
    """Every call starts from the global model as the server's module holds it, and leaves it there."""

    @property
    def run_on_workers(self) -> RunOnWorkers: ...

    def train(self, jobs: Sequence[Job]) -> Uploads: ...

    def survey(self, jobs: Sequence[Job], *, embedded: bool) -> Uploads:
        """Each job carries the message of the one method that asks."""

    def evaluate(self, round_number: int, row: Mapping[str, float]) -> Evaluation: ...

    def evaluate_clients(self, jobs: Sequence[Job]) -> Uploads:
        """Each client's own model on its own held-out data. The figures come as the uploads' `logged`."""

    def export_clients(self, jobs: Sequence[Job]) -> Uploads:
        """Each client's own tensors go into its job's new state file."""

    def embed(self, head: FeatureHead | None) -> None:
        """Compute the features of all data in one pass, or read them from the cache."""

    def share(self, key: str, batches: Iterable[Any]) -> None:
        """Deal batches of the server's own data out to the workers, which keep them."""

    def shared_features(self, key: str) -> list[tuple[Tensor, Tensor]]:
        """The features and labels of those batches, in their order."""

    def evaluate_with(self, head: FeatureHead) -> None: ...
