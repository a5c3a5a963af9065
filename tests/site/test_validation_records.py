"""What validation leaves on the module, and where the Trainer shows what it logged."""

import csv
import math
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback, LightningDataModule
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, MinMetric

import zoo
from fl_lightning import ClientData
from fl_lightning.report.runs import Run
from oracle import stock_trainer
from support import Net, blobs, fit, flat

pytestmark = pytest.mark.filterwarnings("ignore")


def sites():
    """Each has one class, so its locally trained model does far better on it than the global model."""
    return [ClientData(*(blobs(24, seed + label, classes=(label,)) for seed in (0, 3, 6))) for label in range(3)]


class Validates(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))


class KeepsTheBest(Validates):
    def __init__(self):
        super().__init__()
        self.metrics = nn.ModuleDict({"loss": MeanMetric(), "best": MinMetric()})
        self.best, self.best_tensor, self.losses = math.inf, torch.tensor(math.inf), []

    def training_step(self, batch, batch_idx):
        self.metrics["loss"](loss := super().training_step(batch, batch_idx))
        return loss

    def on_train_epoch_end(self):
        self.log("validations", float(len(self.losses)))

    def on_validation_epoch_end(self):
        loss = self.trainer.callback_metrics["val_loss"]
        self.metrics["best"](loss)
        self.best = min(self.best, float(loss))
        self.best_tensor.clamp_(max=float(loss))
        self.losses.append(float(loss))
        self.log_dict({"in_metric": self.metrics["best"].compute(), "in_number": self.best})
        self.log_dict({"in_tensor": self.best_tensor, "in_list": min(self.losses)})

    def configure_optimizers(self):
        plateau = ReduceLROnPlateau(optimizer := super().configure_optimizers())
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}


def test_a_best_score_of_the_locally_trained_model_is_kept_and_not_reported():
    fit(KeepsTheBest(), sites(), local_state="keep", rounds=2, out="run")
    history = fit(KeepsTheBest(), sites(), local_state="keep", rounds=3, out="run", resume=True).history
    assert [row["train/validations"] for row in history] == [1, 2, 3]
    assert_bests_are_of_the_reported_losses("run")


def assert_bests_are_of_the_reported_losses(folder):
    best = defaultdict(lambda: math.inf)
    with Path(folder, "clients.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            best[row["client"]] = min(best[row["client"]], float(row["val/loss"]))
            logged = [float(row[f"val/in_{place}"]) for place in ("metric", "number", "tensor", "list")]
            assert logged == pytest.approx([best[row["client"]]] * 4)
    assert len(best) == 3


@pytest.mark.parametrize("devices", [1, 2])
def test_a_client_remembers_its_best_score_between_evaluations(devices):
    class GetsWorse(KeepsTheBest):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, maximize=True)

    fit(GetsWorse(), sites(), rounds=2, out="run", devices=devices)
    last = fit(GetsWorse(), sites(), rounds=3, out="run", resume=True).history[-1]
    assert last["clients/val/in_number"] < last["clients/val/loss"]
    assert_bests_are_of_the_reported_losses("run")


def test_a_metric_that_is_reset_gives_a_client_no_state():
    class Averages(Net):
        def __init__(self):
            super().__init__()
            self.mean, self.outputs = MeanMetric(), []

        def validation_step(self, batch, batch_idx):
            self.outputs.append(self.mean(self(batch[0]).mean()))
            self.log("mean", self.mean)

        def on_validation_epoch_end(self):
            self.outputs = []

    fit(Averages(), sites(), out="averages")
    fit(KeepsTheBest(), sites(), out="best")
    assert [len(list(Path(run).rglob("client-*"))) for run in ("averages", "best")] == [0, 3]


def test_what_validation_assigns_and_training_reads_steers_the_fit():
    class Reweighs(Validates):
        weight = 1.0

        def training_step(self, batch, batch_idx):
            return self.weight * super().training_step(batch, batch_idx)

        def on_validation_epoch_end(self):
            self.weight /= 2

    train, val = DataLoader(blobs(24), 8), DataLoader(blobs(24, 1), 8)
    stock_trainer(stock := Reweighs(), num_sanity_val_steps=0, max_epochs=3).fit(stock, train, val)
    fit(module := Reweighs(), [ClientData(train, val)], rounds=1, local_epochs=3)
    torch.testing.assert_close(flat(module), flat(stock))


def test_what_validation_sets_for_the_model_to_compute_with_is_scored():
    class Sharpens(KeepsTheBest):
        scale = 1.0

        def forward(self, x):
            return super().forward(x) * self.scale

        def on_validation_epoch_end(self):
            self.scale *= 2

    train, val = DataLoader(blobs(24), 8), DataLoader(blobs(24, 1), 8)
    trainer = stock_trainer(stock := Sharpens(), num_sanity_val_steps=0, max_epochs=2)
    trainer.fit(stock, train, val)
    (expected,) = trainer.validate(stock, val, verbose=False)
    history = fit(Sharpens(), [ClientData(train, val)], local_state="keep", rounds=2).history
    assert history[-1]["clients/val/loss"] == pytest.approx(expected["val_loss"])


