"""Scores are those of the model as `eval()` leaves it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.models.feature_extraction import create_feature_extractor

from fl_lightning import UserError, load_model
from support import Net, blobs, fit, flat, weights_after


def by_class():
    """Statistics of such batches are far from the running ones."""
    test = blobs(90, 9)
    return TensorDataset(*test[test.tensors[1].argsort(stable=True)])


def true_scores(module, test):
    logits, labels = module.eval()(test.tensors[0]).detach(), test.tensors[1]
    return float((logits.argmax(1) == labels).double().mean()), float(F.cross_entropy(logits, labels))


class Habit(Net):
    def training_step(self, batch, batch_idx):
        self.train()
        return super().training_step(batch, batch_idx)


class HabitOfOneLayer(Net):
    def training_step(self, batch, batch_idx):
        self.body[1].train()
        return super().training_step(batch, batch_idx)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Identity()

    def forward(self, x):
        return self.out(F.dropout(x, 0.5, self.training))


class Traced(Net):
    """torchvision's feature extractor swaps its graph in `train`."""

    def __init__(self, **options):
        super().__init__(**options)
        self.traced = create_feature_extractor(Dropping(), ["out"])

    def forward(self, x):
        return super().forward(self.traced(x)["out"])


class TracedAndValidated(Traced):
    def validation_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])


class ValidatesInTrainingMode(Net):
    def validation_step(self, batch, batch_idx):
        self.train()
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))
        self.eval()


class SwitchesAfterwards(Net):
    def validation_step(self, batch, batch_idx):
        self.eval()
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))
        self.train()


@pytest.mark.parametrize(
    "kind", [Habit, HabitOfOneLayer, Traced, TracedAndValidated, ValidatesInTrainingMode, SwitchesAfterwards]
)
def test_scores_are_those_of_eval_mode_and_evaluating_changes_no_training(kind, caplog):
    row = fit(module := kind(norm=True), None, by_class(), eval_batch_size=30).history[-1]
    assert torch.equal(flat(module), weights_after(kind(norm=True)))
    if kind is ValidatesInTrainingMode:
        assert not [name for name in row if name.startswith("test/")]
    else:
        assert (row["test/accuracy"], row["test/loss"]) == pytest.approx(true_scores(module, by_class()))
    assert ("test/val_loss" in row) == (kind is SwitchesAfterwards)
    assert ("in training mode, so its scores are left out" in caplog.text) == (kind is ValidatesInTrainingMode)


def test_a_step_that_sets_the_flag_itself_gives_no_loss(caplog):
    class SetsTheFlag(Net):
        def training_step(self, batch, batch_idx):
            self.body[1].training = True
            return super().training_step(batch, batch_idx)

    row = fit(module := SetsTheFlag(norm=True), None, by_class(), eval_batch_size=30).history[-1]
    assert "test/loss" not in row and "it sets `training` on body.1" in caplog.text
    assert row["test/accuracy"] == true_scores(module, by_class())[0]


def test_lightnings_own_hook_may_choose_another_mode():
    class Sampling(Net):
        def on_validation_model_eval(self):
            self.eval()
            self.body[3].train()

        def validation_step(self, batch, batch_idx):
            self.log("spread", torch.stack([self(batch[0]) for _ in range(4)]).std(0).mean())

    assert fit(Sampling(dropout=0.5), None, blobs(30), rounds=1).history[0]["test/spread"] > 0.05


class Merging(nn.Linear):
    """An adapter that `eval` adds to its frozen weight, and `train` takes off again."""

    def __init__(self, size):
        super().__init__(size, size, bias=False)
        self.weight = nn.Parameter(torch.eye(size), requires_grad=False)
        self.adapter, self.is_merged = nn.Parameter(torch.full((size, size), 0.25)), False

    def train(self, mode=True):
        if mode == self.is_merged:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight if self.is_merged else self.weight + self.adapter)


class Adapted(Net):
    def __init__(self):
        super().__init__()
        self.body.insert(0, Merging(6))


class AdaptedAndValidated(Adapted):
    validation_step = TracedAndValidated.validation_step


@pytest.mark.parametrize("kind", [Adapted, AdaptedAndValidated])
@pytest.mark.parametrize("training", [True, False])
def test_a_layer_that_merges_its_weights_in_eval_mode(kind, training):
    fit(unscored := kind())
    expected = pytest.approx(true_scores(unscored, by_class()), abs=1e-5)
    trainer = fit(module := kind().train(training), None, by_class(), out="run", devices=2)
    assert module.training == training
    assert (trainer.summary["test_accuracy"], trainer.summary["test_loss"]) == expected
    for model in (module, trainer.client_model(0), load_model("run", module=kind().eval())):
        assert true_scores(model, by_class()) == expected


def test_a_buffer_that_takes_its_shape_from_a_batch_is_refused_by_name():
    class Observed(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("peaks", torch.zeros(0))

        def forward(self, x):
            self.peaks.resize_(6).copy_(x.amax(0))
            return super().forward(x)

    with pytest.raises(UserError, match="peaks"):
        fit(Observed(), None, blobs(9))
