"""Four hospitals predict heart disease: each alone, by FedAvg, by a personal method, and with their rows pooled.

--data also takes any table of numbers and categories with a label and a client column. The other arguments of
fl_lightning.data.Tables are flags too, as --label-column outcome and --drop patient_id.
"""

from typing import Any

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader

from fl_lightning import recipe
from fl_lightning.data.records import Records

CHEST_PAIN, RESTING_ECG = 2, 6  # the columns of categories
PRESET = {
    "model": {"class_path": f"{__file__}:LogisticRegression"},
    "data": {"class_path": "fl_lightning.data.Tables", "init_args": {"download": "heart", "batch_size": 4}},
    "partition": "client",
    "clients_per_round": None,
    "rounds": 15,
    "local_steps": 100,
    "methods": [
        {"name": "LocalOnly", "method": "localonly"},
        {"name": "FedAvg", "method": "fedavg"},
        {"name": "Ditto", "method": "ditto"},
        {"name": "Pooled", "method": "centralised"},
    ],
    "seeds": [0, 1, 2],
    "tune": {"lr": [0.0003, 0.001, 0.003, 0.01, 0.03]},
    "holdout": 0.33,
    "metric": "clients/test/loss",
    "out": "runs/hospitals",
}


class LogisticRegression(L.LightningModule):
    def __init__(self, in_features: int, num_classes: int, lr: float) -> None:
        super().__init__()
        self.linear, self.lr = torch.nn.Linear(in_features, num_classes), lr
        self.scored: list[tuple[torch.Tensor, torch.Tensor]] = []

    def forward(self, rows: torch.Tensor) -> Any:
        return self.linear(rows)

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch: list[torch.Tensor], batch_idx: int) -> torch.Tensor:
        logits = self(batch[0])
        self.scored.append((logits.double().softmax(1).cpu(), batch[1].cpu()))
        return F.cross_entropy(logits, batch[1])

    def on_test_epoch_end(self) -> None:
        """Each class against the rest. A hospital whose test rows are all of one class has no AUC."""
        scores, labels = (torch.cat(parts).numpy() for parts in zip(*self.scored, strict=True))
        present = np.unique(labels)
        if len(present) > 1 and np.isfinite(scores).all():
            self.log("auc", np.mean([roc_auc_score(labels == label, scores[:, label]) for label in present]))
        self.scored.clear()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), self.lr)


class Hospital(L.LightningDataModule):
    """One hospital's own file, with the samples that `download: heart` gives it. hospitals.yaml has all four."""

    def __init__(self, file: str, batch_size: int = 4) -> None:
        super().__init__()
        self.file, self.batch_size = file, batch_size

    def setup(self, stage: str) -> None:
        table = np.genfromtxt(self.file, delimiter=",", usecols=[*range(10), 13])  # the others are mostly missing
        table = table[~np.isnan(table).any(1)]
        # The levels are fixed, since a hospital may lack one.
        categories = [table[:, [CHEST_PAIN]] == [2, 3, 4], table[:, [RESTING_ECG]] == [1, 2]]
        features = np.concatenate([np.delete(table[:, :-1], [CHEST_PAIN, RESTING_ECG], 1), *categories], 1)
        labels, owners = (table[:, -1] > 0).astype(np.int64), np.full(len(table), "own")
        self.own = Records(features, [], labels, ["healthy", "diseased"], owners, scale_by="client").by_client()["own"]

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.own.train, self.batch_size, shuffle=True)

    def test_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.own.test, 1024)


if __name__ == "__main__":
    recipe.sweep(__doc__, PRESET, columns=["clients/test/auc"])