class Tunes(Net):
    def __init__(self, place):
        super().__init__()
        if place == "buffer":
            self.register_buffer("threshold", torch.tensor(0.5))
        else:
            self.threshold = torch.tensor(0.5)

    def validation_step(self, batch, batch_idx):
        self.threshold = self(batch[0]).median()

    def test_step(self, batch, batch_idx):
        self.log("threshold", self.threshold)


@pytest.mark.parametrize("place", ["attribute", "buffer"])
def test_test_step_gets_what_validation_has_tuned(place):
    clients, val = sites(), blobs(24, 9)
    clients[2] = ClientData(clients[2].train, test=clients[2].test)
    trainer = fit(module := Tunes(place), clients, blobs(24, 10), val, batch_size=24)
    medians = [module(data.tensors[0]).median().item() for data in (val, clients[0].val, clients[1].val)]
    assert trainer.history[-1]["test/threshold"] == pytest.approx(medians[0])
    assert [own["test/threshold"] for own in trainer.client_metrics.values()] == pytest.approx([*medians[1:], 0.5])


@pytest.mark.parametrize("place", ["callback_metrics", "logged_metrics", "progress_bar_metrics"])
def test_a_callback_on_the_server_finds_the_scores(place):
    seen = []

    class Tracks(Callback):
        def on_validation_epoch_end(self, trainer, module):
            seen.append(float(getattr(trainer, place)["val_loss"]))

    history = fit(Validates(), val=blobs(20, 5), callbacks=[Tracks()]).history
    assert seen == [row["val/loss"] for row in history]


class ReadsLogged(Net):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]), prog_bar=True)

    def on_train_epoch_start(self):
        for group in self.optimizers().param_groups:
            group["lr"] = self.last_loss() / 4

    def last_loss(self):
        return float(self.trainer.logged_metrics.get("val_loss", 0.1))


class ReadsTheBar(Net):
    validation_step, on_train_epoch_start = ReadsLogged.validation_step, ReadsLogged.on_train_epoch_start

    def last_loss(self):
        return max(self.trainer.progress_bar_metrics.get(name, 0.1) for name in ["val_loss"])


@pytest.mark.parametrize("kind", [ReadsLogged, ReadsTheBar])
def test_a_training_hook_is_steered_by_the_scores_wherever_it_reads_them(kind):
    train, val = DataLoader(blobs(24), 8), DataLoader(blobs(24, 1), 8)
    stock_trainer(stock := kind(), num_sanity_val_steps=0, max_epochs=3).fit(stock, train, val)
    fit(kept := kind(), [ClientData(train, val)], local_state="keep")
    torch.testing.assert_close(flat(kept), flat(stock))


def test_batchnorms_kept_counter_makes_no_personal_model():
    fit(Validates(norm=True), sites(), local_state="keep", out="run")
    assert not Run.read(Path("run")).is_personal


def test_a_module_takes_a_datamodule_of_lightnings_other_package():
    class Data(LightningDataModule):
        def train_dataloader(self):
            return DataLoader(blobs(24), 8)

    fit(from_datamodule := zoo.OldImport(), [Data()], local_state="keep")
    fit(from_loader := zoo.OldImport(), [Data().train_dataloader()], local_state="keep")
    assert torch.equal(flat(from_datamodule), flat(from_loader))


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end"])
@pytest.mark.parametrize("place", ["val", "clients/val"])
def test_what_a_training_hook_clears_does_not_pile_up_over_the_rounds(hook, place):
    class Gathers(Net):
        def __init__(self):
            super().__init__()
            self.losses, self.means, self.history = [], {"val": MeanMetric()}, []

        def validation_step(self, batch, batch_idx):
            self.losses.append(F.cross_entropy(self(batch[0]), batch[1]).item())
            self.means["val"].update(self.losses[-1])

        def on_validation_epoch_end(self):
            self.history.append(sum(self.losses) / len(self.losses))
            self.log_dict({"listed": self.history[-1], "metric": self.means["val"].compute()})
            self.log("validations", float(len(self.history)))

        def clear(self):
            self.losses.clear()
            for mean in self.means.values():
                mean.reset()
            print(self.history)

    setattr(Gathers, hook, Gathers.clear)
    train, val = DataLoader(blobs(24), 8), DataLoader(blobs(16, 1), 8)
    stock_trainer(stock := Gathers(), num_sanity_val_steps=0, max_epochs=3).fit(stock, train, val)
    data = {"clients": [train], "val": val} if place == "val" else {"clients": [ClientData(train, val=val)]}
    history = fit(Gathers(), **data).history
    for name in ("listed", "metric"):
        assert [row[f"{place}/{name}"] for row in history] == pytest.approx(stock.history, rel=1e-5)
    assert [row[f"{place}/validations"] for row in history] == [1, 2, 3]
