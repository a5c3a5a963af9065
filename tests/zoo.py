"""Modules as people write them. Each makes the same weights every time it is built."""

import threading
from argparse import Namespace
from collections import deque

import numpy as np
import pytorch_lightning
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.fabric.utilities import rank_zero_only
from lightning.pytorch.callbacks import Callback, GradientAccumulationScheduler, StochasticWeightAveraging
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler
from torchmetrics.classification import MulticlassAccuracy

from support import Net


class BehindALambda(Net):
    def __init__(self):
        super().__init__(dropout=0.2)
        self.encode = lambda x: self.body(x)

    def forward(self, x):
        return self.head(self.encode(x))


class Compiled(Net):
    def __init__(self):
        super().__init__()
        self.head = torch.compile(self.head, backend="eager")


class MaskedGradient(Net):
    def __init__(self):
        super().__init__()
        self.head.weight.register_hook(lambda gradient: gradient * torch.eye(3, 8))


class HooksAddedInEachFit(Net):
    def on_fit_start(self):
        self.head.weight.register_hook(lambda gradient: gradient / 2)
        self.body.register_forward_hook(lambda layer, inputs, output: 1.5 * output)


class Reparametrised(Net):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()
        parametrizations.weight_norm(self.head)
        prune.l1_unstructured(self.body[0], "weight", 0.3)


class SparseBuffer(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("adjacency", torch.eye(6).flip(0).to_sparse())

    def forward(self, x):
        return super().forward(torch.sparse.mm(self.adjacency, x.T).T)


class MeanTeacher(Net):
    def __init__(self):
        super().__init__()
        self.teacher = Net(seed=1).head.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        for slow, fast in zip(self.teacher.parameters(), self.head.parameters(), strict=True):
            slow.data = 0.7 * slow.data + 0.3 * fast.data
        features = self.body(batch[0])
        return F.cross_entropy(self.head(features), batch[1]) + F.mse_loss(self.head(features), self.teacher(features))


class Average:
    def __init__(self):
        self.value = torch.zeros(())


class KeepsPythonState(Net):
    def __init__(self):
        super().__init__()
        self.calls, self.recent, self.average, self.rng = 0, deque(maxlen=3), Average(), np.random.default_rng(0)
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.calls += 1
        self.seen += 1
        self.recent.append(loss.item())
        self.average.value.lerp_(loss.detach(), 0.5)
        return (
            loss * (1 / self.calls + 1 / self.seen + np.mean(self.recent) + self.average.value + self.rng.random()) / 4
        )


class Warming(Callback):
    steps = 0


class KeepsStateInOtherObjects(Net):
    def __init__(self):
        super().__init__()
        self.warming, self.arguments = Warming(), Namespace(decay=1.0)

    def training_step(self, batch, batch_idx):
        self.warming.steps += 1
        self.arguments.decay *= 0.9
        return super().training_step(batch, batch_idx) * self.arguments.decay / self.warming.steps


class AveragesItsWeights(Net):
    def configure_callbacks(self):
        return StochasticWeightAveraging(0.05, swa_epoch_start=1, annealing_epochs=1)


class SlicedUnderAdam(Net):
    def __init__(self):
        super().__init__()
        self.head.weight = nn.Parameter(self.head.weight.detach().repeat(1, 2)[:, :8])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01, eps=1e-3)


class SparseLookUp(Net):
    def __init__(self):
        super().__init__(momentum=0.9)
        self.table = nn.Parameter(torch.eye(2, 6))

    def forward(self, x):
        return super().forward(x + F.embedding((x[:, 0] > 0).long(), self.table, sparse=True))


class Observes(Net):
    def __init__(self):
        super().__init__()
        self.observer = torch.ao.quantization.MovingAverageMinMaxObserver()

    def forward(self, x):
        return super().forward(self.observer(x))


class KeepsItsOptimiser(Net):
    def __init__(self):
        super().__init__()
        self.sgd = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def configure_optimizers(self):
        return self.sgd


class Thaws(Net):
    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.body.requires_grad_(True)
            self.trainer.optimizers[0].add_param_group({"params": self.body.parameters(), "lr": 0.05})

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), 0.1)


class Freezes(Net):
    def on_train_epoch_end(self):
        self.body.requires_grad_(False)


class WarmsUpByHand(Net):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        optimizer.step(closure=closure)
        optimizer.param_groups[0]["lr"] = 0.02 * (self.global_step + 1)


class SizedInSetup(Net):
    def setup(self, stage):
        self.total = self.trainer.estimated_stepping_batches

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": lr_scheduler.LinearLR(optimizer, 1, 0.1, self.total), "interval": "step"}]


class ReadsItsOwnLogs(Net):
    def __init__(self):
        super().__init__()
        self.accuracy, self.scale = MulticlassAccuracy(3, dist_sync_on_step=True), 1.0

    def training_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True, sync_dist=True)
        return self.scale * super().training_step(batch, batch_idx)

    @rank_zero_only
    def on_train_epoch_end(self):
        self.scale = 1 + float(self.trainer.callback_metrics["accuracy"])


class GathersFeatures(Net):
    def training_step(self, batch, batch_idx):
        centre = self.body(batch[0]).detach().mean(0)
        if dist.is_initialized():
            dist.all_reduce(centre)
        return F.cross_entropy(self.head(self.body(batch[0]) - centre), batch[1])


def epoch_of(module):
    return module.current_epoch


