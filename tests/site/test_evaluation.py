"""test/loss is the module's own, and accuracy appears only where the logits are known."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MaxMetric, SumMetric
from torchmetrics.classification import MulticlassAUROC

from fl_callbacks import AnalyticHead
from fl_lightning import FederatedTrainer, UserError
from fl_lightning.methods import AFL, Refit
from oracle import stock_trainer
from support import Net, blobs, federation, fit
from zoo import GAN, Compiled, Manual, OldImport

pytestmark = pytest.mark.filterwarnings("ignore")
TEST = blobs(700, 9)  # in three batches
X, Y = TEST.tensors


def with_step(step, **members):
    kind = type("Own", (Net,), {"training_step": lambda self, batch, _: step(self, *batch), **members})
    module = kind()
    module.side = nn.Sequential(Net(seed=2).body[0], Net(seed=2).head)
    return module


def accuracy(logits, labels=Y):
    return int((logits.argmax(1) == labels).sum()) / len(labels)


def focal(logits, y):
    return -((1 - logits.softmax(1)) * logits.log_softmax(1)).gather(1, y[:, None]).mean()


def mixup(self, x, y):
    order = torch.randperm(len(x))
    logits = self(0.6 * x + 0.4 * x[order])
    return 0.6 * F.cross_entropy(logits, y) + 0.4 * F.cross_entropy(logits, y[order])


def without_forward(self, x):
    return self.head(self.body(x))


FORWARD = Net.forward
CLASSIFIERS = {
    "smoothed": (lambda self, x, y: F.cross_entropy(self(x), y, label_smoothing=0.2), FORWARD),
    "log-softmax": (lambda self, x, y: F.nll_loss(self.forward(x).log_softmax(1), y), FORWARD),
    "focal": (lambda self, x, y: focal(self(x), y), FORWARD),
    "focal without forward": (lambda self, x, y: focal(without_forward(self, x), y), FORWARD),
    "hinge": (lambda self, x, y: F.multi_margin_loss(self(x), y), FORWARD),
    "squared": (lambda self, x, y: F.mse_loss(self(x), F.one_hot(y, 3).float()), FORWARD),
    "soft targets": (lambda self, x, y: F.cross_entropy(self(x), F.one_hot(y, 3).float()), FORWARD),
    "margin": (lambda self, x, y: F.cross_entropy(self(x) - 2 * F.one_hot(y, 3), y), FORWARD),
    "auxiliary head": (lambda self, x, y: F.cross_entropy(self(x), y) + F.cross_entropy(self.side(x), y), FORWARD),
    "two passes": (lambda self, x, y: F.cross_entropy(self(x + 1), y) + F.cross_entropy(self(x), y), FORWARD),
    "scaled inputs": (lambda self, x, y: F.cross_entropy(self(1 - x), y), lambda self, x: self(1 - x)),
    "side branch": (lambda self, x, y: F.cross_entropy(self(x) + self.side(x), y), lambda m, x: m(x) + m.side(x)),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_gets_its_own_loss_and_its_true_accuracy(name):
    step, predict = CLASSIFIERS[name]
    row = fit(module := with_step(step), test=TEST, rounds=1, devices=2).history[-1]
    assert row["test/accuracy"] == accuracy(predict(module, X))
    assert row["test/loss"] == pytest.approx(step(module, X, Y).item(), rel=1e-5)


def test_accuracy_is_not_measured_on_augmented_inputs():
    assert fit(module := with_step(mixup), test=TEST).summary["test_accuracy"] == accuracy(module(X))


def test_a_step_that_only_runs_in_training_mode_keeps_its_accuracy(caplog):
    def forward(self, x):
        return (FORWARD(self, x), self.side(x)) if self.training else FORWARD(self, x)

    def step(self, x, y):
        logits, auxiliary = self(x)
        return F.cross_entropy(logits, y) + F.cross_entropy(auxiliary, y)

    clients = federation((20, 33))
    summary = fit(module := with_step(step, forward=forward), clients, TEST).summary
    assert (summary["test_accuracy"], summary["test_loss"]) == (accuracy(module.eval()(X)), None)
    assert "no test/loss" in caplog.text


def gradient_penalty(self, x, y):
    (slope,) = torch.autograd.grad(self(x.requires_grad_()).sum(), x, create_graph=True)
    return slope.square().mean()


NO_CLASSIFIERS = {
    "autoencoder": lambda self, x, y: F.mse_loss(self(x).repeat(1, 2), x),
    "conditional decoder": lambda self, x, y: F.mse_loss(torch.cat([self(x), F.one_hot(y, 3)], 1), x),
    "regression on integers": lambda self, x, y: F.mse_loss(self(x)[:, 0], y.float()),
    "distances": lambda self, x, y: F.cross_entropy(-self(x), y[:, None].eq(torch.arange(3)).float()),
    "gradient penalty": gradient_penalty,
    "side branch by hand": lambda self, x, y: focal(without_forward(self, x) + self.side(x), y),
}


@pytest.mark.parametrize("name", NO_CLASSIFIERS)
def test_no_accuracy_is_made_up(name, caplog):
    step = NO_CLASSIFIERS[name]
    row = fit(module := with_step(step), test=TEST, rounds=1).history[-1]
    assert "test/accuracy" not in row and "no test/accuracy" in caplog.text
    assert row["test/loss"] == pytest.approx(step(module, X.clone(), Y).item(), rel=1e-5)
    with pytest.raises(UserError, match="AFL needs a classifier"):
        fit(with_step(step), methods=[AFL()])


@pytest.mark.parametrize("seed", range(8))
def test_a_hidden_layer_is_not_taken_for_the_logits_of_a_binary_classifier(seed):
    module = with_step(lambda self, x, y: F.binary_cross_entropy_with_logits(self(x)[:, 0], y.float()))
    module.head = nn.Linear(8, 1)
    module.head.weight.data = torch.randn(1, 8, generator=torch.Generator().manual_seed(seed))
    assert fit(module, federation(classes=(0, 1)), blobs(50, classes=(0, 1)), rounds=1).summary["test_accuracy"] is None


@pytest.mark.parametrize("second_task", [0, 1])
def test_another_tensor_of_the_batch_is_not_taken_for_the_labels(second_task):
    def step(self, x, y, group):
        return second_task * F.cross_entropy(self.side(x), group) + F.cross_entropy(self(x), y)

    clients = [TensorDataset(*client.tensors, client.tensors[1].clone()) for client in federation()]
    module = with_step(step if second_task else lambda self, x, y, group: F.cross_entropy(self(x), y))
    assert fit(module, clients, TensorDataset(X, Y, Y.flip(0))).summary["test_accuracy"] == accuracy(module(X))


def test_a_step_that_scales_and_augments_is_not_bypassed():
    def step(self, x, y):
        return F.cross_entropy(self(x / 50 + 1e-9 * torch.randn_like(x)), y)

    assert fit(with_step(step), test=TEST).summary["test_accuracy"] is None
    fit(module := with_step(step), rounds=1, methods=[AFL()])
    fit(expected := with_step(lambda self, x, y: F.cross_entropy(self(x / 50), y)), rounds=1, methods=[AFL()])
    assert accuracy(module(X / 50)) == pytest.approx(accuracy(expected(X / 50)), abs=0.01)


@pytest.mark.parametrize("is_used", [True, False])
def test_a_moving_average_that_the_server_would_never_see_is_refused(is_used):
    class Shadowed(Net):
        def on_fit_start(self):
            self.shadow = [parameter.detach().clone() for parameter in self.parameters()]

        def validation_step(self, batch, batch_idx):
            for parameter, shadow in zip(self.parameters(), self.shadow, strict=True) if is_used else ():
                parameter.data.copy_(shadow.data)
            self(batch[0])

    with pytest.raises(UserError, match="shadow/0, a copy of the weights") if is_used else nullcontext():
        assert fit(Shadowed(), test=TEST).summary["test_accuracy"] > 0.7


class Averaged(Net):
    """Keeps a moving average of its head, and evaluates with it in one of the two usual ways, or not at all."""

    def __init__(self, way):
        super().__init__()
        self.way, self.average = way, copy.deepcopy(self.head).requires_grad_(False)

    def on_test_start(self):
        if self.way == "swapped in":
            self.head.load_state_dict(self.average.state_dict())

    def test_step(self, batch, batch_idx):
        head = self.average if self.way == "called" else self.head
        self.log("loss", F.cross_entropy(head(self.body(batch[0])), batch[1]))


@pytest.mark.parametrize("way", ["called", "swapped in"])
@pytest.mark.parametrize(("method", "rounds"), [(AFL, 0), (Refit, 1)])
def test_a_written_head_that_evaluation_would_not_score_is_refused(method, rounds, way):
    with pytest.raises(UserError, match=f"{method.__name__} writes the weights of 'head', but test_step does not run"):
        fit(Averaged(way), test=TEST, rounds=rounds, methods=[method()])


def test_the_trial_of_a_written_head_changes_no_result():
    trainer = fit(module := Averaged("unused"), test=TEST, rounds=1, methods=[Refit()])
    fit(expected := Net(), rounds=1, methods=[Refit()])
    torch.testing.assert_close(module.head.weight, expected.head.weight, rtol=0, atol=0)
    assert trainer.history[-1]["test/loss"] == pytest.approx(F.cross_entropy(expected(X), Y).item(), rel=1e-5)


def test_the_test_stage_sets_up_for_itself_alone():
    class Staged(Net):
        def setup(self, stage):
            self.head = Net().head
            self.body.requires_grad_(stage != "test")

        def test_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1])

    result, expected = (fit(module, test=TEST).summary for module in (Staged(), Net()))
    assert result["test_loss"] == pytest.approx(expected["test_loss"], rel=1e-5)


def test_validation_sees_the_fit_around_it():
    class Looks(Net):
        def __init__(self):
            super().__init__()
            self.seen = SumMetric()

        def training_step(self, batch, batch_idx):
            self.seen.update(len(batch[1]))
            return super().training_step(batch, batch_idx)

        def on_train_epoch_end(self):
            self.log("seen", self.seen)

        def validation_step(self, batch, batch_idx):
            self.log_dict({"rate": self.optimizers().param_groups[0]["lr"], "last": float(self.trainer.max_epochs)})
            self.log("again", self.trainer.callback_metrics["seen"])

    row = fit(Looks(), federation((20, 20)), TEST).history[-1]
    assert [row[name] for name in ("test/rate", "test/last", "test/again")] == pytest.approx([0.1, 3, 20])
    assert row["train/seen"] == 20 and "test/seen" not in row


def test_a_contrastive_loss_has_no_accuracy():
    module = with_step(lambda self, x, y: F.cross_entropy(self(x) @ self(x + 1).T, torch.arange(len(x))))
    counted = TensorDataset(X[:2], torch.arange(2))  # its labels happen to be the targets
    assert fit(module, [counted], counted, rounds=1).summary["test_accuracy"] is None


@pytest.mark.parametrize("name", ["side branch", "autoencoder"])
def test_analytic_head_refuses_before_training_what_it_would_ruin(name):
    module = with_step(NO_CLASSIFIERS.get(name) or CLASSIFIERS[name][0])
    trainer = stock_trainer(module, max_epochs=1, callbacks=[AnalyticHead("after")])
    with pytest.raises(UserError, match="AnalyticHead needs a classifier"):
        trainer.fit(module, DataLoader(TEST, 32))
    assert trainer.global_step == 0


def test_afl_takes_the_features_that_the_step_sees():
    def shifted(data):
        return TensorDataset(1 - data.tensors[0], data.tensors[1])

    fit(module := with_step(CLASSIFIERS["scaled inputs"][0]), rounds=0, methods=[AFL()])
    fit(expected := Net(), list(map(shifted, federation())), rounds=0, methods=[AFL()])
    torch.testing.assert_close(module.head.weight, expected.head.weight)


def test_ignored_labels_do_not_count():
    labels = torch.where(torch.arange(700) % 5 == 0, -100, Y)
    summary = fit(module := Net(), test=TensorDataset(X, labels)).summary
    assert summary["test_accuracy"] == accuracy(module(X)[labels >= 0], labels[labels >= 0])


def test_labels_in_a_column_and_under_any_key():
    def rows(data):
        return [{"grade": y[None], "scan": x} for x, y in data]

    class Graded(Net):
        def training_step(self, batch, batch_idx):
            labels = batch.pop("grade")
            return F.cross_entropy(self(batch["scan"]), labels.squeeze(1))

    summary = fit(module := Graded(), list(map(rows, federation())), rows(TEST)).summary
    assert summary["test_accuracy"] == accuracy(module(X))


class Validated(Net):
    def setup(self, stage):
        self.scores, self.best, self.auroc = [], MaxMetric(), MulticlassAUROC(3)

    def validation_step(self, batch, batch_idx):
        self.scores.append(self(batch[0]).softmax(1))
        self.auroc.update(self.scores[-1], batch[1])
        self.log("samples", float(len(batch[1])), reduce_fx="sum")
        self.log("auroc", self.auroc)

    def on_validation_epoch_end(self):
        value = roc_auc_score(Y, torch.cat(self.scores), multi_class="ovr")
        self.scores.clear()
        self.best.update(-value)
        self.log_dict({"by_hand": value, "worst": -self.best.compute(), "val_loss": 7.0})
        if self.logger:
            self.logger.log_metrics({"direct": self.current_epoch}, self.global_step)

    def test_step(self, batch, batch_idx):
        self.scores.append(batch[1])

    def on_test_epoch_end(self):
        self.log("tested", float(len(torch.cat(self.scores))))


@pytest.mark.parametrize("devices", [1, 3])
def test_the_evaluation_hooks_see_the_whole_set(devices):
    history = fit(module := Validated(), test=TEST, devices=devices, logger=(logger := CSVLogger("."))).history
    expected = roc_auc_score(Y, module(X).softmax(1).detach(), multi_class="ovr")
    assert [history[-1][f"test/{name}"] for name in ("by_hand", "auroc")] == pytest.approx([expected] * 2)
    assert (history[-1]["test/samples"], history[-1]["test/loss"]) == (700, 7)
    assert history[-1]["test/worst"] == pytest.approx(history[0]["test/by_hand"]) != pytest.approx(expected)
    assert [row.get("test/tested") for row in history] == [None, None, 700]
    assert history[-1]["test/accuracy"] == accuracy(module(X))
    assert "direct" in logger.experiment.metrics_keys


def test_evaluation_changes_no_training():
    class Queues(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(3))

        def training_step(self, batch, batch_idx):
            self.centre = 0.9 * self.centre + 0.1 * self(batch[0]).detach().mean(0)
            return F.cross_entropy(self(batch[0]) - self.centre, batch[1])

    runs = [fit(Queues(), test=test, devices=devices) for test, devices in ((None, 1), (TEST, 1), (TEST, 2))]
    assert len({run.summary["weights_sha256"] for run in runs}) == 1
    assert runs[1].summary["test_loss"] == runs[2].summary["test_loss"]


def test_what_on_train_start_prepares_is_there_in_evaluation():
    def on_train_start(self):
        self.class_weights = torch.tensor([1.0, 2.0, 3.0])

    module = with_step(
        lambda self, x, y: F.cross_entropy(self(x), y, self.class_weights), on_train_start=on_train_start
    )
    assert fit(module, test=TEST, devices=2).summary["test_accuracy"] == accuracy(module(X))


@pytest.mark.parametrize("kind", [Manual, OldImport, Compiled])
def test_manual_older_and_compiled_modules_are_scored_like_any_other(kind):
    row, expected = (fit(module, test=TEST).history[-1] for module in (kind(), Net()))
    for name in ("test/accuracy", "test/loss", "train/loss"):
        assert row[name] == pytest.approx(expected[name], rel=1e-5)


def test_a_gan_has_no_one_loss():
    trainer = fit(GAN(), test=TEST, out="run")
    assert (
        trainer.summary["test_loss"] is None is trainer.summary["test_accuracy"]
        and trainer.history[-1]["train/loss"] > 0
    )


@pytest.mark.parametrize("val", [None, blobs(9)])
def test_a_metric_is_named_after_the_data_that_it_was_measured_on(val):
    class Validates(Net):
        def validation_step(self, batch, batch_idx):
            self.log("val/size", float(len(batch[1])))

    trainer = FederatedTrainer(rounds=1, devices=1, enable_progress_bar=False)
    trainer.fit(Validates(), federation(), blobs(20), val=val)
    assert (trainer.history[-1].get("val/size"), trainer.history[-1]["test/size"]) == (9 if val else None, 20)


def test_the_model_is_scored_on_the_clients_training_data():
    clients = federation()
    trainer = FederatedTrainer(rounds=1, devices=2, eval_train_fraction=1, enable_progress_bar=False)
    trainer.fit(module := Net(), clients)
    inputs, labels = (torch.cat(column) for column in zip(*(own.tensors for own in clients), strict=True))
    expected = float((module(inputs).argmax(1) == labels).double().mean())
    assert trainer.history[-1]["clients/train/accuracy_weighted"] == pytest.approx(expected)


def test_a_module_with_metrics_of_its_own_is_not_asked_for_an_accuracy(caplog):
    module = with_step(NO_CLASSIFIERS["autoencoder"])
    type(module).validation_step = lambda self, batch, _: self.log("mae", self(batch[0]).abs().mean())
    assert "test/mae" in fit(module, test=TEST, rounds=1).history[-1] and "There is no" not in caplog.text


def test_what_training_logs_never_passes_for_a_score():
    class Misnames(Net):
        def training_step(self, batch, batch_idx):
            self.log_dict({"test/accuracy": 7.0, "val/f1": 8.0, "loss/extra": 9.0})
            return super().training_step(batch, batch_idx)

    row = fit(Misnames(), rounds=1).history[-1]
    assert (row["train/test/accuracy"], row["train/val/f1"], row["loss/extra"]) == (7, 8, 9)
    assert not {"test/accuracy", "val/f1"} & row.keys()
