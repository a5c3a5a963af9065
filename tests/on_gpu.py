"""Runs every method on the GPU and writes the weights' hashes: `on_gpu.py OUT TRAINER_OPTIONS_AS_JSON`."""

import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Subset
from torchmetrics.classification import MulticlassF1Score

from fl_lightning import ClientData, FederatedTrainer, data, partition
from fl_lightning.core.method import uses_any
from fl_lightning.guiding import rendered_digits
from fl_lightning.methods import built_in
from support import Net


class Convolutional(Net):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.1)
        )
        self.head = nn.Linear(72, 10)


class Attention(Net):
    """Attention's backward pass has a kernel that adds in any order."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(1, 192), nn.Linear(64, 10)

    def forward(self, images):
        tokens = self.body(images.flatten(1).repeat(1, 16)[:, None, :, None])
        return self.head(F.scaled_dot_product_attention(*tokens.chunk(3, -1)).mean((1, 2)))


class Recurrent(Net):
    """cuDNN's recurrent layers refuse a backward pass in eval mode."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.LSTM(8, 16, 2, batch_first=True, dropout=0.2), nn.Linear(16, 10)

    def forward(self, images):
        return self.head(self.body(images[:, 0])[0][:, -1])


class Scheduled(Convolutional):
    """It takes Lightning's Trainer, in training and in evaluation."""

    def __init__(self):
        super().__init__()
        self.f1 = MulticlassF1Score(10)

    def validation_step(self, batch, batch_idx):
        self.f1.update(self(batch[0]), batch[1])
        self.log("f1", self.f1)
        return self.training_step(batch, batch_idx)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}]


class Manual(Convolutional):
    """It also moves a frozen teacher."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.teacher = False, nn.Linear(72, 10).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()
        self.teacher.weight.data.lerp_(self.head.weight.data, 0.1)


class UnderAdam(Convolutional):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.003)


CASES = {name: (Convolutional, name) for name in built_in() if name != "fedexlora"} | {
    "attention": (Attention, "fedavg"),
    "scheduled scaffold": (Scheduled, "scaffold"),
    "scheduled fedntd": (Scheduled, "fedntd"),
    "manual fedprox": (Manual, "fedprox"),
    "recurrent moon": (Recurrent, "moon"),
    "recurrent": (Recurrent, "fedavg"),
    "recurrent fedegg": (Recurrent, "fedegg"),
    "recurrent fedftg": (Recurrent, "fedftg"),
}
# Each has dropout, and batches that are short.
CAPTURED = {
    "captured fedavg": (Convolutional, "fedavg"),
    "captured scaffold": (Convolutional, "scaffold"),
    "captured ditto": (Convolutional, "ditto"),
    "captured fedprox under Adam": (UnderAdam, "fedprox"),
}


def outcome(kind, name, options, samples=400):
    digits = data.load("digits")
    train = digits.train.with_options(augment=True)
    clients = [Subset(train, part) for part in partition.dirichlet(train.targets[:samples], 6, 1.0)]
    arguments = {"fedegg": {"dataset": rendered_digits(per_class=4), "iota": 9}, "fedftg": {"iterations": 1}}
    arguments |= {"fedgen": {"generator_steps": 2}, "fedcl": {"generator_steps": 2}}
    arguments |= {"dp": {"noise_multiplier": 0.005, "key": 7}, "fedrep": {"head_epochs": 1}, "krum": {"faulty": 0}}
    arguments |= {"faults": {"kind": "alie"}}
    torch.manual_seed(0)
    method = built_in()[name](**arguments.get(name, {}))
    if is_personal := uses_any(method, "keep_local", "personalise"):
        clients = [ClientData(client, test=Subset(digits.test, range(8))) for client in clients]
    defaults = {"rounds": 3, "batchnorm": "frozen" if name == "dp" else "average"}
    trainer = FederatedTrainer(**defaults | options, clients_per_round=4, methods=[method], enable_progress_bar=False)
    trainer.fit(kind(), clients, Subset(digits.test, range(samples // 2)))
    if trainer.is_global_zero and options.get("compile") and not trainer.summary["captured_step"]:
        raise AssertionError("The step was not captured.")
    loss = trainer.history[-1]["clients/test/loss"] if is_personal else trainer.summary["test_loss"]
    return trainer.is_global_zero, [trainer.summary["weights_sha256"], loss]


if __name__ == "__main__":
    results = {}
    for case, (kind, name) in (CASES | CAPTURED).items():
        try:
            is_first, results[case] = outcome(kind, name, {"compile": case in CAPTURED} | json.loads(sys.argv[2]))
        except Exception as error:
            results[case] = f"{type(error).__name__}: {error}"
    if is_first:
        Path(sys.argv[1]).write_text(json.dumps(results))
