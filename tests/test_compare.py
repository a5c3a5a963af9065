import csv
import json
import re
import sys
from pathlib import Path

import pytest
import yaml

from fl_lightning import cli
from fl_lightning.commands.sweep import expand
from fl_lightning.experiment.yaml_files import read_yaml
from support import QUIET, ROOT, rows, summary

SMALL = f"--dataset digits --model mlp --image-size 8 --clients 4 --lr 0.1 {QUIET}"


def write_run(folder, accuracies, **config):
    Path(folder).mkdir(parents=True)
    defaults = {"format_version": 1, "method": "fedavg", "seed": 0, "rounds": len(accuracies), "clients_per_round": 2}
    Path(folder, "config.yaml").write_text(yaml.safe_dump(defaults | config))
    lines = [f"{number},{value},1,1000000,500000\n" for number, value in enumerate(accuracies, 1)]
    Path(folder, "metrics.csv").write_text(
        "round,test/accuracy,test/loss,comm/bytes_up,comm/bytes_down\n" + "".join(lines)
    )
    Path(folder, "summary.json").write_text(
        json.dumps({"format_version": 1, "test_fingerprint": "t", "partition_fingerprint": "p"})
    )


def table():
    with Path("comparison/table.csv").open(encoding="utf-8") as file:
        return {row["method"]: row for row in csv.DictReader(file)}


def test_the_figures_by_hand(capsys):
    write_run("r/a0", [0.1, 0.2, 0.4])
    write_run("r/a1", [0.3, 0.5, 0.7], seed=1)
    write_run("r/b0", [0.2, 0.5, 0.5], method="other")
    write_run("r/b1", [0.6, 0.6, 0.8], method="other", seed=1)
    cli.main(["compare", "r", "--last", "2", "--target", "0.5"])
    expected = {"final_accuracy_mean": 0.65, "last_rounds_accuracy_mean": 0.6, "difference_mean": 0.15}
    expected |= {"difference_std": 0.05 * 2**0.5, "rounds_to_target_mean": 1.5, "bytes_to_target_mean": 2.25e6}
    assert {name: float(table()["other"][name]) for name in expected} == pytest.approx(expected)
    output = capsys.readouterr()
    assert "2.0 (1 of 2)" in output.out and "+15.00 ± 7.07" in output.out and "warning" not in output.err


@pytest.mark.parametrize(
    ("change", "warning"),
    [({"local_steps": 9}, "local_steps"), ({"seed": 4}, "different seeds"), ({"dataset": "x"}, "not comparable")],
)
def test_runs_that_are_not_comparable_are_pointed_out(change, warning, capsys):
    write_run("a", [0.1])
    write_run("b", [0.2], method="other", **change)
    cli.main(["compare", "a", "b"])
    assert warning in capsys.readouterr().err and warning in Path("comparison/index.html").read_text()


def test_other_settings_are_not_averaged_as_seeds():
    write_run("a", [0.1], lr=1)
    write_run("b", [0.2], lr=2, seed=1)
    cli.main(["compare", "a", "b"])
    assert list(table()) == ["fedavg (lr=1)", "fedavg (lr=2)"]


def test_a_hostile_name_stays_text(tmp_path):
    name = r"=SUM(<b>100%_$\x$ ../../up"
    Path("s.yaml").write_text(yaml.safe_dump({"methods": [{"method": "fedavg", "name": name}]}))
    cli.main(["sweep", "s.yaml", *SMALL.split(), "--rounds", "1", "--out", "deep/er"])
    assert len(list(tmp_path.rglob("summary.json"))) == len(list(tmp_path.glob("deep/er/*/seed0/summary.json"))) == 1
    cli.main(["compare", "deep"])
    assert list(table()) == [f"'{name}"]
    assert "<b>" not in Path("comparison/index.html").read_text() + Path("comparison/table.md").read_text()
    assert r"=SUM(\textless{}b\textgreater{}100\%\_\$\textbackslash{}x\$" in Path("comparison/table.tex").read_text()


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


@pytest.mark.renders
def test_the_page_is_self_contained_with_landscapes_and_paths_on_one_plane():
    cli.main(["sweep", "--methods", "fedavg", "fedavgm", *SMALL.split(), "--rounds", "3", "--landscape"])
    cli.main(["compare", "runs", "--paths"])
    sources = re.findall(r'(?:src|href)="(.{22})', Path("comparison/index.html").read_text())
    assert sources == ["data:image/png;base64,"] * 3
    first, second = json.loads(Path("comparison/paths.json").read_text())["paths"].values()
    assert first[0] == pytest.approx(second[0]) and first[-1] != pytest.approx(second[-1])


@pytest.mark.parametrize("file", sorted((ROOT / "sweeps").glob("*.yaml")), ids=lambda file: file.stem)
def test_the_shipped_sweeps_resolve(file, capsys):
    cli.main(["sweep", str(file), "--dry-run"])
    assert capsys.readouterr().out.count("/seed") >= 4 and not Path("runs").exists()


@pytest.mark.parametrize(
    "failure",
    ["raise RuntimeError('broken')", "raise WorkerLost('gone')", "sys.exit(3)", "os.kill(os.getpid(), signal.SIGKILL)"],
)
def test_a_sweep_outlives_any_failure(failure, refused, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("failing.py").write_text(
        "import os, signal, sys\n"
        "from fl_lightning.methods import Method\n"
        "from fl_lightning.runtime.team import WorkerLost\n"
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
