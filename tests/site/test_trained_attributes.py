"""Plain attributes that training sets: a centre at the start of a fit, or a threshold that evaluation reads."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

from fl_lightning import ClientData, UserError
from fl_lightning.methods import DP, SecureAggregation
from oracle import stock_trainer
from support import Net, blobs, fit, flat

pytestmark = pytest.mark.filterwarnings("ignore")
TRAIN, TEST = DataLoader(blobs(24), 8), DataLoader(blobs(16, 1), 8)


class Centred(Net):
    """Deep SVDD: the centre is the mean output under the first weights."""

    def __init__(self, way):
        super().__init__()
        self.way = way
        if way == "buffer":
            self.register_buffer("centre", torch.zeros(3))
        else:
            self.centre = None

    def on_train_start(self):
        self.view = self.head.bias.data
        if {"if unset": self.centre is None, "in epoch 0": self.current_epoch == 0}.get(self.way, True):
            self.centre = self(TRAIN.dataset.tensors[0]).mean(0).detach() + 1

    def training_step(self, batch, batch_idx):
        return (self(batch[0]) - self.centre + self.view).square().mean()

    def test_step(self, batch, batch_idx):
        self.log("distance", (self(batch[0]) - self.centre).square().mean())


@pytest.mark.parametrize("way", ["always", "if unset", "in epoch 0", "buffer"])
def test_what_starts_a_kept_fit_is_computed_once(way):
    trainer = stock_trainer(stock := Centred(way), max_epochs=3)
    trainer.fit(stock, TRAIN)
    (expected,) = trainer.test(stock, TEST, verbose=False)
    options = {"clients": [ClientData(TRAIN, test=TEST)], "local_state": "keep", "out": "run"}
    fit(Centred(way), rounds=2, **options)
    last = fit(kept := Centred(way), rounds=3, resume=True, **options).history[-1]
    torch.testing.assert_close(flat(kept), flat(stock))
    assert last["clients/test/distance"] == pytest.approx(expected["distance"], rel=1e-5)


class Thresholded(Net):
    def __init__(self):
        super().__init__()
        self.threshold, self.largest = 0, []

    def training_step(self, batch, batch_idx):
        self.largest.append(batch[0].max())
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.threshold = max(self.largest)
        self.largest = []

    def validation_step(self, batch, batch_idx):
        self.log("threshold_used", float(self.threshold))


def three_sites():
    return [ClientData(blobs(size, size), val=blobs(8)) for size in (16, 24, 40)]


@pytest.mark.parametrize("options", [{}, {"local_state": "keep"}, {"devices": 2}, {"methods": [SecureAggregation()]}])
def test_a_client_is_scored_with_its_own_threshold_and_the_server_with_the_mean(options):
    own = [float(site.train.tensors[0].max()) for site in three_sites()]
    last = fit(Thresholded(), three_sites(), val=blobs(8), rounds=2, **options).history[-1]
    assert last["clients/val/threshold_used"] == pytest.approx(sum(own) / 3)
    mean = (16 * own[0] + 24 * own[1] + 40 * own[2]) / 80
    assert (last["val/threshold_used"], last["attributes/threshold"]) == pytest.approx((mean, mean))


def test_a_client_that_has_not_trained_is_said_to_have_the_initial_value(caplog):
    trainer = fit(Thresholded(), three_sites(), rounds=1, clients_per_round=1)
    assert [own["val/threshold_used"] for own in trainer.client_metrics.values()].count(0) == 2
    assert "initial value of threshold until it has trained once" in caplog.text


class Softens(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature, self.stage = torch.tensor(1.0), 0

    def cool(self):
        self.temperature = self.temperature / 2

    def forward(self, logits):
        return logits / self.temperature.to(logits) + [0, 1, 2, 3][self.stage]


class Advances(Callback):
    def on_train_epoch_start(self, trainer, module):
        module.last.stage = trainer.current_epoch


class Anneals(Net):
    def __init__(self):
        super().__init__()
        self.last = Softens()

    def configure_callbacks(self):
        return Advances()

    def on_train_epoch_start(self):
        self.last.cool()

    def validation_step(self, batch, batch_idx):
        self.log("mean_logit", self.last(self(batch[0])).mean())


def test_values_that_are_annealed_in_a_layer_reach_the_server():
    trainer = stock_trainer(stock := Anneals(), max_epochs=3)
    trainer.fit(stock, TRAIN)
    (expected,) = trainer.validate(stock, TEST, verbose=False)
    last = fit(Anneals(), [TRAIN], val=TEST, local_state="keep").history[-1]
    assert last["val/mean_logit"] == pytest.approx(expected["mean_logit"], rel=1e-5)


class Prototypes(Net):
    means = None

    def on_train_epoch_end(self):
        self.means = self.head.weight.detach().mean(1)

    def validation_step(self, batch, batch_idx):
        self.log("has_means", float(self.means is not None))


def test_what_cannot_reach_the_server_is_refused_by_name():
    with pytest.raises(UserError, match=r"changes the module's means.*float buffer"):
        fit(Prototypes(), val=blobs(8, 7))
    with pytest.raises(UserError, match=r"changes the module's threshold.*private run"):
        fit(Thresholded(), val=blobs(8, 7), methods=[DP(noise_multiplier=1.0, clip=1.0)])
    assert fit(Prototypes(), three_sites()).history[-1]["clients/val/has_means"] == 1


def test_what_evaluation_only_draws_or_assigns_itself_is_left_alone():
    class Draws(Net):
        def forward(self, x):
            self.hidden = self.body(x)
            return self.head(self.hidden)

        def training_step(self, batch, batch_idx):
            self.images = batch[0]
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1])

        def on_validation_epoch_end(self):
            if hasattr(self, "images"):
                print(self.images.shape)

    last = fit(Draws(), val=blobs(8, 7)).history[-1]
    assert "val/loss" in last and not any(column.startswith("attributes/") for column in last)


@pytest.mark.parametrize("returned", ["logged score", "Metric", "accuracy", "logged error", "unlogged loss"])
def test_a_returned_value_is_the_loss_unless_it_is_another_score(returned):
    class Returns(Net):
        def __init__(self):
            super().__init__()
            self.recall = MulticlassAccuracy(3, average="macro")

        def test_step(self, batch, batch_idx):
            logits = self(batch[0])
            values = {"logged score": logits.mean(), "Metric": self.recall(logits, batch[1])}
            values["accuracy"] = (logits.argmax(1) == batch[1]).float().mean()
            values |= {"logged error": logits.square().mean(), "unlogged loss": F.cross_entropy(logits, batch[1])}
            self.log_dict({"margin": values["logged score"], "recall": self.recall, "mse": values["logged error"]})
            return values[returned]

    last = fit(Returns(), test=TEST, rounds=1).history[-1]
    assert ("test/loss" in last) == (returned in ("logged error", "unlogged loss"))


@pytest.mark.parametrize("work", [{"local_epochs": 2}, {"local_steps": 4}], ids=str)
def test_a_step_sees_the_progress_of_a_kept_fit_and_an_annealed_hyperparameter(work):
    class Reports(Net):
        def on_train_epoch_start(self):
            self.hparams.weight = self.current_epoch / 10

        def validation_step(self, batch, batch_idx):
            seen = {"epoch_seen": self.current_epoch, "step_seen": self.global_step, "weight": self.hparams.weight}
            self.log_dict({name: float(value) for name, value in seen.items()})

    (module := Reports()).hparams.weight = 0.0
    history = fit(module, [ClientData(TRAIN, val=TEST)], val=TEST, local_state="keep", **work).history
    steps = [6, 12, 18] if "local_epochs" in work else [4, 8, 12]
    for row, step in zip(history, steps, strict=True):
        epoch = (step - 1) // len(TRAIN)
        for place in ("val", "clients/val"):
            seen = [row[f"{place}/{name}"] for name in ("epoch_seen", "step_seen", "weight")]
            assert seen == pytest.approx([epoch, step, epoch / 10])


def test_a_shared_step_that_updates_an_attribute_trains_as_in_lightning():
    class Averages(Net):
        weight = 1.0

        def shared_step(self, batch):
            self.weight = 0.5 * self.weight + float(batch[1].float().mean())
            return self.weight * F.cross_entropy(self(batch[0]), batch[1])

        def training_step(self, batch, batch_idx):
            return self.shared_step(batch)

        def validation_step(self, batch, batch_idx):
            return self.shared_step(batch)

    stock_trainer(stock := Averages(), num_sanity_val_steps=0, max_epochs=3).fit(stock, TRAIN, TEST)
    fit(kept := Averages(), [ClientData(TRAIN, val=TEST)], local_state="keep")
    torch.testing.assert_close(flat(kept), flat(stock))


def test_a_callback_that_wants_data_on_the_server_is_told_where_to_run():
    class Weighs(Callback):
        def on_train_start(self, trainer, module):
            module.weights = trainer.datamodule.class_weights()

    with pytest.raises(UserError, match=r"Weighs reads trainer.datamodule.*configure_callbacks"):
        fit(Net(), callbacks=[Weighs()])
