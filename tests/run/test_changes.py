"""A run is what it says: damage, other data and other code are noticed, and nothing overwrites another experiment."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fl_lightning import UserError, cli, load_model
from fl_lightning.experiment import training as experiment
from fl_lightning.methods import Scaffold
from fl_lightning.run.loop import RunLoop
from support import DIGITS, QUIET, Net, class_folders, federation, fit, picture, rows, snapshot, summary, train

SOURCE = """
import torch
from fl_lightning.methods import Method
from support import Net

ACT, SCALE = torch.nn.Softsign(), 2.0

def squash(x):
    return SCALE * torch.relu(ACT(x))

class Mine(Net):
    def __init__(self):
        super().__init__()
        self.extra = torch.nn.ELU()

    def forward(self, x):
        "The logits."
        return self.head(squash(self.body(x)))

class Shrinks(Method):
    def aggregate(self, server):
        server.update.mul_(0.5)
"""


def fit_source(source, **options):
    exec(source, namespace := {"__name__": "mine"})
    return fit(namespace["Mine"](), methods=[namespace["Shrinks"]()], out="run", resume=True, **options)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        *(
            (*edit, "the model's code")
            for edit in (("relu", "tanh"), ("ELU()", "ELU(2)"), ("Softsign", "Tanh"), ("2.0", "3.0"))
        ),
        ("0.5", "0.6", "shrinks's code"),
    ],
)
def test_other_code_is_named_on_resume(old, new, named):
    fit_source(SOURCE, rounds=1)
    before = snapshot("run")
    with pytest.raises(UserError, match=f"changes in {named}.*allow_changes"):
        fit_source(SOURCE.replace(old, new))
    assert snapshot("run") == before


def test_comments_and_docstrings_are_no_change():
    fit_source(SOURCE, rounds=1)
    assert fit_source("# mine\n\n" + SOURCE.replace("The logits.", "Scores.")).summary["rounds"] == 3


def test_one_changed_sample_of_a_dataset_of_ones_own_is_noticed(caplog):
    clients = [list(client) for client in federation()]
    fit(Net(), clients, rounds=1, out="run")
    clients[1][7] = clients[1][8]
    with pytest.raises(UserError, match="changes in the training samples"):
        fit(Net(), clients, out="run", resume=True)
    assert fit(Net(), clients, out="run", resume=True, allow_changes=True).summary["rounds"] == 3
    assert "with changes in the training samples" in caplog.text
    with pytest.raises(UserError, match="batch_size"):
        fit(Net(), clients, out="run", resume=True, allow_changes=True, batch_size=4)


@pytest.mark.parametrize("change", ["the training samples", "the model's code"])
def test_a_sweep_says_what_has_changed_since_a_run_finished(change, capfd, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    class_folders("images")
    network = "from torch import nn\nclass Own(nn.Sequential):\n    def __init__(self):\n"
    network += "        super().__init__(nn.Flatten(), nn.ReLU(), nn.Linear(192, 2))\n"
    Path("own_network.py").write_text(network)
    flags = f"sweep --methods fedavg --dataset images --image-size 8 --clients 2 --rounds 1 {QUIET} --out runs"
    command = [*flags.split(), "--model", "own_network.py:Own"]
    cli.main(command), cli.main(command)
    assert capfd.readouterr().out.count("already done") == 1
    if change == "the training samples":
        picture("images/cat/1.png", (1, 2, 3))
    else:
        Path("own_network.py").write_text(network.replace("ReLU", "Tanh"))
    with pytest.raises(SystemExit):
        cli.main(command)
    assert f"changes in {change}" in capfd.readouterr().err
    cli.main([*command, "--allow-changes"])
    assert "already done" in capfd.readouterr().out


def test_a_sweep_notices_another_partition(refused):
    command = [
        "sweep",
        "--methods",
        "fedavg",
        *DIGITS.split(),
        *QUIET.split(),
        "--partition",
        "parts.json",
        "--clients",
        "3",
    ]
    Path("parts.json").write_text("[[0, 1], [2], [3]]")
    cli.main(command)
    Path("parts.json").write_text("[[0], [1, 2], [3]]")
    assert "changes in the training samples" in refused(*command)


@pytest.mark.parametrize("pattern", ["state.safetensors", "clients/client-0.*"])
def test_damage_inside_a_checkpoint_is_refused_by_its_checksum(pattern):
    fit(Net(), methods=[Scaffold()], out="run")
    file = next(Path("run/checkpoint").glob(pattern))
    content = bytearray(file.read_bytes())
    first_tensor = 8 + int.from_bytes(content[:8], "little")
    content[first_tensor : first_tensor + 16] = bytes(16)
    file.write_bytes(content)
    with pytest.raises(UserError, match="checksum is wrong"):
        fit(Net(), methods=[Scaffold()], rounds=4, out="run", resume=True)


def stopping_in_round(number, monkeypatch):
    uploads_arrived = RunLoop.uploads_arrived

    def stop(self):
        if self.trainer.round == number:
            raise KeyboardInterrupt
        uploads_arrived(self)

    monkeypatch.setattr(RunLoop, "uploads_arrived", stop)


def test_results_without_their_checkpoint_are_not_overwritten(monkeypatch, refused):
    stopping_in_round(3, monkeypatch)
    with pytest.raises(SystemExit):
        train("--method", "scaffold", "--out", "run")
    shutil.rmtree("run/checkpoint")
    before = snapshot("run")
    assert "without their checkpoint" in refused("train", "--out", "run", "--resume")
    with pytest.raises(UserError, match="without their checkpoint"):
        fit(Net(), out="run", resume=True)
    assert snapshot("run") == before


def test_a_run_that_was_extended_and_stopped_gives_its_latest_model(monkeypatch, caplog):
    train("--rounds", 4, "--out", "four")
    train("--rounds", 2, "--out", "run")
    stopping_in_round(5, monkeypatch)
    with pytest.raises(SystemExit):
        train("--rounds", 9, "--out", "run", "--resume")
    torch.testing.assert_close(load_model("run").state_dict(), load_file("four/model.safetensors"), atol=0, rtol=0)
    assert "after round 4" in caplog.text and not Path("run/model.safetensors").exists()


def test_two_runs_at_once_get_a_folder_each(monkeypatch, refused):
    load_data = experiment.load_data

    def with_another_run_meanwhile(settings):
        monkeypatch.setattr(experiment, "load_data", load_data)
        train("--rounds", 1)
        return load_data(settings)

    monkeypatch.setattr(experiment, "load_data", with_another_run_meanwhile)
    train("--rounds", 2)
    refused("train", "--dataset", "nowhere")
    assert [len(rows(folder)) for folder in sorted(Path("runs").iterdir())] == [2, 1]


def test_what_a_kill_leaves_of_a_save_is_removed():
    fit(Net(), rounds=1, out="run")
    leftovers = [Path("run/checkpoint/.tmpAb3xYz"), Path("run/checkpoint/.state.safetensors.7.partial")]
    for leftover in leftovers:
        leftover.touch()
    fit(Net(), out="run", resume=True)
    assert summary("run")["rounds"] == 3 and not any(map(Path.exists, leftovers))


class MissingPackage:
    """As MONAI puts in the place of an optional import."""

    def __getattr__(self, name):
        raise ImportError("import cupy")


cupy = MissingPackage()


def test_code_that_names_a_missing_optional_package_has_a_fingerprint(tmp_path):
    class MayUseCupy(Net):
        def on_a_gpu(self, values):
            return cupy.asarray(values)

    fit(MayUseCupy(), out=tmp_path, rounds=1)
    assert len(fit(MayUseCupy(), out=tmp_path, rounds=2, resume=True).history) == 2
