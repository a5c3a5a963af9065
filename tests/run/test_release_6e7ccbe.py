"""Runs of release 6e7ccbe. The fixtures were made by it, and must never be made again."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

from fl_common.files import load_tree
from fl_lightning import cli, load_model
from fl_lightning import methods as m
from support import ROOT, Net, everything_in, fit, flat, rows, summary

RUNS = ROOT / "tests/fixtures/runs-6e7ccbe"
SWEEP = (
    "sweep sweep.yaml --out sweep --dataset digits --clients 4 --alpha 0.5 --train-fraction 0.2 --test-samples 100 "
    "--rounds 2 --accelerator cpu --devices 1 --wandb disabled --no-landscape --model cnn --image-size 8"
)


@pytest.fixture(autouse=True)
def copied(isolated):
    shutil.copytree(RUNS, ".", dirs_exist_ok=True)


def resume(name, rounds):
    cli.main(["train", "--out", name, "--resume", "--rounds", str(rounds), "--devices", "1"])


@pytest.mark.parametrize("name", ["private", "private-wards", "fedcl"])
def test_a_command_resumes_to_the_weights_that_the_release_reached(name):
    for rounds in (3, 4):
        resume(name, rounds)
    expected = load_file("after-4-rounds.safetensors")
    for key, value in load_file(f"{name}/model.safetensors").items():
        torch.testing.assert_close(value, expected[f"{name}/{key}"], atol=1e-4, rtol=1e-4)
    config = yaml.safe_load(Path(name, "config.yaml").read_text())
    assert (config["weighting"], config["batchnorm"]) == ("uniform", "frozen")


def test_resuming_moves_what_is_private_out_of_the_folder():
    key, own = load_tree(Path("private/checkpoint/dp-key.safetensors")), flat(load_model("private", client=1))
    resume("private", 2)
    files = everything_in("private")
    assert not any(key.encode() in content for content in files.values())
    assert {name for name in files if "/" in name and "figures" not in name} == {
        "checkpoint/state.safetensors",
        "checkpoint/private.json",
    }
    assert not {"identity", "store"} & load_tree(Path("private/checkpoint/state.safetensors")).keys()
    torch.testing.assert_close(flat(load_model("private", client=1)), own, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["script-private", "script-fedcl"])
def test_a_script_resumes_and_its_test_scores_lose_the_name_of_validation(name):
    class Validating(Net):
        def validation_step(self, batch, batch_idx):
            self.log("val/acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    data = load_file(ROOT / "tests/fixtures/script-runs-v1/data.safetensors")
    *clients, test = (TensorDataset(x, y) for x, y in zip(data["x"].chunk(4), data["y"].chunk(4), strict=True))
    for rounds in (3, 4):
        method = m.DP(noise_multiplier=0.1, key="fixture") if name == "script-private" else m.FedCL(generator_steps=2)
        fit(module := Validating(), clients, test, methods=[method], rounds=rounds, out=name, resume=True)
    torch.testing.assert_close(flat(module), load_file("after-4-rounds.safetensors")[name], atol=1e-4, rtol=1e-4)
    assert [row["test/acc"] for row in rows(name)][:2] == [row["val/acc"] for row in rows(RUNS / name)]
    assert "val/acc" not in rows(name)[0] and "held_out" not in summary(name)


def test_a_sweep_keeps_its_defaults_in_new_seeds_and_loses_its_keys(capsys):
    cli.main([*SWEEP.split(), "--seeds", "0", "1"])
    assert capsys.readouterr().out.count("already done") == 2
    assert not list(Path("sweep").rglob("*key*"))
    for method in ("fedavg", "dp"):
        config = yaml.safe_load(Path(f"sweep/{method}/seed1/config.yaml").read_text())
        assert (config["weighting"], config["batchnorm"]) == ("uniform", "frozen")
    cli.main(["compare", "sweep"])
    assert len(Path("comparison/table.csv").read_text().splitlines()) == 3


def test_a_partition_without_its_held_out_rows_opens_but_is_not_split_again(refused):
    flags = "train --dataset digits --model mlp --image-size 8 --rounds 1 --devices 1 --wandb disabled --no-landscape"
    flags += " --partition fedcl/partition.json"
    assert "--config fedcl/config.yaml" in refused(*flags.split(), "--client-holdout", 0.2)
    cli.main([*flags.split(), "--out", "again"])
    assert summary("again")["partition_fingerprint"] == summary("fedcl")["partition_fingerprint"]
