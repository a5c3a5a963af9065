"""A project as LightningCLI runs it: a regressor with a nested class, and its DataModule."""

from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler


class Regressor(L.LightningModule):
    def __init__(
        self,
        activation: nn.Module | None = None,
        width: int = 4,
        lr: float = 0.05,
        reduction: str = "mean",
        extras=None,
    ):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, width), activation or nn.Identity(), nn.Linear(width, 1))
        self.lr, self.reduction, self.extras = lr, reduction, extras

    def training_step(self, batch, _):
        return F.mse_loss(self.net(batch[0]), batch[1], reduction=self.reduction).mean()

    def validation_step(self, batch, _):
        self.log("val_mae", (self.net(batch[0]) - batch[1]).abs().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def points(count, seed, shift=0.0):
    inputs = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True) + shift)


class Points(L.LightningDataModule):
    """`root` holds the shift of the targets."""

    def __init__(self, size: int = 40, batch_size: int = 8, root: str | None = None, order: str = "plain"):
        super().__init__()
        self.size, self.batch_size, self.root, self.order = size, batch_size, root, order

    def setup(self, stage):
        shift = float(Path(self.root).read_text()) if self.root else 0.0
        self.train, self.val = points(self.size, self.size, shift), points(16, 1)

    def train_dataloader(self):
        options = {
            "plain": {},
            "weighted": {"sampler": WeightedRandomSampler(torch.arange(1.0, self.size + 1), 2 * self.size)},
            "own": {"sampler": list(range(self.size))},
        }
        return DataLoader(self.train, self.batch_size, **options[self.order])

    def val_dataloader(self):
        return DataLoader(self.val, 16)


class Doubled(Points):
    def on_after_batch_transfer(self, batch, _):
        return [2 * batch[0], batch[1]]


class Pictures(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(60, 1, 6, 6), torch.arange(60) % 3), 10, shuffle=True)
