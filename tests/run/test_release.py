"""Programs and checkpoints of release e71da89. The fixtures were made by it, and must never be made again."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

from fl_lightning import methods as m
from support import ROOT, Net, fit, flat, rows

SNIPPETS, RUNS = ROOT / "tests/fixtures/snippets-v1", ROOT / "tests/fixtures/script-runs-v1"
FORMER = {"client_loss": "running", "client_samples": None, "guiding_samples": None}


class Scheduled(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), "interval": "step"}]


def run(name, out, rounds, **options):
    data = load_file(RUNS / "data.safetensors")
    *clients, test = (TensorDataset(x, y) for x, y in zip(data["x"].chunk(4), data["y"].chunk(4), strict=True))
    module, methods = {
        "guided": (Net(norm=True, dropout=0.2), [m.Scaffold(), m.FedAdam(), m.FedEGG(test, tau=5)]),
        "warm": (Net(lr=0.02), [m.AFL(), m.FedDC(), m.MOON(), m.FedDistill(), m.FedDisco(), m.FedNTD()]),
        "scheduled": (Scheduled(momentum=0.5), [m.Scaffold(), m.FedProx(), m.FedNova(), m.FedAvgM()]),
    }[name]
    fit(module, clients, test, methods=methods, rounds=rounds, clients_per_round=2, out=out, resume=True, **options)
    return flat(module)


@pytest.mark.parametrize("name", ["guided", "warm", "scheduled"])
def test_a_checkpoint_resumes_to_the_weights_that_the_release_reached(name):
    shutil.copytree(RUNS / name, "run")
    result = run(name, "run", rounds=4, devices=2)
    torch.testing.assert_close(result, load_file(RUNS / "after-4-rounds.safetensors")[name], atol=1e-4, rtol=1e-4)
    assert rows("run")[:-2] == rows(RUNS / name)


def test_a_stored_run_keeps_fedeggs_running_loss_however_often_it_is_resumed():
    shutil.copytree(RUNS / "guided", "run")
    for rounds in (3, 4):
        run("guided", "run", rounds)
    *_, before, last = rows("run")
    # The two clients are of one size, so train/loss is the mean of their running losses.
    expected = 0.9 * float(before["fedegg/task_loss"]) + 0.1 * float(last["train/loss"])
    assert float(last["fedegg/task_loss"]) == pytest.approx(expected)
    assert "client_loss: running" in Path("run/config.yaml").read_text()


def test_a_stored_command_keeps_what_it_was_made_with(capsys, refused, monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/run-v1", "run")
    for flags in ("--config run/config.yaml", "--out run --resume"):
        monkeypatch.setattr(sys, "argv", ["", *flags.split(), "--print-config"])
        runpy.run_path(str(ROOT / "recipes/fedegg_cifar100.py"), run_name="__main__")
        config = yaml.safe_load(capsys.readouterr().out)
        assert config["extra_methods"] is None and config["fedegg"].items() >= FORMER.items()
    assert "fedegg.client_loss" in refused("train", "--out", "run", "--resume", "--fedegg.client-loss", "trained")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", sorted(set(SNIPPETS.iterdir()) - {SNIPPETS / "README.txt"}), ids=lambda page: page.stem
)
def test_the_snippets_of_its_manual_run(page):
    """Each page goes on from the README's example."""
    exec((SNIPPETS / "README.txt").read_text(), namespace := {"__name__": "snippet"})
    assert namespace["trainer"].summary["test_accuracy"] > 0.7
    exec(page.read_text(), namespace)
