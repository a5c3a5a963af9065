"""FedAvg in pfl-research, to be started by torchrun with a process a core, or alone on a GPU."""

import copy
import itertools
import os
from typing import Any

import torch
import workload
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel

torch.set_num_threads(1)
task = workload.load()
times: list[float] = []


class Wrapped(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = copy.deepcopy(task["network"]).eval()

    def train(self, mode: bool = True) -> "Wrapped":
        return self  # BatchNorm statistics stay frozen

    def loss(self, images: torch.Tensor, labels: torch.Tensor, **_: Any) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.network(images), labels)

    def metrics(self, *_: Any, **__: Any) -> dict[str, Any]:
        return {}


class Clock(TrainingProcessCallback):
    def on_train_begin(self, **_: Any) -> Metrics:
        times.append(workload.now())
        return Metrics()

    def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
        return False, self.on_train_begin()


def client_data(client: int) -> Dataset:
    rows = task["clients"][client]
    rows = rows[torch.randperm(len(rows))]
    return Dataset((task["images"][rows], task["labels"][rows]))


wrapped, cohorts = Wrapped(), task["cohorts"]
model = PyTorchModel(wrapped, torch.optim.SGD, torch.optim.SGD(wrapped.parameters(), 1.0))
sizes = {client: len(rows) for client, rows in enumerate(task["clients"])}  # lets pfl balance its workers
data = FederatedDataset(client_data, itertools.cycle(itertools.chain(*cohorts)).__next__, sizes)
FederatedAveraging().run(
    NNAlgorithmParams(len(cohorts), evaluation_frequency=10**6, train_cohort_size=len(cohorts[0]), val_cohort_size=0),
    SimulatedBackend(data, None, [WeightByDatapoints()]),
    model,
    NNTrainHyperParams(local_num_epochs=1, local_learning_rate=task["lr"], local_batch_size=task["batch_size"]),
    NNEvalHyperParams(local_batch_size=task["batch_size"]),
    callbacks=[Clock()],
    send_metrics_to_platform=False,
)
if os.environ.get("RANK", "0") == "0":
    workload.report([after - before for before, after in itertools.pairwise(times)], wrapped.network.state_dict())
