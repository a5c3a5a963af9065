"""What cannot reach a client, or cannot be restored between clients, is refused."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from fl_lightning import UserError
from oracle import stock_trainer
from support import Net, blobs, fit, flat, weights_after

pytestmark = pytest.mark.filterwarnings("ignore")


class Cycles(Net):
    def on_train_start(self):
        self.scales = itertools.cycle([1.0, 0.5, 0.25])

    def training_step(self, batch, batch_idx):
        return next(self.scales) * super().training_step(batch, batch_idx)


class Validates(Net):
    def validation_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])


def test_an_iterator_that_clients_would_share_is_refused():
    module = Net()
    module.scales = itertools.cycle([1.0, 0.5])
    with pytest.raises(UserError, match=r"scales is an iterator.*on_train_start"):
        fit(module)


def test_an_exhausted_generator_is_harmless():
    module = Net()
    module.sizes = (size for size in (1, 2))
    list(module.sizes)
    assert torch.equal(weights_after(module), weights_after())


def test_an_iterator_made_as_training_starts_trains_as_under_lightning():
    stock_trainer(stock := Cycles(), max_epochs=2).fit(stock, DataLoader(blobs(32), 8))
    fit(ours := Cycles(), [DataLoader(blobs(32), 8)], rounds=1, local_epochs=2)
    torch.testing.assert_close(flat(ours), flat(stock))


def test_such_an_iterator_is_refused_where_the_fit_goes_on():
    with pytest.raises(UserError, match='local_state="keep" cannot store the position of the iterator scales'):
        fit(Cycles(), local_state="keep")


def test_such_an_iterator_needs_an_evaluation_step():
    with pytest.raises(UserError, match=r"scales is an iterator.*Add a validation_step"):
        fit(Cycles(), test=blobs(20))
    assert fit(type("Both", (Cycles, Validates), {})(), test=blobs(20)).summary["test_loss"] > 0


class HalvesTheRate(Validates):
    def on_validation_epoch_end(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] /= 2


def test_a_rate_that_the_servers_validation_sets_is_refused():
    with pytest.raises(UserError, match=r"val= is on the server.*lr_schedule"):
        fit(HalvesTheRate(), val=blobs(20))


def test_the_test_set_steers_no_rate(caplog):
    assert torch.equal(weights_after(HalvesTheRate(), test=blobs(20)), weights_after())
    assert "clients keep their rate" in caplog.text


class Keeps(Validates):
    def __init__(self):
        super().__init__()
        self.class_weights, self.stages = torch.ones(3), ["warm"]
        self.outputs, self.mean_loss, self.features = [], MeanMetric(), None
        prune.identity(self.body[0], "weight")

    def forward(self, x):
        self.features = self.body(x)
        return self.head(self.features)

    def validation_step(self, batch, batch_idx):
        self.outputs.append(super().validation_step(batch, batch_idx))
        self.mean_loss.update(self.outputs[-1])


@pytest.mark.parametrize(
    ("name", "assign"),
    [
        ("class_weights", lambda module: setattr(module, "class_weights", torch.rand(3))),
        ("stages", lambda module: setattr(module, "stages", [])),
        ("body.2", lambda module: module.body.__setitem__(2, nn.ReLU())),
    ],
)
def test_what_a_callback_assigns_and_no_client_gets_is_refused(name, assign):
    with pytest.raises(UserError, match=f"LambdaCallback assigns a .* to the module's {name}"):
        fit(Keeps(), callbacks=[LambdaCallback(on_train_epoch_end=lambda _, module: assign(module))])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("class_weights", lambda module: module.class_weights.mul_(2)),
        ("stages", lambda module: module.stages.append("hot")),
        ("mask", lambda module: setattr(module, "mask", torch.zeros(3))),
        ("teacher", lambda module: setattr(module, "teacher", torch.rand(3))),
    ],
)
def test_what_a_callback_changes_in_place_or_adds_is_refused_too(name, change):
    module = Keeps()
    module.register_buffer("mask", torch.ones(3), persistent=False)
    with pytest.raises(UserError, match=f"LambdaCallback .* the module's {name}"):
        fit(module, callbacks=[LambdaCallback(on_train_epoch_end=lambda _, module: change(module))])


def test_a_callback_may_run_the_model_read_a_metric_and_empty_the_outputs():
    losses = []

    def look(_, module):
        module(torch.ones(2, 6))
        losses.append(float(module.mean_loss.compute()))
        module.mean_loss.reset()
        module.outputs = []

    weights = weights_after(Keeps(), val=blobs(20), callbacks=[LambdaCallback(on_validation_end=look)])
    assert torch.equal(weights, weights_after(Keeps())) and losses[-1] < losses[0]
