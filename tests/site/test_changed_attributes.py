"""Attributes that training changes in some other way than by a plain assignment, against `fit` and then `validate`."""

import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from fl_lightning import ClientData, UserError
from oracle import stock_trainer
from support import Net, blobs, fit

pytestmark = pytest.mark.filterwarnings("ignore")
TRAIN, VAL = DataLoader(blobs(24), 8), DataLoader(blobs(16, 1), 8)


class Schedule:
    def __init__(self):
        self.value = 1.0

    def step(self):
        self.value += 0.5

    def __call__(self):
        return self.value


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 1

    def forward(self, loss):
        if self.training:
            self.calls += 1
        return loss * self.calls


class Weighted(Net):
    """Each `way` gives the validation loss a weight that has grown in training."""

    def __init__(self, way):
        super().__init__()
        self.way, self.tensor, self.items, self.table = way, torch.ones(1), [1.0], {"weight": 1.0}
        self.schedule, self.counts, self.hparams["weight"] = Schedule(), Counts(), 1.0
        self.register_buffer("unsaved", torch.ones(1), persistent=False)

    def training_step(self, batch, batch_idx):
        if self.way == "tensor":
            self.tensor.mul_(1.5)
        elif self.way == "unsaved":
            self.unsaved.add_(1)
        elif self.way == "items":
            self.items.append(2.0)
        elif self.way in ("table", "hparams"):
            getattr(self, self.way)["weight"] += 1
        elif self.way == "schedule":
            self.schedule.step()
        elif self.way == "counts":
            self.counts(0.0)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        weight = self.tensor * self.unsaved * sum(self.items) * self.table["weight"] * self.hparams["weight"]
        self.log("score", self.counts(weight * self.schedule() * F.cross_entropy(self(batch[0]), batch[1])))


def stock_score(module, epochs):
    trainer = stock_trainer(module, max_epochs=epochs)
    trainer.fit(module, TRAIN)
    return trainer.validate(module, VAL, verbose=False)[0]["score"]


NOT_AVERAGED = ["tensor", "unsaved", "items", "table", "hparams", "counts"]


@pytest.mark.parametrize("way", [*NOT_AVERAGED, "schedule"])
@pytest.mark.parametrize(("local_state", "rounds"), [(None, 1), ("keep", 2)])
def test_a_client_is_scored_with_what_its_training_has_changed(way, local_state, rounds):
    last = fit(Weighted(way), [ClientData(TRAIN, val=VAL)], rounds=rounds, local_state=local_state).history[-1]
    assert last["clients/val/score"] == pytest.approx(stock_score(Weighted(way), rounds), rel=1e-4)


def test_a_number_in_a_helper_object_reaches_the_server():
    last = fit(Weighted("schedule"), [TRAIN], val=VAL, rounds=2, local_state="keep").history[-1]
    assert last["val/score"] == pytest.approx(stock_score(Weighted("schedule"), 2), rel=1e-4)


@pytest.mark.parametrize("way", NOT_AVERAGED)
@pytest.mark.parametrize("local_state", [None, "keep"])
def test_a_score_that_the_server_would_compute_from_an_initial_value_is_refused(way, local_state):
    with pytest.raises(UserError, match=rf"changes the module's {way}.*float buffer"):
        fit(Weighted(way), [TRAIN], val=VAL, rounds=1, local_state=local_state)


class Remembers(Net):
    """The steps only gather, and a last hook logs and saves."""

    def __init__(self, first_epoch_of_use):
        super().__init__()
        self.first_epoch_of_use, self.bank, self.distances = first_epoch_of_use, torch.zeros(3), []

    def training_step(self, batch, batch_idx):
        self.bank.copy_(self(batch[0]).mean(0).detach())
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        centre = self.bank if self.current_epoch >= self.first_epoch_of_use else 0
        self.distances.append((self(batch[0]) - centre).norm())

    def on_validation_epoch_end(self):
        self.log("distance", sum(self.distances))
        self.distances.clear()
        with Path("validations.txt").open("a") as file:
            file.write(".")


@pytest.mark.parametrize("first_epoch_of_use", [0, 2, 4])
def test_a_value_is_noticed_that_only_a_last_hook_turns_into_a_score(first_epoch_of_use):
    with pytest.raises(UserError, match="changes the module's bank"):
        fit(Remembers(first_epoch_of_use), val=blobs(8, 7), rounds=5)


def test_the_trial_does_not_run_a_hook_that_writes_files():
    history = fit(Remembers(99), val=blobs(8, 7), rounds=3).history
    assert len(Path("validations.txt").read_text()) == sum("val/distance" in row for row in history)


def test_a_cache_or_a_record_that_changes_no_score_is_accepted():
    class Caches(Net):
        def __init__(self):
            super().__init__()
            self.length, self.ones, self.losses = 0, None, {"train": [], "val": []}

        def forward(self, x):
            if len(x) > self.length:
                self.length, self.ones = len(x), torch.ones(len(x), 1)
            return super().forward(x) * self.ones[: len(x)]

        def shared_step(self, batch, stage):
            self.distribution = torch.distributions.Categorical(logits=self(batch[0]))
            loss = F.cross_entropy(self(batch[0]), batch[1])
            self.losses[stage].append(loss.item())
            self.log("clock", time.perf_counter_ns() % 99991)
            return loss

        def training_step(self, batch, batch_idx):
            return self.shared_step(batch, "train")

        def validation_step(self, batch, batch_idx):
            return self.shared_step(batch, "val")

    options = {"clients": [ClientData(TRAIN, val=VAL)], "val": VAL, "rounds": 2}
    last, expected = fit(Caches(), **options).history[-1], fit(Net(), **options).history[-1]
    for column in ("val/loss", "clients/val/loss"):
        assert last[column] == pytest.approx(expected[column], rel=1e-5)


