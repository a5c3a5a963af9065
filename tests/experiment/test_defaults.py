"""A method's name means the same on the command line as in Python, and on any machine."""

import inspect
import runpy
import sys

import pytest
import torch
import yaml
from lightning.fabric.accelerators import cuda

from fl_lightning import FederatedTrainer, cli, load_model
from fl_lightning.commands.sweep import expand
from fl_lightning.experiment.yaml_files import read_yaml
from support import ROOT, rows, train


def printed(capsys, monkeypatch, *flags, recipe=None):
    if recipe:
        monkeypatch.setattr(sys, "argv", ["", *flags, "--print-config"])
        runpy.run_path(str(ROOT / f"recipes/{recipe}.py"), run_name="__main__")
    else:
        cli.main(["train", *flags, "--print-config"])
    return yaml.safe_load(capsys.readouterr().out)


def test_the_command_line_has_pythons_defaults(capsys, monkeypatch):
    config, parameters = printed(capsys, monkeypatch), inspect.signature(FederatedTrainer).parameters
    assert (config["weighting"], config["batchnorm"]) == (
        parameters["weighting"].default,
        parameters["batchnorm"].default,
    )
    assert printed(capsys, monkeypatch, "--freeze-backbone")["batchnorm"] == "frozen"
    for flags, expected in (((), "frozen"), (("--method", "fedbn"), "average")):
        assert printed(capsys, monkeypatch, *flags, recipe="fedegg_cifar100")["batchnorm"] == expected


def test_fedbn_gives_each_client_statistics_of_its_own():
    train("--method", "fedbn", "--model", "cnn", "--clients-per-round", 6, "--rounds", 1, "--out", "run")
    first, second = (load_model("run", client=client)[1].running_mean for client in (0, 1))
    assert first.any() and second.any() and not torch.equal(first, second)


def test_only_a_recipe_picks_its_preset_by_the_hardware(capsys, monkeypatch, tmp_path):
    def experiments():
        return printed(capsys, monkeypatch), expand({"methods": ["fedavg"]}, {}, tmp_path)

    without = experiments()
    monkeypatch.setattr(cuda, "num_cuda_devices", lambda: 4)
    assert experiments() == without
    for flags, preset in (((), "paper"), (("--accelerator", "cpu"), "laptop")):
        assert printed(capsys, monkeypatch, *flags, recipe="fedegg_cifar100")["preset"] == preset


@pytest.mark.parametrize("file", sorted((ROOT / "sweeps").glob("*.yaml")), ids=lambda file: file.stem)
def test_the_published_sweeps_state_their_weighting(file):
    content = read_yaml(file)
    assert content["preset"] == "paper" or "weighting" in content


def test_a_run_says_how_long_it_will_take(caplog):
    train("--rounds", 8, "--eval-every", 8)
    assert caplog.text.count("At this pace, the other 5 rounds will take about") == 1


def test_the_clients_training_accuracy_is_logged():
    """A model that does not move scores on its batches what it scores on the training data."""
    train("--lr", 0, "--rounds", 1, "--clients-per-round", 6, "--eval-train-fraction", 1, "--out", "run")
    (row,) = rows("run")
    assert 0 < float(row["train/accuracy"]) == pytest.approx(float(row["clients/train/accuracy_weighted"]))


def test_a_sweep_may_guide_on_imagenet_where_it_is_at_hand(capsys, monkeypatch, tmp_path):
    flags = "--guide-data", "imagenet-or-tiny", "--data", str(tmp_path)
    assert printed(capsys, monkeypatch, *flags)["guide_data"] == "tiny-imagenet"
    (tmp_path / "ILSVRC2012").mkdir()
    assert printed(capsys, monkeypatch, *flags)["guide_data"] == "imagenet"
