"""DP and private AFL: the accounting, the mechanism, and that nothing else is released."""

import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
from lightning.pytorch import Callback
from opacus import GradSampleModule
from opacus.accountants import PRVAccountant
from opacus.optimizers import DPOptimizer
from scipy import optimize, stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fl_callbacks import LossLandscape
from fl_lightning import ClientData, UserError
from fl_lightning import methods as m
from fl_lightning.core.secret import Secret
from fl_lightning.methods.least_squares import client_sums, from_triangle, pooled_moments
from fl_lightning.methods.privacy import accounting, private_head, private_lda
from fl_lightning.methods.privacy.dp import update_noise
from fl_lightning.run import private_folder
from support import Net, blobs, everything_in, federation, fit, flat, rows, summary, train, weights_after

MANY = (6,) * 20


def dp(**arguments):
    return m.DP(**{"key": 1, "noise_multiplier": None if "epsilon" in arguments else 1} | arguments)


def test_epsilon_against_the_exact_formula_and_a_second_library():
    def excess(epsilon):
        return stats.norm.cdf(0.5 - epsilon) - math.exp(epsilon) * stats.norm.cdf(-0.5 - epsilon) - 1e-5

    exact = optimize.brentq(excess, 1, 9)
    assert exact == pytest.approx(4.3772, abs=1e-4) and exact <= accounting.epsilon_of(1, 1, 1, 1e-5) < exact + 1e-3
    assert accounting.single_release_noise(exact, 1e-5) == pytest.approx(1)
    assert accounting.epsilon_of(1, 0.01, 1000, 1e-5) == pytest.approx(1.828, abs=1e-3)
    for noise, rate, rounds in ((1, 0.01, 1000), (0.7, 0.3, 20)):
        (second := PRVAccountant()).history = [(noise, rate, rounds)]
        assert accounting.epsilon_of(noise, rate, rounds, 1e-5) == pytest.approx(second.get_epsilon(1e-5), abs=0.02)


def test_a_run_spends_its_epsilon_by_the_last_round_and_no_more():
    fit(Net(), methods=[dp(epsilon=2)], clients_per_round=2, out="run")
    spent, result = [float(row["dp/epsilon"]) for row in rows("run")], summary("run")
    assert spent == sorted(set(spent)) and 1.99 < spent[-1] == result["epsilon"] <= 2 and result["delta"] == 1e-5
    finished = everything_in("run")
    with pytest.raises(UserError, match="its epsilon over 3 rounds"):
        fit(Net(), methods=[dp(epsilon=2)], clients_per_round=2, out="run", rounds=4, resume=True)
    assert everything_in("run") == finished


def test_without_noise_sampling_or_clipping_it_is_uniform_fedavg():
    private = weights_after(methods=[dp(noise_multiplier=0, clip=1e9)])
    assert torch.equal(private, weights_after(weighting="uniform"))


class Steps(Callback):
    def __init__(self):
        self.weights = []

    def on_train_epoch_start(self, trainer, module):
        self.weights.append(flat(module))

    on_train_end = on_train_epoch_start


class Pushes(Net):
    """Each client's update is 0.1 times its one sample."""

    def __init__(self, size):
        super().__init__()
        del self.body, self.head
        self.point = nn.Parameter(torch.zeros(size))

    def training_step(self, batch, batch_idx):
        return -(self.point * batch[0][0]).sum()


def steps_of(samples, method, rounds, **options):
    clients = [TensorDataset(sample[None]) for sample in samples]
    trainer = fit(
        Pushes(samples.shape[1]), clients, methods=[method], rounds=rounds, callbacks=[steps := Steps()], **options
    )
    return torch.stack(steps.weights).diff(dim=0), trainer.history


