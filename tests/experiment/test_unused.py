"""A setting that the user chose has an effect or is refused, and what is stored goes on as it was."""

from pathlib import Path

import pytest
import torch
import yaml

from fl_lightning import UserError, cli
from fl_lightning.commands import sweep
from fl_lightning.commands.sweep_processes import Process
from fl_lightning.data import Tables
from fl_lightning.experiment.guiding_data import load_guiding
from fl_lightning.experiment.models import Inputs, build_module
from fl_lightning.experiment.resolve import resolve
from fl_lightning.experiment.settings import PRESETS
from fl_lightning.guiding.public import imagenet_descriptions
from fl_lightning.guiding.selection import Match, Selection
from support import QUIET, class_folders, summary, train

BASE = "--dataset digits --model mlp --image-size 8 --rounds 1"
OWN = "support:Net"
PLAIN = """
import torch

def plain():
    return torch.nn.Linear(6, 3)
"""
INPUTS = Inputs(["a", "b", "c"], 8, [0.5], [0.5])


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--model-args.width 7", "model_args.width"),
        ("--pretrained", "pretrained"),
        (f"--model {OWN} --trim", "trim"),
        (f"--model {OWN} --config decay.yaml", "weight_decay"),
        ("--partition iid --alpha 5", "alpha"),
        ("--partition shards --dirichlet-cap", "dirichlet_cap"),
        ("--shards-per-client 3", "shards_per_client"),
        ("--partition two.json --clients 3", "clients"),
        ("--method fedegg --guide-data fonts --guide-images 5", "guide_images"),
        ("--method fedegg --guide-data digits --guide-classes 5", "guide_classes"),
        ("--method fedegg --guide-data generated --guide-source text", "guide_source"),
        ("--method afl --afl.scale 2", "afl.scale"),
        ("--method afl --afl.stages network.1", "afl.stages"),
        ("--method afl --afl.delta 1e-6", "afl.delta"),
        ("--method afl --afl.ridge 0.5", "afl.ridge"),
        ("--method afl --afl.ridge 0.5 --afl.epsilon 1 --afl.classifier lda", "afl.ridge"),
    ],
)
def test_a_setting_without_effect_is_refused(flags, name, refused):
    Path("decay.yaml").write_text("weight_decay: 0.5\n")
    Path("two.json").write_text("[[0, 1], [2, 3]]")
    assert f"{name} would have no effect" in refused("train", *f"{BASE} {QUIET} --out run {flags}".split())
    assert not Path("run").exists()


def test_a_custom_network_on_a_datamodule_is_not_trimmed():
    Path("unused_models.py").write_text(PLAIN)
    settings = resolve({"model": "unused_models.py:plain", "trim": True}, PRESETS)
    with pytest.raises(UserError, match="trim would have no effect"):
        build_module(settings, Inputs([], 0, [], [], offers={}))


def test_more_guiding_classes_than_the_ranking_holds_are_refused():
    ids = list(imagenet_descriptions())[:3]
    class_folders("public", ids, count=1)
    Selection("a test", {"a": [Match(id=name) for name in ids[:2]]}).save("ranking.json")
    settings = resolve({"guide_data": "public", "guide_source": "ranking.json", "guide_classes": 3}, PRESETS)
    with pytest.raises(UserError, match="the ranking holds only 2 classes"):
        load_guiding(settings, INPUTS, Path("run"))


def test_presets_and_printed_defaults_ask_for_nothing(capsys):
    cli.main(["train", "--print-config", "--preset", "paper", "--partition", "iid"])
    asked = resolve({}, PRESETS, yaml.safe_load(capsys.readouterr().out)).asked
    assert "partition" in asked and not asked & {"lr", "alpha", "clients", "trim", "guide_images", "pretrained"}


def test_a_stored_run_with_an_unused_setting_resumes_and_repeats(monkeypatch):
    flags = "--partition", "iid", "--clients", 2, "--alpha", 5, "--local-steps", 1, "--out", "old"
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("fl_lightning.experiment.training.refuse_unused_by_partition", lambda _: None)
        train(*flags, base=BASE)
    train("--config", "old/config.yaml", "--out", "again", base="")
    assert summary("again")["weights_sha256"] == summary("old")["weights_sha256"]
    train(*flags, "--resume", "--rounds", 2, base=BASE)
    assert summary("old")["rounds"] == 2


def test_a_sweep_refuses_only_what_its_one_model_does_not_take(monkeypatch):
    def planned(*methods):
        content = {"model": OWN, "weight_decay": 0.5, "partition": "iid", "alpha": 5, "methods": list(methods)}
        sweep.sweep(content, {"out": "out", "dry_run": True}, None)
        return started.pop()

    started = []
    monkeypatch.setattr(sweep._Runner, "run", lambda _, runs: started.append(runs[0].settings) or set())
    assert not planned("fedavg", {"method": "fedprox", "model": "mlp"}).asked
    settings = planned("fedavg")
    assert settings.asked == {"weight_decay"}

    def resolved_by_the_child(command, **_):
        started.append(resolve({}, PRESETS, command[command.index("--config") + 1]))

    monkeypatch.setattr("subprocess.Popen", resolved_by_the_child)
    Process(settings, None)
    assert started.pop().asked == {"weight_decay"}

    Path(settings.out).mkdir(parents=True)
    Path(settings.out, "config.yaml").write_text("format_version: 1\npreset: laptop\n")
    assert not planned("fedavg").asked


@pytest.mark.parametrize(("classes", "is_random"), [("abc", False), ("ab", True)])
def test_the_run_says_when_the_weights_hold_no_head(classes, is_random, caplog):
    start = build_module(resolve({"model": "mlp"}, PRESETS), Inputs(list(classes), 8, [0.5], [0.5]))
    torch.save(start.network.state_dict(), "start.pt")
    build_module(resolve({"model": "mlp", "weights": "start.pt"}, PRESETS), INPUTS, announce=True)
    assert ("The head starts at random" in caplog.text) == is_random


def test_a_table_without_test_rows_is_told_what_is_held_out_instead():
    Path("t.csv").write_text("a,label,split\n" + "".join(f"{row},{row % 2},train\n" for row in range(100)))
    with pytest.raises(UserError, match=r"34% of each client's rows held out .* --split-column none"):
        Tables("t.csv").records  # noqa: B018
    assert len(Tables("t.csv", split_column="none", drop="split")._datasets["test"]) == 34
