"""FLamby's Fed-Heart-Disease figures: a logistic regression's accuracy on each hospital's test rows, averaged.

It needs Opacus, which the extra [dev] installs.
"""

import argparse
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from opacus import GradSampleModule
from opacus.accountants import RDPAccountant
from opacus.accountants.utils import get_noise_multiplier
from opacus.data_loader import DPDataLoader
from opacus.optimizers import DPOptimizer
from torch.utils.data import TensorDataset

from fl_lightning import ClientData, FederatedTrainer
from fl_lightning.data.catalog import data_folder
from fl_lightning.data.heart import HOSPITALS, read_heart
from fl_lightning.data.records import Records
from fl_lightning.methods import Centralised, Client, FedYogi, Method
from fl_lightning.report.metric import mean_and_deviation

ROUNDS, STEPS, BATCH_SIZE, LR = 15, 100, 4, 0.001
POOLED_EPOCHS = 50
CLIP, DELTA = 1.1, 1e-4


class OneLogit(L.LightningModule):
    def __init__(self, lr: float = LR, optimizer: Any = torch.optim.SGD) -> None:
        super().__init__()
        self.linear: torch.nn.Module = torch.nn.Linear(13, 1)
        self.lr, self.optimizer = lr, optimizer

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        rows, labels = batch
        total = F.binary_cross_entropy_with_logits(self.linear(rows)[:, 0], labels.float(), reduction="sum")
        return total / max(len(labels), 1)  # Poisson sampling makes some batches empty

    def test_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        self.log("accuracy", ((self.linear(batch[0])[:, 0] > 0) == batch[1]).float().mean())
        return self.training_step(batch, batch_idx)

    def configure_optimizers(self) -> Any:
        return self.optimizer(self.parameters(), self.lr)


class PrivateLogit(OneLogit):
    def __init__(self) -> None:
        super().__init__()
        self.linear = GradSampleModule(self.linear)
        self.noise = math.nan  # each client's own, from NoiseByClient

    def configure_optimizers(self) -> Any:
        sgd = super().configure_optimizers()
        return DPOptimizer(sgd, noise_multiplier=self.noise, max_grad_norm=CLIP, expected_batch_size=BATCH_SIZE)


@dataclass
class NoiseByClient(Method):
    noises: list[float]

    def prepare(self, client: Client) -> None:
        vars(client.model)["noise"] = self.noises[client.id]


def report(name: str, module: Callable[[], OneLogit], clients: Any, rounds: int = ROUNDS, **work: Any) -> None:
    scores = []
    for seed in range(3):
        torch.manual_seed(seed)
        settings: dict[str, Any] = {"local_steps": STEPS, "batch_size": BATCH_SIZE, "eval_every": rounds} | work
        trainer = FederatedTrainer(
            rounds, accelerator="cpu", devices=1, seed=seed, enable_progress_bar=False, **settings
        )
        trainer.fit(module(), clients)
        scores.append(trainer.history[-1]["clients/test/accuracy"])
    print(f"{name}: {mean_and_deviation(scores, 1, '.3f')}", flush=True)


def standardised_together(records: Records) -> dict[str, ClientData]:
    """FLamby's pooled model trains on rows standardised by all hospitals, and is tested on each one's own scale."""
    rows = {name: records.rows[name]["train"] for name in HOSPITALS}
    pooled = records.features[np.concatenate(list(rows.values()))]
    features = torch.tensor((records.features - pooled.mean(0)) / pooled.std(0, ddof=1)).float()
    labels = torch.tensor(records.labels)
    return {
        name: replace(own, train=TensorDataset(features[rows[name]], labels[rows[name]]))
        for name, own in records.by_client().items()
    }


def spent(noise: float, sample_rate: float) -> float:
    accountant = RDPAccountant()
    accountant.history = [(noise, sample_rate, ROUNDS * STEPS)]
    return float(accountant.get_epsilon(DELTA, alphas=[1 + step / 10 for step in range(1, 100)] + [*range(11, 256)]))


def report_private(epsilon: float, clients: dict[str, Any]) -> None:
    """As in FLamby, the noise is set for one epoch a round. The hospitals take more steps, and so spend more."""
    rates = [1 / math.ceil(len(own.train) / BATCH_SIZE) for own in clients.values()]
    noises = [
        get_noise_multiplier(target_epsilon=epsilon, target_delta=DELTA, sample_rate=rate, epochs=ROUNDS)
        for rate in rates
    ]
    sampled = {
        name: replace(own, train=DPDataLoader(own.train, sample_rate=rate))
        for (name, own), rate in zip(clients.items(), rates, strict=True)
    }
    name = f"Opacus at epsilon {epsilon:g} (the most that a hospital spends: {max(map(spent, noises, rates)):.2f})"
    report(name, PrivateLogit, sampled, methods=[NoiseByClient(noises)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="where the tables are, or are downloaded to")
    warnings.filterwarnings("ignore", "Full backward hook|Optimal order")  # Opacus's, on every run
    records = read_heart(data_folder(parser.parse_args().data))
    clients = records.by_client()
    report("FedAvg", OneLogit, clients)
    report("FedYogi", partial(OneLogit, lr=0.003162), clients, methods=[FedYogi(server_lr=0.01, beta2=0.999)])
    adam = partial(OneLogit, optimizer=torch.optim.Adam)
    pooled: dict[str, Any] = {"methods": [Centralised()], "local_steps": None, "local_epochs": POOLED_EPOCHS}
    report("Pooled", adam, standardised_together(records), rounds=1, **pooled)
    report("Pooled, on each hospital's own scale", adam, clients, rounds=1, **pooled)
    for epsilon in (5, 1, 0.1):
        report_private(epsilon, clients)


if __name__ == "__main__":
    main()
