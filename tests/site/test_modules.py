"""Ordinary LightningModules, unmodified, as clients."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassF1Score

import zoo
from fl_lightning import UserError
from fl_lightning.methods import AFL, MOON, FedAdam, FedDyn, FedEGG, FedNova, FedNTD, FedProx, Scaffold, built_in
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
    assert all(runs[0][name] == runs[1][name] for name in ("train/f1", "test/f1", "test/accuracy"))
    assert "test/loss" not in runs[0]  # its validation_step gives none, and training_step does not stand in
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
            self.log("loss", loss := super().training_step(batch, batch_idx))
            return loss

        def configure_optimizers(self):
            if kind == "lbfgs":
                return torch.optim.LBFGS(self.parameters(), 0.3, max_iter=3)
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer), "monitor": "loss"}
            ]

    assert fit(Other(), federation((40, 40)), blobs(200), batch_size=20, local_epochs=2).summary["test_accuracy"] > 0.7


@pytest.mark.parametrize(
    ("kind", "loop"),
    [
        (Net, "the built-in loop"),
        (zoo.MeanTeacher, "the built-in loop"),
        (zoo.Freezes, "since it has on_train_epoch_end"),
    ],
)
def test_the_run_says_which_loop_it_takes(kind, loop, caplog):
    fit(kind(), rounds=1, enable_progress_bar=True)
    assert loop in caplog.text


class TwoOptimisers(Net):
    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.body, self.head)]


class WaitsForValidation(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": ReduceLROnPlateau(optimizer, "max"), "monitor": "val_accuracy"}]


class TrainsALooseTensor(Net):
    def configure_optimizers(self):
        return torch.optim.SGD([*self.parameters(), torch.zeros(3, requires_grad=True)], 0.1)


class SparselyOptimised(Net):
    def configure_optimizers(self):
        return torch.optim.SparseAdam(self.parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("module", "methods", "message"),
    [
        (nn.Linear(6, 3), [], "LightningModule"),
        (TwoOptimisers(), [], "multiple optimizers is only supported with manual"),
        (WaitsForValidation(), [], "val_accuracy(.|\n)*needs validation data"),
        (TrainsALooseTensor(), [], r"shape \(3,\) that is none of its parameters"),
        (zoo.GAN(), [FedNova()], "FedNova needs one optimiser, but GAN has 2"),
        (zoo.Manual(), [FedNTD()], "FedNTD needs the loss of training_step"),
        (zoo.Private(), [MOON()], "MOON .* Opacus"),
        (zoo.BehindALambda(), [MOON()], "MOON needs a copy of the model.* closure"),
        (zoo.Reparametrised(), [FedNTD()], "FedNTD needs a copy of the model.* cannot be copied"),
        (SparselyOptimised(), [Scaffold()], "Scaffold .* SparseAdam"),
    ],
)
def test_what_cannot_work_is_refused_before_training(module, methods, message):
    before = flat(module)
    with pytest.raises(UserError, match=message):
        fit(module, methods=methods, devices=2, out="run")
    assert torch.equal(flat(module), before) and not Path("run/metrics.csv").exists()


def test_a_module_that_grows_in_training_is_refused():
    class Grows(Net):
        def on_train_epoch_end(self):
            self.extra = nn.Linear(1, 1, bias=False)

    with pytest.raises(UserError, match=r"adds, removes or reshapes Linear\.weight"):
        fit(Grows())


class Hooked(Net):
    def on_train_start(self):
        pass


class NoNoise(zoo.Private):
    noise, clip = 0.0, 1e6


class FreezesLikeThaws(Net):
    on_train_epoch_start = zoo.HOOKS["on_train_epoch_start"]


class StartsFrozen(FreezesLikeThaws):
    def __init__(self):
        super().__init__()
        self.body.requires_grad_(False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", sorted(set(built_in()) - {"fedegg", "fedftg", "fedexlora"})
)  # these need data or a model of their own kind
def test_every_method_does_the_same_in_both_loops(name):
    arguments = {"fedcl": {"generator_steps": 2}, "fedgen": {"generator_steps": 2}, "fedrep": {"head_epochs": 1}}
    quick = (arguments | {"dp": {"noise_multiplier": 0, "clip": 0.1}, "krum": {"faulty": 0}}).get(name, {})
    options = {"local_epochs": 2, "lr_schedule": lambda number: 1 / (1 + number)}
    lean, by_trainer = (
        weights_after(kind(momentum=0.5), methods=[built_in()[name](**quick)], **options) for kind in (Net, Hooked)
    )
    torch.testing.assert_close(by_trainer, lean, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "like"), [(zoo.Manual, Net), (NoNoise, Net), (StartsFrozen, FreezesLikeThaws)])
def test_corrections_reach_manual_wrapped_and_thawed_training(kind, like):
    options = {"clients": federation((16, 24)), "local_epochs": 2, "lr_schedule": lambda _: 0.5}
    result, expected = (
        weights_after(own(), methods=[FedProx(1), Scaffold(), FedAdam()], **options) for own in (kind, like)
    )
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)


def test_each_of_a_gans_optimisers_gets_the_proximal_term_once():
    class Penalised(zoo.GAN):
        def on_train_start(self):
            self.start = flat(self)

        def manual_backward(self, loss):
            now = torch.cat([parameter.flatten() for parameter in self.parameters()])
            super().manual_backward(loss + (now - self.start).square().sum())

    torch.testing.assert_close(weights_after(zoo.GAN(), methods=[FedProx(2)]), weights_after(Penalised()))


@pytest.mark.parametrize("method", [FedProx(1), Scaffold(), FedDyn()], ids=lambda method: method.name)
def test_sparse_embeddings_train_like_dense_ones(method):
    def embedding(sparse):
        module = Net()
        module.body[0] = nn.Embedding.from_pretrained(torch.eye(3, 8), freeze=False, sparse=sparse)
        return module

    clients = [TensorDataset(client.tensors[1], client.tensors[1]) for client in federation()]
    torch.testing.assert_close(
        *(weights_after(embedding(sparse), clients, methods=[method]) for sparse in (True, False))
    )


def test_a_sparse_buffer_does_not_stop_a_checkpoint():
    fit(zoo.SparseBuffer(), rounds=1, out="run")
    assert torch.equal(weights_after(zoo.SparseBuffer(), out="run", resume=True), weights_after(zoo.SparseBuffer()))


def test_the_rounds_factor_multiplies_a_rate_that_the_module_sets():
    class Halved(zoo.WarmsUpByHand):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.param_groups[0]["lr"] /= 2
            super().optimizer_step(epoch, batch_idx, optimizer, closure)

    scheduled = weights_after(zoo.WarmsUpByHand(), lr_schedule=lambda _: 0.5, local_state="reset")
    assert torch.equal(scheduled, weights_after(Halved(), local_state="reset"))


@pytest.mark.parametrize("hook", ["setup", "configure_model"])
def test_layers_that_a_hook_builds_are_built_once(hook):
    def build(self, stage=None):
        self.head = Net().head

    module = type("Late", (Net,), {hook: build})()
    del module.head
    assert torch.equal(weights_after(module, devices=2), weights_after(Hooked()))


@pytest.mark.parametrize("kind", [Net, Hooked])
def test_logged_values_keep_their_reduction(kind):
    class Logs(kind):
        def training_step(self, batch, batch_idx):
            for reduction in ("sum", "max", "min", "mean"):
                self.log(reduction, float(len(batch[1])), reduce_fx=reduction)
            return super().training_step(batch, batch_idx)

    row = fit(Logs(), federation((20, 12)), devices=2).history[-1]
    assert [row[f"train/{name}"] for name in ("sum", "max", "min", "mean")] == pytest.approx([32, 8, 4, 224 / 32])


def test_what_cannot_leave_a_client_is_said(caplog):
    class Writes(Net):
        def on_train_epoch_end(self):
            self.logger.log_metrics({"number": 3})
            self.logger.experiment.add_image("picture", torch.zeros(3, 2, 2))

    assert fit(Writes()).history[-1]["train/number"] == 3
    assert caplog.text.count("self.logger.experiment is dropped") == 1


def test_frozen_batchnorm_stays_frozen_when_a_hook_calls_train():
    module = type("Trains", (Net,), {"on_train_epoch_start": lambda self: self.train() and None})(norm=True)
    fit(module, batchnorm="frozen")
    assert not module.body[1].running_mean.any()


def test_ctrl_c_inside_lightnings_trainer_keeps_the_last_round():
    visits = []

    class Interrupted(Hooked):
        def on_train_end(self):
            visits.append(1)
            if len(visits) == 6:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(module := Interrupted(), out="run")
    assert torch.equal(flat(module), weights_after(Hooked(), rounds=1))
    assert torch.equal(weights_after(Interrupted(), out="run", resume=True), weights_after(Hooked()))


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