def test_cohorts_are_poisson_and_the_denominator_is_fixed():
    steps, _ = steps_of(100 * torch.eye(10), dp(noise_multiplier=0, clip=0.5), 60, clients_per_round=2)
    torch.testing.assert_close(steps[steps > 0.01], torch.full((int((steps > 0.01).sum()),), 0.5 / 2))
    sizes = (steps > 0.01).sum(1)
    assert sizes.min() == 0 and sizes.max() > 3 and stats.binomtest(int(sizes.sum()), 600, 0.2).pvalue > 0.01


def test_every_round_has_the_stated_noise_even_if_nobody_answers():
    samples = torch.zeros(10, 5000)
    samples[0] = math.nan
    for options in ({}, {"client_dropout": 1}):
        steps, _ = steps_of(samples, dp(noise_multiplier=1.5, clip=0.4), 3, clients_per_round=4, **options)
        assert steps.std(1).tolist() == pytest.approx([1.5 * 0.4 / 4] * 3, rel=0.04)
        assert stats.kstest(steps.flatten() / 0.15, "norm").pvalue > 0.01 > abs(float(np.corrcoef(steps)[0, 1])) / 5


def test_the_adaptive_clip():
    _, history = steps_of(100 * torch.eye(4), dp(noise_multiplier=0, clip=0.1, adaptive=True), 3)
    assert [row["dp/clip"] for row in history] == pytest.approx([0.1, 0.1105, 0.1221], abs=1e-4)
    assert update_noise(1, 100) == pytest.approx(1.00504, abs=1e-5)
    lengths = torch.linspace(1, 9, 21)
    _, history = steps_of(10 * lengths[:, None], dp(noise_multiplier=0.5, clip=2, adaptive=True, clip_lr=0.5), 20)
    assert history[-1]["dp/clip"] == pytest.approx(5, rel=0.12)


@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize(
    "stranger",
    [blobs(50, 9, classes=(2,)), TensorDataset(torch.full((3, 6), math.nan), torch.ones(3).long())],
    ids=["large", "nan"],
)
def test_replacing_a_client_moves_nothing_that_is_released_by_more_than_the_bound(stranger, guided, caplog):
    class Logs(Net):
        def on_train_start(self):
            self.size = len(self.trainer.train_dataloader.dataset)

        def validation_step(self, batch, batch_idx):
            self.log("size", float(self.size))

        def training_step(self, batch, batch_idx):
            self.log("mean input", batch[0].mean())
            return super().training_step(batch, batch_idx)

    def released(first, out, clip, cohort):
        caplog.clear()
        methods = [dp(clip=clip, noise_multiplier=0), *[m.FedEGG(blobs(30, 7), tau=9)] * guided]
        clients = [ClientData(own, test=own) for own in (first, *federation())]
        options = {"rounds": 1, "clients_per_round": cohort, "batchnorm": "frozen", "enable_progress_bar": True}
        trainer = fit(module := Logs(norm=True), clients, blobs(20, 8), methods=methods, out=out, **options)
        said = caplog.text.replace(str(private_folder.find(Path(out))), "")
        return torch.cat([own.flatten() for own in module.state_dict().values()]), trainer.history[0], said

    (one, row, said), (other, other_row, other_said) = (
        released(own, out, 1e-4, 5) for own, out in ((blobs(9), "a"), (stranger, "b"))
    )
    assert 0 < (one - other).norm() <= 2 * 1e-4 / 5 * (1.5 if guided else 1.01)  # guiding is post-processing
    assert said == other_said and row == pytest.approx(other_row, abs=1e-4, nan_ok=True)
    files, other_files = everything_in("a"), everything_in("b")
    assert files.keys() == other_files.keys() and "partition.json" not in files
    assert {name for name in files if files[name] != other_files[name]} <= {
        "checkpoint/private.json",
        "checkpoint/state.safetensors",
        "model.safetensors",
        "metrics.csv",
        "summary.json",
    }
    assert {name for name in summary("a") if summary("a")[name] != summary("b")[name]} <= {
        "test_loss",
        "weights_sha256",
    }
    assert not guided or row["fedegg/guided"] == 1


