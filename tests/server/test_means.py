"""Means over clients keep the weights that the module logged with, and leave out what is undefined."""

import math

import numpy as np
import pytest
import torch
import torchmetrics
from lightning import LightningDataModule
from sklearn.metrics import average_precision_score, roc_auc_score
from torch.utils.data import DataLoader, TensorDataset

from fl_lightning import ClientData, UserError
from support import Net, blobs, federation, fit, weights_after

pytestmark = pytest.mark.filterwarnings("ignore")


class CountsTokens(Net):
    """A sample's first input stands for its number of tokens."""

    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()

    def _log(self, batch):
        tokens, value = int(batch[0][:, 0].sum()), batch[0][0, 1]
        self.log("nll", value, batch_size=tokens)
        self.log("plain", value)
        self.mean.update(value, tokens)
        self.log("metric", self.mean)

    def training_step(self, batch, batch_idx):
        self._log(batch)
        return super().training_step(batch, batch_idx)

    def test_step(self, batch, batch_idx):
        self._log(batch)


def texts(count, tokens, value):
    return TensorDataset(torch.tensor([tokens, value, 0, 0, 0, 0.0]).repeat(count, 1), torch.zeros(count).long())


def test_logged_weights_hold_across_clients():
    data = texts(12, 2, 1.0), texts(4, 40, 3.0)
    row = fit(CountsTokens(), [ClientData(own, test=own) for own in data], rounds=1).history[-1]
    by_tokens, by_samples = (24 * 1 + 160 * 3) / 184, (12 * 1 + 4 * 3) / 16
    for name, expected in (("nll", by_tokens), ("metric", by_tokens), ("plain", by_samples)):
        assert row[f"train/{name}"] == pytest.approx(expected)
        assert row[f"clients/test/{name}_weighted"] == pytest.approx(expected)
        assert row[f"clients/test/{name}"] == pytest.approx(2)


class Ranks(Net):
    def __init__(self):
        super().__init__()
        self.auc, self.training_auc = torchmetrics.AUROC("binary"), torchmetrics.AUROC("binary")
        self.both = torchmetrics.MetricCollection({"ap": torchmetrics.AveragePrecision("binary")})

    def scores(self, x):
        return self(x).softmax(1)[:, 1]

    def training_step(self, batch, batch_idx):
        self.training_auc.update(self.scores(batch[0]), batch[1])
        self.log("auc", self.training_auc)
        return super().training_step(batch, batch_idx)

    def test_step(self, batch, batch_idx):
        scores = self.scores(batch[0])
        self.auc.update(scores, batch[1])
        self.both.update(scores, batch[1])
        self.log_dict({"auc": self.auc, "zero": 0.0})
        self.log("as_function", torchmetrics.functional.auroc(scores, batch[1], "binary"))

    def on_test_epoch_end(self):
        self.log_dict(self.both.compute())


def test_a_metric_that_is_undefined_at_a_client_is_left_out_by_name(caplog):
    classes = {"north": (0, 1), "south": (0, 1, 1), "screening": (0,)}
    sites = {name: ClientData(blobs(40, 1, own), test=blobs(30, 2, own)) for name, own in classes.items()}
    trainer = fit(module := Ranks(), sites)
    row, tests = trainer.history[-1], [sites[name].test.tensors for name in ("north", "south")]
    for name, score in (("auc", roc_auc_score), ("as_function", roc_auc_score), ("ap", average_precision_score)):
        expected = np.mean([score(labels, module.scores(inputs).detach()) for inputs, labels in tests])
        assert row[f"clients/test/{name}"] == pytest.approx(expected, abs=1e-5)
        assert math.isnan(trainer.client_metrics["screening"][f"test/{name}"])
        assert f"clients/test/{name} leaves out the clients that have no value: screening" in caplog.text
    assert trainer.client_metrics["screening"]["test/zero"] == 0
    assert row["train/auc"] > 0.8 and "train/auc leaves out a client" in caplog.text


def test_what_validation_keeps_on_the_server_survives_a_resume():
    class KeepsItsBest(Net):
        def __init__(self):
            super().__init__()
            self.best, self.evaluations = torchmetrics.MinMetric(), []

        def validation_step(self, batch, batch_idx):
            self.best.update(super().training_step(batch, batch_idx))

        def on_validation_epoch_end(self):
            self.evaluations.append(self.current_epoch)
            self.log_dict({"best": self.best.compute(), "count": float(len(self.evaluations))})

    def last_row(rounds, out):
        options = {"out": out, "resume": True, "lr_schedule": lambda number: 1 if number < 4 else 300}
        row = fit(KeepsItsBest(), val=blobs(30, 9), rounds=rounds, **options).history[-1]
        return row["val/best"], row["val/count"]

    best, _ = last_row(3, "parts")
    assert last_row(4, "parts") == last_row(4, "whole") == (best, 4)


def test_a_datamodule_may_say_what_each_sample_counts_for():
    class Weighted(LightningDataModule):
        def __init__(self, rows, weight):
            super().__init__()
            self.rows, self.aggregation_weight = rows, lambda sample: weight

        def train_dataloader(self):
            return DataLoader(self.rows, 8)

    rows = federation((8, 16))
    expected = [ClientData(DataLoader(own, 8), weight=weight) for own, weight in zip(rows, (24, 8), strict=True)]
    found = weights_after(clients=[Weighted(rows[0], 3), Weighted(rows[1], 0.5)])
    assert torch.equal(found, weights_after(clients=expected))
    with pytest.raises(UserError, match=r"Weighted\.aggregation_weight must be a finite number"):
        weights_after(clients=[Weighted(rows[0], -1)])


def test_a_true_zero_counts_beside_an_undefined_metric_that_a_hook_made():
    class Clones(Ranks):
        def on_test_start(self):
            self.both = self.both.clone()

        def on_test_epoch_end(self):
            self.log_dict(self.both.compute() | {"false_alarms": 0.0})

        def test_step(self, batch, batch_idx):
            self.both.update(self.scores(batch[0]), batch[1])

    sites = [ClientData(blobs(40, 1, own), test=blobs(30, 2, own)) for own in ((0, 1), (0,))]
    screening = list(fit(Clones(), sites, rounds=1).client_metrics.values())[1]
    assert screening["test/false_alarms"] == 0 and math.isnan(screening["test/ap"])


def numbers(values):
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(values).float()), 8)


class LogsItsInputs(Net):
    def training_step(self, batch, batch_idx):
        self.log("x", batch["a"][0].mean(), on_step=False, on_epoch=True)
        return 0 * self.head.weight.sum()

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log(f"own{dataloader_idx}", batch[0].mean(), add_dataloader_idx=False)


def test_under_several_loaders_a_value_counts_by_the_samples_that_gave_it():
    train = {"a": numbers([0] * 8 + [9]), "b": numbers([0] * 9)}
    sites = [
        ClientData(train, [numbers([value] * first), numbers([value] * second)])
        for value, first, second in ((0, 90, 10), (1, 10, 90))
    ]
    (row,) = fit(LogsItsInputs(), sites, rounds=1).history
    assert (row["train/x"], row["clients/val/own0_weighted"]) == pytest.approx((1, 0.1))
