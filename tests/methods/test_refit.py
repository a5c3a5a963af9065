import copy
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from safetensors.torch import load_file
from sklearn.linear_model import Ridge
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
from torch.utils.data import TensorDataset

from fl_callbacks.maths import analytic
from fl_lightning import UserError, cli, load_model
from fl_lightning.methods import AFL, Refit, Scaffold, SecureAggregation
from support import Net, blobs, federation, fit, flat, rows, summary, train, wandb_history, wandb_records

TEST = blobs(200, seed=9)
UPLOAD = 8 * (8 * 9 // 2 + 8 * 3)


def accuracy(module):
    return float((module.eval()(TEST.tensors[0]).argmax(1) == TEST.tensors[1]).double().mean())


def ridge_head(module, clients, share):
    x, y = (torch.cat(part) for part in zip(*(client.tensors for client in clients), strict=True))
    features = module.eval().body(x).detach().double().numpy()
    alpha = share * (features**2).sum(0).mean()
    return torch.tensor(Ridge(alpha, fit_intercept=False).fit(features, np.eye(3)[y]).coef_).float()


def direction(matrix):
    return matrix.detach() / matrix.detach().norm()


def test_the_head_is_scikit_learns_ridge_on_the_backbone_of_the_plain_run():
    plain, refitted = Net(norm=True, dropout=0.3), Net(norm=True, dropout=0.3)
    alone = fit(plain, test=TEST, methods=[Scaffold()], clients_per_round=2)
    trainer = fit(refitted, test=TEST, methods=[Refit(ridge=0.05), Scaffold()], clients_per_round=2, devices=2)
    assert torch.equal(flat(plain.body), flat(refitted.body))
    torch.testing.assert_close(direction(refitted.head.weight), direction(ridge_head(plain, federation(), 0.05)))
    last = trainer.history[-1]
    assert [row["round"] for row in trainer.history] == [1, 2, 3]
    assert last["refit/accuracy_before"] == accuracy(plain) != accuracy(refitted)
    assert (
        last["refit/accuracy_after"] == last["test/accuracy"] == trainer.summary["test_accuracy"] == accuracy(refitted)
    )
    assert last["comm/bytes_up"] - alone.history[-1]["comm/bytes_up"] == 4 * UPLOAD
    # All four clients need the trained model, of 99 weights and 16 statistics.
    assert last["comm/bytes_down"] - alone.history[-1]["comm/bytes_down"] == 4 * 4 * (99 + 16)


def test_every_so_many_rounds_and_after_the_last():
    def refitted_rounds(rounds, **options):
        history = fit(Net(), test=TEST, rounds=rounds, methods=[Refit(every=2)], eval_every=9, **options).history
        return {row["round"]: row["comm/bytes_up"] for row in history if "refit/accuracy_after" in row}

    once = 4 * (4 * 83 + UPLOAD)
    assert refitted_rounds(5) == {2: once, 4: once, 5: once}
    assert refitted_rounds(4) == {2: once, 4: once}
    assert list(refitted_rounds(3, client_dropout=1)) == [3]


def test_training_goes_on_from_the_refitted_head():
    fit(expected := Net(), rounds=1, batch_size=64, methods=[Refit(ridge=0.01)])
    fit(expected, rounds=1, batch_size=64, methods=[Refit(ridge=0.01)])
    fit(module := Net(), rounds=2, batch_size=64, methods=[Refit(every=1)])
    torch.testing.assert_close(flat(module), flat(expected), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("every", [None, 2])
def test_a_finished_run_goes_on_as_if_it_had_never_ended(every):
    for rounds in (2, 3, 3, 5, 5):
        fit(Net(), test=TEST, rounds=rounds, methods=[Refit(every)], out="extended", resume=True)
    fit(Net(), test=TEST, rounds=5, methods=[Refit(every)], out="unbroken")
    assert summary("extended")["weights_sha256"] == summary("unbroken")["weights_sha256"]
    assert rows("extended", timed=False) == rows("unbroken", timed=False)


class StopsAfterTwo(Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.current_epoch == 1

    def on_train_end(self, trainer, module):
        self.trained = copy.deepcopy(module.head.weight)


def test_a_run_that_stops_early_is_refitted_too():
    stopped = fit(
        module := Net(), test=TEST, rounds=9, eval_every=5, methods=[Refit()], callbacks=[stop := StopsAfterTwo()]
    )
    assert stopped.summary["weights_sha256"] == fit(Net(), rounds=2, methods=[Refit()]).summary["weights_sha256"]
    assert stopped.summary["test_accuracy"] == accuracy(module) and not torch.equal(stop.trained, module.head.weight)


def test_the_scale_turns_the_mean_scores_back_into_themselves():
    # Three of every four samples with a feature have its class, so the scores are 3/4 and 1/4.
    features, labels = torch.eye(2).repeat_interleave(4, 0), torch.tensor([0, 0, 0, 1, 1, 1, 1, 0])
    gram, cross = analytic.moments(features, labels, 2)
    scale = analytic.scale_from_moments(cross, torch.linalg.solve(gram, cross), 8)
    mean_scores = torch.tensor([0.75 * 0.75 + 0.25 * 0.25, 2 * 0.75 * 0.25])
    torch.testing.assert_close((scale * mean_scores).softmax(0), mean_scores)


@pytest.mark.parametrize(("others", "devices"), [([], 2), ([SecureAggregation()], 1)])
def test_samples_with_the_ignored_label_do_not_change_the_head(others, devices):
    clients = [blobs(30, seed) for seed in range(3)]
    inputs, labels = clients[1].tensors
    padded = TensorDataset(inputs.repeat(2, 1), torch.cat([labels, torch.full_like(labels, -100)]))
    fit(expected := Net(lr=0), clients, rounds=1, methods=[Refit()])
    clients[1] = padded
    fit(module := Net(lr=0), clients, rounds=1, batch_size=64, devices=devices, methods=[Refit(), *others])
    torch.testing.assert_close(module.head.weight, expected.head.weight, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("features", [torch.zeros(6, 4), torch.eye(3).repeat(2, 1), torch.ones(6, 2)])
def test_features_that_say_nothing_or_everything_get_a_finite_scale(features):
    gram, cross = analytic.moments(features, torch.arange(6) % 3, 3)
    assert 0 < analytic.scale_from_moments(cross, torch.linalg.pinv(gram) @ cross, 6) < 100


def test_what_cannot_work_is_refused():
    with pytest.raises(UserError, match="AFL and Refit cannot be stacked"):
        fit(Net(), rounds=0, methods=[AFL(width=8), Refit()])
    for arguments in ({"every": 0}, {"every": 1.5}, {"ridge": math.nan}):
        with pytest.raises(UserError, match=r"refit\."):
            Refit(**arguments)


@pytest.mark.renders
def test_on_the_command_line_it_outlives_a_change_of_method(capsys):
    train(
        "--extra-methods",
        "refit",
        "--refit.ridge",
        0.01,
        "--method",
        "fedprox",
        "--wandb",
        "offline",
        "--out",
        "runs/a",
    )
    cli.main(["train", "--config", "runs/a/config.yaml", "--method", "fedavg", "--wandb=disabled", "--out", "runs/b"])
    train("--method", "fedavg+refit", "--refit.ridge", 0.01, "--out", "listed")
    assert summary("runs/b")["weights_sha256"] == summary("listed")["weights_sha256"]
    assert not load_file("listed/model.safetensors")[list(load_model("listed").state_dict())[-1]].any()  # the bias
    logged = [
        (row["round"], row["test/accuracy"]) for row in wandb_history(wandb_records("runs/a")) if "test/accuracy" in row
    ]
    assert logged == [(int(row["round"]), float(row["test/accuracy"])) for row in rows("runs/a")]

    cli.main(["compare", "runs", "--last", "2"])
    a, b = ([float(row["test/accuracy"]) for row in rows(f"runs/{name}")] for name in "ab")
    before_a, before_b = (float(rows(f"runs/{name}")[-1]["refit/accuracy_before"]) for name in "ab")
    table = np.genfromtxt(
        Path("comparison/table.csv").read_text().replace(", ", " ").splitlines(), delimiter=",", names=True
    )
    assert table["final_difference_mean"][1] == pytest.approx(a[-1] - b[-1])
    assert table["before_refit_mean"].tolist() == [before_b, before_a]
    assert table["last_rounds_accuracy_mean"][1] == pytest.approx((a[-2] + before_a) / 2)


class Cosine(nn.Linear):
    def forward(self, x):
        return F.linear(x, F.normalize(self.weight))


class Tempered(nn.Linear):
    def forward(self, x):
        return super().forward(x) / 2


@pytest.mark.parametrize("method", [Refit, AFL])
@pytest.mark.parametrize(
    "change",
    [weight_norm, spectral_norm, partial(prune.random_unstructured, name="weight", amount=0.5), lambda _: Cosine(8, 3)],
)
def test_a_head_that_would_not_use_the_solution_is_refused(method, change):
    module = Net()
    module.head = change(module.head)
    with pytest.raises(UserError, match="derives its weights from other tensors"):
        fit(module, methods=[method()])


def test_a_temperature_and_ignored_labels_do_no_harm():
    (module := Net(lr=0)).head = Tempered(8, 3)
    clients = federation()
    x, y = blobs(9, seed=7).tensors
    with_ignored = TensorDataset(torch.cat([clients[0].tensors[0], x]), torch.cat([clients[0].tensors[1], 0 * y - 100]))
    fit(module, [with_ignored, *clients[1:]], batch_size=64, methods=[Refit()])
    torch.testing.assert_close(direction(module.head.weight), direction(ridge_head(module, clients, 1e-3)))


class MixesDicts(Net):
    only_in_training = False

    def training_step(self, batch, batch_idx):
        x, y, other = batch["x"], batch["y"], torch.randperm(len(batch["y"]))
        share = 1.0 if self.only_in_training and not self.training else 0.6
        logits = self(share * x + (1 - share) * x[other])
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[other])


def test_mixed_features_are_never_paired_with_unmixed_labels():
    clients = [[{"x": x, "y": y} for x, y in client] for client in federation()]
    with pytest.raises(UserError, match="mixup"):
        fit(MixesDicts(), clients, methods=[Refit()])
    (module := MixesDicts()).only_in_training = True
    fit(module, clients, methods=[Refit()])
    torch.testing.assert_close(direction(module.head.weight), direction(ridge_head(module, federation(), 1e-3)))


class AugmentsInAHook(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + 3 * torch.randn_like(batch[0]), batch[1]] if self.training else batch


def test_a_transfer_hook_does_not_augment_features_or_test_data():
    trainer = fit(module := AugmentsInAHook(), test=TEST, methods=[Refit()])
    torch.testing.assert_close(direction(module.head.weight), direction(ridge_head(module, federation(), 1e-3)))
    assert trainer.summary["test_accuracy"] == accuracy(module)