def test_the_rows_do_not_show_the_cohort():
    histories = [fit(Net(), federation(MANY), methods=[dp(key=key)], clients_per_round=3).history for key in (1, 2)]
    assert repr(histories[0]) == repr(histories[1])


def test_the_seed_does_not_give_the_noise_away_and_the_key_is_kept_for_a_resume():
    assert not torch.equal(*(weights_after(methods=[dp(key=None)]) for _ in range(2)))
    fit(Net(), methods=[dp(key=None)], rounds=1, clients_per_round=2, out="run")
    for copy in ("twin", "lost"):
        shutil.copytree("run", copy)
    options = {"clients_per_round": 2, "resume": True}
    one, two = (
        weights_after(methods=[dp(key=None)], out=out, devices=n, **options) for out, n in (("run", 1), ("twin", 2))
    )
    assert torch.equal(one, two)
    with pytest.raises(UserError, match=r"another dp\.key"):
        fit(Net(), methods=[dp(key=5)], out="lost", **options)
    with pytest.raises(UserError, match="which DP does not allow"):
        fit(Net(), federation(classes=(0, 1)), methods=[dp(key=None)], out="lost", allow_changes=True, **options)
    (private_folder.find(Path("lost")) / "dp-key.safetensors").unlink()
    with pytest.raises(UserError, match="spend its privacy budget twice"):
        fit(Net(), methods=[dp(key=None)], out="lost", **options)


def test_the_key_is_written_and_printed_nowhere(capsys, caplog, monkeypatch):
    flags = "--method", "dp", "--dp.noise-multiplier", 0.1, "--dp.key", "open-sesame", "--landscape"
    monkeypatch.setattr(sys, "argv", ["train", *map(str, flags)])
    wandb.teardown()  # it reads the command line once
    train(*flags, "--out", "run", "--wandb", "offline")
    train(*flags, "--print-config")
    stored = b"".join(file.read_bytes() for file in Path("run").rglob("*") if file.is_file())
    assert b"sesame" not in stored and "sesame" not in capsys.readouterr().out + caplog.text + repr(dp(key="sesame"))
    assert "no loss landscape" in caplog.text and "Clients hold" not in caplog.text


class Remembers(m.Method):
    def prepare(self, client):
        client.state["seen"] = True


class TrainsItsHead(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), 0.1)


class Counts(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(6))

    def training_step(self, batch, batch_idx):
        self.total += batch[0].sum(0)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    "other",
    [
        m.Scaffold(), m.FedCL(), m.FedNova(), m.FedDisco(), m.FedDyn(), m.MOON(), m.AFL(), m.Refit(), m.Median(),
        m.NNM(), m.Faults("ipm"), m.FedEGG(blobs(9)), m.TopK(), m.FedPer(), m.AFL(epsilon=1), m.Centralised(),
        Remembers(),
    ],
    ids=lambda method: method.name,
)  # fmt: skip
def test_what_the_guarantee_does_not_cover_is_refused_by_name(other):
    with pytest.raises(UserError) as refusal:
        fit(Net(), methods=[dp(), other], clients_per_round=3)
    assert "DP" in str(refusal.value) and type(other).__name__ in str(refusal.value)


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (Net(norm=True), {}, "averaged BatchNorm statistics of 'body.1'"),
        (TrainsItsHead(), {}, "noise to body.0.weight, which no optimiser trains"),
        (Counts(), {}, "has changed a buffer"),
        (Net(), {"callbacks": [LossLandscape()]}, "reads the clients' data"),
        (Net(), {"methods": [dp(adaptive=True)]}, "ten times the noise multiplier"),
    ],
)
def test_other_leaks_are_refused(module, options, message):
    with pytest.raises(UserError, match=message):
        fit(module, **{"methods": [dp()]} | options)