@pytest.mark.parametrize("logged_in", ["step", "last hook"])
def test_a_score_that_the_server_would_lack_is_named_or_refused(logged_in, caplog):
    class Guards(Net):
        hits = 0

        def on_train_epoch_end(self):
            self.bank = torch.ones(3)

        def validation_step(self, batch, batch_idx):
            if hasattr(self, "bank") and logged_in == "step":
                self.log("neighbours", self.bank.sum())
            elif hasattr(self, "bank"):
                self.hits += 1

        def on_validation_epoch_end(self):
            self.log("hits", float(self.hits))

    if logged_in == "step":
        fit(Guards(), val=blobs(8, 7))
        assert "The server gives no neighbours" in caplog.text
    else:
        with pytest.raises(UserError, match="changes the module's bank"):
            fit(Guards(), val=blobs(8, 7))


def test_a_recurrent_state_from_training_is_refused_on_the_server_unless_evaluation_starts_its_own():
    class Recurrent(Net):
        state = 0

        def forward(self, x):
            logits = super().forward(x) + self.state
            self.state = logits.detach() / 2
            return logits

        def validation_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1])

    class StartsAnew(Recurrent):
        def on_validation_start(self):
            self.state = 0

    with pytest.raises(UserError, match=r"changes the module's state.*on_validation_start"):
        fit(Recurrent(), [TRAIN], val=VAL, rounds=1)
    trainer = stock_trainer(stock := StartsAnew(), max_epochs=1)
    trainer.fit(stock, TRAIN)
    stock.on_validation_start()
    expected = sum(stock.validation_step(batch, 0).item() for batch in VAL) / len(VAL)
    assert fit(StartsAnew(), [TRAIN], val=VAL, rounds=1).history[-1]["val/loss"] == pytest.approx(expected, rel=1e-5)


def test_skipping_frozen_layers_in_training_is_no_change_of_the_module():
    class Probes(Net):
        def __init__(self):
            super().__init__()
            width = TRAIN.dataset.tensors[0].shape[1]
            self.body, self.head = nn.Linear(width, width).requires_grad_(False), nn.Linear(width, 3)

        def validation_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1])

    last = fit(module := Probes(), [ClientData(blobs(24), val=VAL)], val=VAL).history[-1]
    inputs, labels = VAL.dataset.tensors
    expected = F.cross_entropy(module(inputs), labels).item()
    assert (last["val/loss"], last["clients/val/loss"]) == pytest.approx((expected, expected), rel=1e-5)


def test_notes_on_a_parameter_are_not_stored_with_the_client():
    class Notes(Net):
        def training_step(self, batch, batch_idx):
            self.head.weight.grad_sample = batch[0]
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log("has_notes", float(hasattr(self.head.weight, "grad_sample")))

    assert fit(Notes(), [ClientData(TRAIN, val=VAL)]).history[-1]["clients/val/has_notes"] == 0


def test_an_object_that_a_client_cannot_store_is_refused_if_its_score_needs_it():
    class Fits(Net):
        density = None

        def on_train_epoch_end(self):
            self.density = torch.distributions.Normal(3.0, 1.0)

        def validation_step(self, batch, batch_idx):
            self.log("score", self.density.log_prob(batch[0]).mean() if self.density else 0.0)

    with pytest.raises(UserError, match="module's density to an object that cannot be stored"):
        fit(Fits(), [ClientData(TRAIN, val=VAL)])


def test_a_flag_that_returns_to_its_initial_value_is_scored_with_that_value():
    class WarmsUp(Net):
        def __init__(self):
            super().__init__()
            self.is_warming_up = False

        def on_train_epoch_start(self):
            self.is_warming_up = self.current_epoch == 0

        def validation_step(self, batch, batch_idx):
            self.log("flag", float(self.is_warming_up))

    history = fit(WarmsUp(), [ClientData(TRAIN, val=VAL)], val=VAL, rounds=2, local_state="keep").history
    assert [(row["val/flag"], row["clients/val/flag"]) for row in history] == [(1, 1), (0, 0)]


@pytest.mark.parametrize("way", ["hook", "counter", "progress"])
@pytest.mark.parametrize("devices", [1, 2])
def test_scoring_by_training_step_uses_the_annealed_weight(way, devices):
    class Anneals(Net):
        def __init__(self):
            super().__init__()
            self.weight, self.steps = 0.0, 0

        def on_train_epoch_start(self):
            self.weight = self.current_epoch + 1.0

        def training_step(self, batch, batch_idx):
            if self.training:
                self.steps += 1
            added = {"hook": self.weight, "counter": self.steps, "progress": range(6)[self.global_step]}[way]
            return super().training_step(batch, batch_idx) + added

    options = {"clients": [ClientData(TRAIN, val=VAL)] * 2, "val": VAL, "rounds": 2, "local_state": "keep"}
    last, plain = fit(Anneals(), devices=devices, **options).history[-1], fit(Net(), **options).history[-1]
    for column in ("val/loss", "clients/val/loss"):
        assert last[column] - plain[column] == pytest.approx({"hook": 2, "counter": 6, "progress": 5}[way], abs=1e-4)
