import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from fl_common import files
from fl_lightning import UserError, cli, load_model, partition
from fl_lightning.guiding import Selection
from fl_lightning.methods import FedEGG, FedProx, Method, Scaffold
from fl_lightning.run import folder as run_folder
from sample_files import RunsCode
from support import ROOT, Net, blobs, federation, fit, rows, snapshot, summary, train, weights_after


def test_more_rounds_on_other_devices_end_as_an_unbroken_run():
    options = {"methods": [Scaffold()], "clients_per_round": 2, "test": blobs(20), "resume": True}
    fit(Net(), rounds=6, out="whole", **options)
    fit(Net(), rounds=2, out="parts", devices=3, **options)
    fit(Net(seed=1), rounds=6, out="parts", devices=2, **options)
    assert summary("parts")["weights_sha256"] == summary("whole")["weights_sha256"]
    assert rows("parts", timed=False) == rows("whole", timed=False)
    assert len(list(Path("parts/checkpoint/clients").iterdir())) == 4


class DiesOnServer(Method):
    at = None

    def refine(self, server):
        if server.round == DiesOnServer.at:
            raise MemoryError


def test_rows_logged_after_the_checkpoint_are_neither_lost_nor_doubled(monkeypatch, caplog):
    def run(out):
        fit(Net(), rounds=20, methods=[Scaffold(), DiesOnServer()], out=out, resume=True)

    run("whole")
    with monkeypatch.context() as patch:
        patch.setattr(run_folder.RunFolder, "save_is_due", property(lambda self: len(rows("broken")) == 10))
        patch.setattr(DiesOnServer, "at", 18)
        with pytest.raises(MemoryError):
            run("broken")
    assert len(rows("broken")) == 17
    run("broken")
    assert "after round 10" in caplog.text and rows("broken", timed=False) == rows("whole", timed=False)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed"),
        ({"batch_size": 4}, r"batch_size \(8 against 4\)"),
        ({"methods": [FedProx(0.5), FedEGG(blobs(9))]}, "fedprox.mu"),
        ({"methods": [FedProx(), FedEGG(blobs(9, 1))]}, "fedegg's data"),
        ({"methods": []}, "method"),
        ({"module": Net(lr=0.2)}, "optimiser"),
        ({"module": Net(norm=True)}, "parameters"),
        ({"clients": federation(classes=(0, 1))}, "clients' data"),
        ({"lr_schedule": lambda number: 1 / number}, "round 2"),
        ({"rounds": 2}, "finished 3 rounds"),
        ({"resume": False}, "already holds a run"),
    ],
)
def test_another_run_is_refused_and_nothing_is_overwritten(change, named):
    options = {"module": Net(), "methods": [FedProx(), FedEGG(blobs(9))], "out": "run", "resume": True}
    fit(**options)
    before = snapshot("run")
    with pytest.raises(UserError, match=named):
        fit(**options | change)
    assert snapshot("run") == before


def test_a_folder_in_use_is_refused():
    Path("run").mkdir()
    with FileLock("run/.lock"), pytest.raises(UserError, match="in use"):
        fit(Net(), out="run")


@pytest.mark.parametrize(
    ("fault", "message"),
    [("pickle", "damaged"), ("truncated", "damaged"), ("newer", "format version 2"), ("client", "incomplete")],
)
def test_a_bad_checkpoint_is_refused(fault, message):
    fit(Net(), methods=[Scaffold()], out="run")
    state = Path("run/checkpoint/state.safetensors")
    if fault == "pickle":
        torch.save(RunsCode(), state)
    elif fault == "truncated":
        state.write_bytes(state.read_bytes()[:-9])
    elif fault == "newer":
        save_file({name: value.clone() for name, value in load_file(state).items()}, state, {"format_version": "2"})
    else:
        next(Path("run/checkpoint/clients").iterdir()).unlink()
    with pytest.raises(UserError, match=message):
        fit(Net(), methods=[Scaffold()], rounds=4, out="run", resume=True)
    assert not Path("ran").exists()


def test_a_full_disk_leaves_the_previous_checkpoint_whole(monkeypatch):
    def runs_out(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fit(Net(), rounds=2, out="run")
    before = snapshot("run/checkpoint")
    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(files, "save_file", runs_out)
        fit(Net(), out="run", resume=True, devices=2)
    assert snapshot("run/checkpoint") == before
    assert torch.equal(weights_after(out="run", resume=True), weights_after())


def test_the_command_line_resumes_from_the_folder_alone(refused):
    train("--method", "scaffold", "--rounds", 5, "--out", "whole")
    train("--method", "scaffold", "--out", "parts")
    cli.main(["train", "--out", "parts", "--resume", "--rounds", "5", "--accelerator", "cpu"])
    assert summary("parts")["weights_sha256"] == summary("whole")["weights_sha256"]
    assert "alpha (0.5 against 0.2)" in refused("train", "--out", "parts", "--resume", "--alpha", 0.2)


def test_a_stored_run_of_format_1_opens_and_resumes():
    """The fixture must never be made again: it stands for the runs that users keep."""
    for name in ("old", "run"):
        shutil.copytree(ROOT / "tests/fixtures/run-v1", name)
    assert load_model("run")(torch.zeros(1, 1, 8, 8)).shape == (1, 10)
    assert len(partition.load("run/partition.json")) == 4
    assert Selection.load(ROOT / "tests/fixtures/selection-v1.json").matches["cat"][0].name == "tabby"
    cli.main(["compare", "run"])
    cli.main(["train", "--out", "run", "--resume", "--rounds", "5", "--accelerator", "cpu"])
    assert rows("run")[:4] == [row | {"train/accuracy": ""} for row in rows("old")]
    # Recorded from an unbroken run; other processors round differently.
    assert [float(row["test/loss"]) for row in rows("run")[4:]] == pytest.approx([3.47441, 2.41477], rel=1e-3)
