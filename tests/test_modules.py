"""Ordinary LightningModules, unmodified, as clients."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassF1Score

from fl_lightning import UserError
from fl_lightning.methods import AFL, MOON, FedEGG, FedNTD, FedProx, Scaffold
from support import Net, blobs, federation, fit, flat, weights_after


class Busy(Net):
    """Uses much of what Lightning offers."""

    def __init__(self):
        super().__init__()
        self.train_f1, self.test_f1 = (MulticlassF1Score(3, dist_sync_on_step=True) for _ in range(2))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {"image": 2 * batch["image"], "label": batch["label"]}

    def training_step(self, batch, batch_idx):
        logits = self(batch["image"])
        loss = F.cross_entropy(logits, batch["label"]) * (1 + self.current_epoch) / (1 + self.global_step)
        self.train_f1(logits, batch["label"])
        self.log_dict({"f1": self.train_f1, "epoch_seen": float(self.current_epoch)}, sync_dist=True)
        return {"loss": loss, "logits": logits}

    def validation_step(self, batch, batch_idx):
        self.test_f1.update(self(batch["image"]), batch["label"])
        self.log("f1", self.test_f1)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, 0.3, "norm")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def as_dicts(data):
    return [{"image": x, "label": y} for x, y in data]


@pytest.mark.filterwarnings("ignore")
def test_one_client_trains_as_lightning_would():
    data, expected = as_dicts(blobs(30)), Busy()
    Trainer(accelerator="cpu", max_epochs=4, barebones=True).fit(expected, DataLoader(data, 30))
    torch.testing.assert_close(weights_after(Busy(), [data], rounds=1, local_epochs=4, batch_size=30), flat(expected))


def test_logs_and_metrics_are_the_same_on_any_worker_count():
    clients, test, runs = list(map(as_dicts, federation())), blobs(600), []
    for devices in (1, 3):
        module = Busy()
        runs.append(fit(module, clients, as_dicts(test), devices=devices, local_epochs=2).history[-1])
    assert all(runs[0][name] == runs[1][name] for name in ("train/f1", "test/f1", "test/loss", "test/accuracy"))
    assert runs[0]["train/epoch_seen"] == 0.5
    assert runs[0]["test/f1"] == pytest.approx(
        float(MulticlassF1Score(3)(module(2 * test.tensors[0]), test.tensors[1]))
    )


def test_methods_find_features_in_a_module_with_dict_batches():
    methods = [AFL(), MOON(), FedNTD(), Scaffold(), FedEGG(as_dicts(blobs(30, classes=(3, 4, 5))), tau=9)]
    history = fit(Busy(), list(map(as_dicts, federation())), as_dicts(blobs(200)), methods=methods).history
    assert history[0]["test/accuracy"] > 0.7 and history[-1]["fedegg/guided"] == 1


def test_regression_reports_the_modules_own_loss():
    class Regression(Net):
        def training_step(self, batch):
            return F.mse_loss(self(batch[0]), batch[1])

    data = [TensorDataset(client.tensors[0], client.tensors[0][:, :3]) for client in federation()]
    last = fit(module := Regression(), data[1:], data[0], methods=[FedProx()]).history[-1]
    assert (
        last["test/loss"] == pytest.approx(module.training_step(data[0].tensors).item()) and "test/accuracy" not in last
    )


def test_a_step_that_prepares_its_inputs_is_evaluated_through_that_step():
    class Flattens(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step([batch[0].flatten(1), batch[1]], batch_idx)

    data = [TensorDataset(client.tensors[0].view(-1, 2, 3), client.tensors[1]) for client in federation()]
    assert (
        fit(Flattens(), data, data[0]).summary["test_accuracy"]
        == fit(Net(), test=federation()[0]).summary["test_accuracy"]
    )


@pytest.mark.parametrize("kind", ["lbfgs", "plateau", "late gradient"])
def test_other_optimisers_learn(kind):
    class Other(Net):
        def training_step(self, batch, batch_idx):
            self.head.requires_grad_(kind != "late gradient" or batch_idx > 0)
            return super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            if kind == "lbfgs":
                return torch.optim.LBFGS(self.parameters(), 0.3, max_iter=3)
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "val_loss"}
            ]

    assert fit(Other(), federation((40, 40)), blobs(200), batch_size=20, local_epochs=2).summary["test_accuracy"] > 0.7


def test_what_cannot_work_is_refused_before_training():
    class Two(Net):
        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.body, self.head)]

    manual = Net()
    manual.automatic_optimization = False
    for module, message in (
        (Two(), "2 optimisers"),
        (manual, "manual optimisation"),
        (nn.Linear(6, 3), "LightningModule"),
    ):
        with pytest.raises(UserError, match=message):
            fit(module, devices=2)


@pytest.mark.parametrize(("random_layer", "skipped"), [(False, True), (True, False)])
def test_a_frozen_backbone_runs_once_unless_something_in_it_is_random(random_layer, skipped, caplog):
    def frozen():
        module = Net(dropout=0.5 * random_layer)
        module.body.requires_grad_(False)
        return module

    clients, test, module = federation(), blobs(50), frozen()
    fast = fit(module, clients, test, methods=[FedNTD()], devices=2)
    assert ("computed once" in caplog.text) == skipped
    # Lists are datasets that might be random, so they take the long way.
    slow = fit(reference := frozen(), [list(client) for client in clients], list(test), methods=[FedNTD()])
    torch.testing.assert_close(flat(module), flat(reference))
    assert fast.history[-1]["test/loss"] == pytest.approx(slow.history[-1]["test/loss"], rel=1e-5)
