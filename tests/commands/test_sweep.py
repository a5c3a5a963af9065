"""Sweeps of real, small runs."""

import shutil
import sys
from pathlib import Path

import pytest

from fl_lightning import cli
from fl_lightning.commands.sweep import expand
from fl_lightning.experiment.yaml_files import read_yaml
from support import QUIET, ROOT, rows, summary

SMALL = f"--dataset digits --model mlp --image-size 8 --clients 4 --lr 0.1 {QUIET}"


def test_a_sweep_pairs_its_runs_skips_and_resumes(capsys):
    sweep = [
        "sweep",
        "--methods",
        "fedavg",
        "fedprox",
        "--alphas",
        "0.5",
        "--seeds",
        "0,1",
        *SMALL.split(),
        "--fedprox.mu",
        "0",
    ]
    cli.main([*sweep, "--rounds", "2"])
    cli.main([*sweep, "--rounds", "2"])
    assert capsys.readouterr().out.count("already done") == 4
    cli.main([*sweep, "--rounds", "3"])
    results = {
        (path.parts[-2], path.name): summary(path)["weights_sha256"] for path in Path("runs/sweep").glob("*/*/*")
    }
    assert (
        results["fedavg", "seed0"]
        == results["fedprox", "seed0"]
        != results["fedprox", "seed1"]
        == results["fedavg", "seed1"]
    )
    assert len(rows("runs/sweep/alpha=0.5/fedavg/seed1")) == 3


def test_one_failure_does_not_end_a_sweep(refused):
    Path("s.yaml").write_text("methods:\n  - {method: fedavg, lr: 1e30}\n  - fedavg\n")
    assert "1 of 2 runs failed" in refused("sweep", "s.yaml", *SMALL.replace("--lr 0.1", "--rounds 2").split())
    assert summary("runs/s/fedavg/seed0")["rounds"] == 2


@pytest.mark.parametrize("file", sorted((ROOT / "sweeps").glob("*.yaml")), ids=lambda file: file.stem)
def test_the_shipped_sweeps_resolve(file, capsys):
    shutil.copytree(ROOT / "recipes", "recipes")
    cli.main(["sweep", str(file), "--dry-run"])
    assert capsys.readouterr().out.count("/seed") >= 2 and not Path("runs").exists()


@pytest.mark.parametrize(
    "failure",
    ["raise RuntimeError('broken')", "raise WorkerLost('gone')", "sys.exit(3)", "os.kill(os.getpid(), signal.SIGKILL)"],
)
def test_a_sweep_outlives_any_failure(failure, refused, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("failing.py").write_text(
        "import os, signal, sys\n"
        "from fl_lightning.methods import Method\n"
        "from fl_lightning.executors.local.team import WorkerLost\n"
        f"class Fails(Method):\n    def aggregate(self, server):\n        {failure}\n"
    )
    error = refused("sweep", "--methods", "failing.py:Fails", "fedavg", *SMALL.split(), "--rounds", 1)
    assert "1 of 2 runs failed" in error and summary("runs/sweep/fedavg/seed0")["rounds"] == 1


def test_a_sweep_file_may_merge_entries():
    Path("s.yaml").write_text(
        "methods:\n  - &a {name: a, method: fedprox, lr: 0.1}\n  - &b {<<: *a, name: b, fedprox.mu: 1}\n"
        "  - {<<: *b, name: c, lr: 0.3}\n"
    )
    runs = expand(read_yaml("s.yaml"), {}, Path("out"))
    found = [(run.name, run.lr, run.arguments["fedprox"]["mu"]) for run in runs]
    assert found == [("a", 0.1, 0.01), ("b", 0.1, 1), ("c", 0.3, 1)]