def test_what_only_reads_the_noisy_model_stacks():
    others = [m.FedProx(), m.FedAdam(), m.FedSAM(), m.FedLC(), m.Ditto(), m.QSGD(), m.FedEGG(blobs(30), until=2)]
    trainer = fit(Net(), None, blobs(30), methods=[dp(noise_multiplier=0.01), *others], clients_per_round=3)
    assert [row["fedegg/guided"] for row in trainer.history] == [1, 1, 0]
    assert trainer.history[-1]["test/loss"] < trainer.history[0]["test/loss"]
    remembering = fit(Net(norm=True), methods=[dp(), m.FedBN(), m.TopK()])  # with all clients in every round
    assert remembering.summary["epsilon"] == pytest.approx(accounting.epsilon_of(3**-0.5, 1, 1, 1e-5), rel=1e-3)


def test_the_clip_comes_after_compression():
    steps, _ = steps_of(100 * torch.ones(1, 512), dp(noise_multiplier=0), 1)
    fit(
        module := Pushes(512),
        [TensorDataset(100 * torch.ones(1, 512))],
        methods=[dp(noise_multiplier=0), m.QSGD(2)],
        rounds=1,
    )
    assert steps.norm() <= 1 and 0.999 < module.point.norm() <= 1


def test_one_sample_moves_afls_sums_by_at_most_what_the_noise_is_made_for():
    features, labels = 50 * torch.randn(6, 8, generator=torch.Generator().manual_seed(0)), torch.arange(6) % 3
    features[0], features[1], features[2, 0] = 0, math.nan, math.inf
    deviations = private_head.deviations(2.0).values()
    for sample in zip(features[:, None], labels[:, None], strict=True):
        sums = pooled_moments(client_sums([private_head.of_length_one(sample)], nn.Linear(8, 3)))
        moved = math.hypot(*(float(part.norm()) / own for part, own in zip(sums, deviations, strict=True)))
        assert moved == pytest.approx(1 / 2.0 if sample[0].isfinite().all() and sample[0].any() else 0)
    nothing = {"gram": torch.zeros(200 * 201 // 2).double(), "cross": torch.zeros(200, 50).double()}
    gram, cross = private_head.released(nothing, 2.0, Secret(b"key"))
    found = [gram[*torch.triu_indices(200, 200, 1)].std() * math.sqrt(2), cross.std()]
    assert found == pytest.approx(list(deviations), rel=0.03) and torch.equal(gram, gram.T)


def test_in_private_afl_no_sample_changes_the_features_of_another(monkeypatch):
    class Shaken(list):
        def __getitem__(self, index):
            inputs, label = super().__getitem__(index)
            return inputs + torch.randn(6), label

    def centred(samples):
        inputs, labels = torch.utils.data.default_collate(samples)
        return inputs - inputs.mean(), labels

    seen, release = [], private_head.released
    monkeypatch.setattr(private_head, "released", lambda sums, *rest: seen.append(sums) or release(sums, *rest))
    least_squares = m.AFL(epsilon=1, classifier="least_squares")
    for first in (0, 1):
        fit(Net(), [Shaken(list(blobs(30))[first:])], rounds=0, methods=[least_squares], collate_fn=centred)
    moved = [float((one - other).norm()) for one, other in zip(*map(pooled_moments, seen), strict=True)]
    assert moved == pytest.approx([1, 1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("clip", [1e9, 0.1])
def test_opacus_without_noise_is_a_loop_over_clipped_samples(clip):
    class Private(Net):
        def __init__(self):
            super().__init__()
            self.body, self.head = GradSampleModule(self.body), GradSampleModule(self.head)

        def configure_optimizers(self):
            sgd = super().configure_optimizers()
            return DPOptimizer(sgd, noise_multiplier=0, max_grad_norm=clip, expected_batch_size=8)

    start, expected = Net(), flat(Net())
    for inputs, label in blobs(8):
        parts = torch.autograd.grad(start.training_step((inputs[None], label[None]), 0), start.parameters())
        gradient = torch.cat([part.flatten() for part in parts])
        expected -= 0.1 * gradient * min(1, clip / gradient.norm()) / 8
    torch.testing.assert_close(weights_after(Private(), [blobs(8)], rounds=1), expected)


def test_an_empty_batch_is_no_divergence():
    def collate(samples):
        return torch.utils.data.default_collate(samples) if samples else [part[:0] for part in blobs(1).tensors]

    loaders = [
        DataLoader(blobs(9), batch_sampler=own, collate_fn=collate) for own in ([[0, 1], [], [2]], [[0, 1], [2]])
    ]
    assert torch.equal(*(weights_after(clients=[loader]) for loader in loaders))


@pytest.mark.parametrize("classifier", ["least_squares", "lda"])
def test_private_afl(classifier):
    def run(epsilon, key=1, **options):
        trainer = fit(
            module := Net(),
            federation((300, 400, 1)),
            blobs(300),
            rounds=0,
            methods=[m.AFL(epsilon=epsilon, key=key, classifier=classifier)],
            **options,
        )
        return trainer.summary["test_accuracy"], module.head.weight

    (exact, _), (accuracy, head) = run(None, None), run(2, out="run")
    # A draw of noise on 701 samples may cost several points, and changes with every setting of the run.
    accuracy = (accuracy + sum(run(2, key)[0] for key in range(2, 7))) / 6
    least = exact - (0.08 if classifier == "lda" else 0.05)
    assert accuracy > least and torch.equal(head, run(2, devices=2)[1]) and not torch.equal(head, run(2, 2)[1])
    assert (run(0.01)[1].flatten() @ head.flatten()).abs() < 0.9 * head.norm() * run(0.01)[1].norm()
    assert (summary("run")["epsilon"], rows("run")[0]["dp/epsilon"]) == (2, "2.0")
    assert not Path("run/analytic.safetensors").exists()
    with pytest.raises(UserError, match="not the rounds after it"):
        fit(Net(), methods=[m.AFL(epsilon=1)])
    (module := Net()).body[1] = nn.BatchNorm1d(8, track_running_stats=False)
    with pytest.raises(UserError, match="normalises by the batch"):
        fit(module, methods=[m.AFL(epsilon=1)], rounds=0)


def test_all_releases_of_private_lda_together_are_one_gaussian_release():
    """Whatever the server asks, one sample moves the answers by at most 1 / noise, in units of their noise."""
    features, labels = 50 * torch.randn(5, 8, generator=torch.Generator().manual_seed(0)), torch.arange(5) % 3
    features[0], features[1], features[2, 0] = 0, math.nan, math.inf
    mean, whitening = torch.full((8,), 3.0).double(), 100 * torch.randn(8, 8).double()
    for sample in zip(features[:, None], labels[:, None], strict=True):
        sums = {}
        for question in ({}, {"mean": mean}, {"mean": mean, "whitening": whitening}):
            sums |= private_lda.client_sums([sample], question, 3)
        sums["gram"] = from_triangle(sums["gram"], 8)
        moved = math.hypot(*(float(part.norm()) / private_lda.deviation(name, 2.0) for name, part in sums.items()))
        assert moved <= 0.5 + 1e-9 and (
            moved == pytest.approx(0.5) or not sample[0].isfinite().all() or not sample[0].any()
        )


def test_private_lda_sees_each_sum_only_with_its_noise():
    """Moving a sum, and its noise by as much the other way, leaves the head as it is."""
    inputs, labels = blobs(500).tensors

    def head(shift):
        class Shifted(Secret):
            def normal(self, count, name):
                return super().normal(count, name) - shift / private_lda.deviation(name, 2.0)

        def ask(question):
            return {name: own + shift for name, own in private_lda.client_sums([(inputs, labels)], question, 3).items()}

        return private_lda.solve(ask, 2.0, Shifted(b"key"))

    torch.testing.assert_close(head(0), head(7))