class AsksItsTrainerElsewhere(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (1 + (epoch_of(self) if batch_idx == 3 else 0))


class TransformsItsBatches(Net):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return {"x": batch[0] + 1, "y": batch[1]}

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return 2 * batch["x"].to(device), batch["y"].to(device)


class BringsACallback(Net):
    def configure_callbacks(self):
        return GradientAccumulationScheduler({1: 2})


class GAN(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.generator = nn.Linear(2, 6)

    def training_step(self, batch, batch_idx):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            self.toggle_optimizer(optimizer)
            fake = self.generator(torch.randn(len(batch[0]), 2))
            loss = F.softplus(sign * self(fake)[:, 0]).mean() + F.softplus(-self(batch[0])[:, 0]).mean()
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        self.lr_schedulers().step()

    def configure_optimizers(self):
        critic = torch.optim.SGD([*self.body.parameters(), *self.head.parameters()], 0.1)
        return [critic, torch.optim.SGD(self.generator.parameters(), 0.05)], [lr_scheduler.StepLR(critic, 2)]


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class Private(Net):
    """Opacus's own pattern for Lightning."""

    noise, clip = 0.5, 1.0

    def configure_optimizers(self):
        from opacus import PrivacyEngine

        self.trainer.fit_loop.setup_data()
        _, optimizer, _ = PrivacyEngine().make_private(
            module=self,
            optimizer=super().configure_optimizers(),
            data_loader=self.trainer.train_dataloader,
            noise_multiplier=self.noise,
            max_grad_norm=self.clip,
            poisson_sampling=False,
        )
        return optimizer


class SecondOrder(Net):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2)


class OldImport(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(net := Net()).body, net.head)

    def training_step(self, batch, batch_idx):
        self.log("epoch_seen", float(self.current_epoch))
        return F.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.layers(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


ZOO = [
    Net, BehindALambda, MaskedGradient, HooksAddedInEachFit, Reparametrised, SparseBuffer, MeanTeacher,
    KeepsPythonState, KeepsItsOptimiser, Thaws, Freezes, WarmsUpByHand, SizedInSetup, ReadsItsOwnLogs, GathersFeatures,
    AsksItsTrainerElsewhere, TransformsItsBatches, BringsACallback, GAN, Manual, Private, SecondOrder, OldImport,
    KeepsStateInOtherObjects, AveragesItsWeights, SlicedUnderAdam, SparseLookUp, Observes, Compiled,
]  # fmt: skip

OPTIMISERS = [
    lambda parameters: torch.optim.SGD(parameters, 0.1),
    lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9, nesterov=True, weight_decay=0.01),
    lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-3),
    lambda parameters: torch.optim.RMSprop(parameters, 0.005, eps=1e-3, momentum=0.5),
]
SCHEDULERS = [
    lambda optimizer, trainer: None,
    lambda optimizer, trainer: {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5)},
    lambda optimizer, trainer: {
        "scheduler": lr_scheduler.StepLR(optimizer, 1, 0.8),
        "interval": "step",
        "frequency": 2,
    },
    lambda optimizer, trainer: {
        "scheduler": lr_scheduler.OneCycleLR(optimizer, 0.1, trainer.estimated_stepping_batches + 4),
        "interval": "step",
    },
    lambda optimizer, trainer: {
        "scheduler": lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5),
        "monitor": "loss",
    },
]
HOOKS = {
    "on_train_start": lambda self: self.head.bias.data.mul_(0.5),
    "on_train_epoch_start": lambda self: self.body.requires_grad_(self.current_epoch > 0),
    "on_train_batch_start": lambda self, batch, index: -1 if index == 2 else None,
    "on_before_zero_grad": lambda self, optimizer: self.body[0].bias.data.add_(0.01),
    "on_after_backward": lambda self: self.head.weight.grad.mul_(0.7),
    "on_before_optimizer_step": lambda self, optimizer: self.head.bias.grad.clamp_(-0.05, 0.05),
    "backward": lambda self, loss: (2 * loss).backward(),
    "optimizer_zero_grad": lambda self, epoch, index, optimizer: optimizer.zero_grad(set_to_none=False),
    "on_train_batch_end": lambda self, *_: self.head.weight.data.clamp_(-0.3, 0.3),
    "on_train_end": lambda self: self.body[0].weight.data.mul_(0.99),
}


def random_mix(rng):
    """A module class, and options for the trainer."""
    optimiser, scheduler = rng.choice(OPTIMISERS), rng.choice(SCHEDULERS)

    def configure_optimizers(self):
        optimizer = optimiser(self.parameters())
        config = scheduler(optimizer, self.trainer) if scheduler is not SCHEDULERS[0] else None
        return {"optimizer": optimizer, "lr_scheduler": config} if config else optimizer

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := Net.training_step(self, batch, batch_idx), on_step=False, on_epoch=True)
        return loss

    members = dict(rng.sample(sorted(HOOKS.items()), rng.randrange(4)))
    kind = type("Mix", (Net,), members | {"configure_optimizers": configure_optimizers, "training_step": training_step})
    work = rng.choice([{"local_epochs": 1}, {"local_epochs": 3}, {"local_steps": 5}])
    work = {"local_epochs": 2} if "on_train_batch_start" in members else work
    options = {"accumulate_grad_batches": rng.choice([1, 1, 2]), "gradient_clip_val": rng.choice([None, 0.3])}
    return kind, work | options
