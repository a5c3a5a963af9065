"""A private run's folder and its W&B record can be given to anyone."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.loggers import WandbLogger
from PIL import Image
from safetensors.torch import load_file
from torch.utils.data import Subset, TensorDataset

from fl_common.files import load_tree
from fl_lightning import UserError, cli, load_model
from fl_lightning import methods as m
from fl_lightning.commands import sweep
from fl_lightning.experiment.datasets import load_data
from fl_lightning.experiment.resolve import resolve
from fl_lightning.experiment.settings import PRESETS
from fl_lightning.methods.privacy.dp import default_delta
from fl_lightning.run import private_folder
from support import (
    DIGITS,
    QUIET,
    Net,
    blobs,
    everything_in,
    federation,
    fit,
    flat,
    rows,
    summary,
    train,
    wandb_records,
    weights_after,
)

WARDS = "--dataset wards/scans.csv --model mlp --image-size 8 --rounds 1 --method dp --dp.noise-multiplier 0"
CLASSES = ("--classes", "flu,healthy,rare disease")


def wards(*, with_stranger=False, own_test_images=0):
    """Five patients. The stranger takes the first one's place, with more and smaller images of a class of their own."""
    shutil.rmtree("wards", ignore_errors=True)
    Path("wards").mkdir()
    lines = ["path,label,client,split"]

    def add(name, label, client, split, side=8):
        seed = int.from_bytes(name.encode())
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (side, side, 3), dtype=np.uint8)).save(
            f"wards/{name}.png"
        )
        lines.append(f"{name}.png,{label},{client},{split}")

    for index in range(30) if with_stranger else ():
        add(f"stranger-{index}", "rare disease", "a stranger", "train", side=5)
    for client in range(with_stranger, 5):
        for index in range(4):
            add(f"{client}-{index}", ("flu", "healthy")[index % 2], f"patient{client}", "train")
    for index in range(4):
        add(f"test-{index}", ("flu", "healthy")[index % 2], f"patient{index + 1}" * (index < own_test_images), "test")
    Path("wards/scans.csv").write_text("\n".join(lines) + "\n")


def leaves(value, path=""):
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: leaf for key, item in items for name, leaf in leaves(item, f"{path}/{key}").items()}
    return {path: value}


def published(run):
    """Every value in every file, by where it stands."""
    found = {}
    for name, content in everything_in(run).items():
        file = Path(run, name)
        if name.startswith("wandb/"):
            found |= {name.partition("/files/")[2]: content} if "/files/" in name and "/media/" not in name else {}
        elif name == "checkpoint/state.safetensors":
            found |= leaves(load_tree(file), name)
        elif name.endswith(".safetensors"):
            found |= leaves(load_file(file), name)
        elif name.endswith((".json", ".yaml")):
            found |= leaves(yaml.safe_load(content) if name.endswith(".yaml") else json.loads(content), name)
        elif name == "metrics.csv":
            found |= leaves([{key: float(cell or "nan") for key, cell in row.items()} for row in rows(run)], name)
        else:
            found[name] = content
    records = wandb_records(run)
    assert not {"environment", "stats", "output_raw"} & {record["type"] for record in records}
    for kind in ("history", "config"):
        found |= leaves([record[kind] for record in records if record["type"] == kind], f"W&B/{kind}")
    return found


@pytest.mark.parametrize("stacked", ["", "+ditto"])
def test_neighbouring_datasets_differ_by_no_more_than_the_bound_in_any_file_or_in_wandb(stacked, caplog):
    """Without noise, so that anything which is not the clipped update would show."""
    clip, results = 1e-3, []
    for with_stranger in (False, True):
        wards(with_stranger=with_stranger)
        caplog.clear()
        train(*CLASSES, "--method", f"dp{stacked}", "--dp.clip", clip, "--out", "run", "--wandb", "offline", base=WARDS)
        stored = b"".join(everything_in("run").values())
        assert b"patient" not in stored and b"stranger" not in stored
        said = [record.getMessage() for record in caplog.records if record.name == "fl_lightning"]
        said = [line for line in said if not line.startswith(("Round ", "W&B", "The run's key"))]
        results.append((published("run"), said))
        shutil.rmtree("run")
    (first, said), (second, other_said) = results
    assert first.keys() == second.keys() and said == other_said and "W&B/history/0/item/test/loss" in first
    # Names that are drawn at random, clock times, and the hash of the model.
    unrelated = ("private.json/name", "wandb_id", "weights_sha256", "_timestamp", "_runtime", "time_ms", ".filenames")
    moved = {"model.safetensors": 0.0, "checkpoint": 0.0}
    for name, value in first.items():
        if isinstance(value, torch.Tensor):
            moved[name.partition("/")[0]] += float((value - second[name]).double().square().sum())
        elif not any(part in name for part in unrelated):
            assert second[name] == pytest.approx(value, abs=clip, nan_ok=True), name
    assert all(0 < squares**0.5 <= 2 * clip / 5 for squares in moved.values())


def test_classes_come_from_a_public_list(refused):
    wards(with_stranger=True)
    flags = ["train", *WARDS.split(), *QUIET.split(), "--out", "run"]
    assert "--classes" in refused(*flags)
    assert "'rare disease', which --classes does not list" in refused(*flags, "--classes", "flu,healthy")
    assert "--image-size" in refused(*flags, *CLASSES, "--image-size", "none")
    assert not Path("run").exists()
    train("--classes", "unseen,rare disease,healthy,flu", "--out", "run", base=WARDS)
    assert json.loads(Path("run/model.json").read_text())["classes"] == ["unseen", "rare disease", "healthy", "flu"]
    assert load_model("run")(torch.zeros(1, 3, 8, 8)).shape == (1, 4)


def test_one_clients_images_do_not_decide_how_the_others_are_read():
    def first_image(with_stranger):
        wards(with_stranger=with_stranger)
        flags = {"dataset": "wards/scans.csv", "model": "mlp", "image_size": 8, "method": "dp", "dp.epsilon": 1}
        return load_data(resolve(flags | {"classes": CLASSES[1]}, PRESETS)).clients["patient1"].train[0][0]

    assert torch.equal(first_image(False), first_image(True))


def test_listed_classes_keep_each_image_its_label():
    wards()
    flags = {"dataset": "wards/scans.csv", "model": "mlp", "classes": "other, healthy, flu"}
    data = load_data(resolve(flags, PRESETS))
    assert [label for _, label in data.clients["patient0"].train] == [2, 1, 2, 1] == data.test.targets.tolist()


@pytest.mark.parametrize("own_test_images", [1, 4])
def test_no_score_comes_from_the_clients_own_samples(own_test_images, refused):
    wards(own_test_images=own_test_images)
    train(*CLASSES, "--out", "run", base=WARDS)
    assert summary("run")["test_loss"] is None and not any(row["test/loss"] for row in rows("run"))
    flags = [*WARDS.split(), *QUIET.split(), *CLASSES]
    assert "--public-data" in refused("train", *flags, "--holdout", 0.2)
    Path("sweep.yaml").write_text("methods: [dp]\ntune: {lr: [0.01, 0.1]}\n")
    assert "`tune:`" in refused("sweep", "sweep.yaml", *flags) and not Path("runs/sweep").exists()
    train("--public-data", "--holdout", 0.2, "--out", "public", base=WARDS)
    assert summary("public")["test_loss"] > 0
    pool = blobs(30)
    with pytest.raises(UserError, match="holds samples that clients train on"):
        fit(Net(), [Subset(pool, range(10)), Subset(pool, range(10, 20))], pool, methods=[m.DP(noise_multiplier=1)])


def test_a_private_final_run_holds_no_tuning_score():
    Path("sweep.yaml").write_text("methods: [dp]\ndp.noise_multiplier: 0.01\ntune: {dp.clip: [0.001, 1]}\n")
    cli.main(["sweep", "sweep.yaml", *DIGITS.split(), *QUIET.split(), "--out", "runs"])
    choice = json.loads(Path("runs/dp/seed0/sweep.json").read_text())["choice"]
    assert choice["chosen"] == {"dp.clip": 1} and [trial["score"] for trial in choice["trials"]] == [None, None]


def noise_of(clients=None, module=None, multiplier=1, **options):
    """In units of its deviation. The clients do not move, so all of the change is noise."""
    start = flat(module := module or Net(lr=0))
    fit(module, clients, methods=[m.DP(noise_multiplier=multiplier, key="one key")], **{"rounds": 1} | options)
    return (flat(module) - start) * 4 / multiplier


def test_one_key_gives_the_same_noise_only_to_the_same_run():
    noise = noise_of()
    assert torch.equal(noise, noise_of(out="kept", devices=2))
    others = [
        noise_of(multiplier=2),
        noise_of(federation((20, 33, 7, 39))),
        noise_of(federation(classes=(0, 1))),
        noise_of(module=Net(lr=0, seed=1)),
        noise_of(module=Net(lr=1e-9)),
        noise_of(lr_schedule=lambda _: 0.5),
        noise_of(batch_size=4),
    ]
    assert all(abs(float(torch.cosine_similarity(noise, other, dim=0))) < 0.4 for other in others)


def test_a_copy_of_the_folder_does_not_give_the_noise(monkeypatch):
    def private(out, clients=None, **options):
        return weights_after(Net(lr=0), clients, methods=[m.DP(noise_multiplier=1)], out=out, resume=True, **options)

    released = private("run", rounds=1)
    folder = private_folder.find(Path("run"))
    key = load_tree(folder / "dp-key.safetensors")["key"].encode()
    assert folder.stat().st_mode & 0o077 == 0 and not any(key in own for own in everything_in("run").values())
    Path("dummy/checkpoint").mkdir(parents=True)
    shutil.copy("run/checkpoint/private.json", "dummy/checkpoint")
    blank = [TensorDataset(torch.zeros(2, 6), torch.zeros(2).long())] * 4
    assert not torch.allclose(private("dummy", blank, rounds=1), released, atol=0.01)
    # A kill before the first checkpoint must not lead to a second release.
    for name in ("checkpoint/state.safetensors", "summary.json", "model.safetensors", "metrics.csv"):
        Path("run", name).unlink()
    assert torch.equal(private("run", rounds=1), released)
    monkeypatch.setenv("FL_LIGHTNING_STATE", "another machine")
    with pytest.raises(UserError, match="needs its private folder"):
        private("run", rounds=2)


def test_clients_own_models_stay_behind_and_a_copy_has_its_own(monkeypatch):
    def run(out, rounds):
        fit(Net(), methods=[m.DP(noise_multiplier=0.1), m.Ditto()], out=out, rounds=rounds, resume=True)
        return flat(load_model(out, module=Net(), client=1))

    first = run("run", 1)
    assert not Path("run/client_models").exists() and not Path("run/checkpoint/clients").exists()
    shutil.copytree("run", "copy")
    longer = run("copy", 3)
    assert torch.equal(flat(load_model("run", module=Net(), client=1)), first) and torch.equal(run("run", 3), longer)
    monkeypatch.setenv("FL_LIGHTNING_STATE", "another machine")
    load_model("run", module=Net())
    with pytest.raises(UserError, match="needs its private folder"):
        load_model("run", module=Net(), client=1)


def test_what_a_method_logs_is_withheld_unless_it_suits_privacy():
    class Sizes(m.Method):
        def refine(self, server):
            server.log("largest", max(server.sizes))

    trainer = fit(Net(), methods=[m.DP(noise_multiplier=1), Sizes()], rounds=1)
    assert "sizes/largest" not in trainer.history[0] and "dp/epsilon" in trainer.history[0]


def test_the_default_delta_stays_below_one_over_the_number_of_clients():
    assert [default_delta(count) for count in (3, 99_999, 100_000, 2_000_000)] == [1e-5, 1e-5, 1e-6, 1e-7]
    with pytest.raises(UserError, match=r"afl\.delta"):
        fit(Net(), [blobs(100_000)], methods=[m.AFL(epsilon=1)], rounds=0)


SIGNED = """
from dataclasses import dataclass
from pathlib import Path
from fl_lightning.methods import Method

@dataclass
class Signed(Method):
    secrets = ("token",)
    token: str = ""

    def start(self, server):
        Path("received").write_text(self.token)
"""


@pytest.mark.parametrize("forks", [True, False])
def test_no_methods_secret_reaches_a_file_a_name_or_a_logger(forks, capfd, monkeypatch):
    Path("signed.py").write_text(SIGNED)
    own = "{method: 'signed.py:Signed', signed.token: sesame-2}"
    Path("sweep.yaml").write_text(f"methods: [{own}{', fedavg' * forks}]\ncases: [{{dp.key: sesame-3}}]\n")
    flags = ["sweep", "sweep.yaml", *DIGITS.split(), *QUIET.split(), "--rounds", "1", "--out", "runs"]
    flags += ["--wandb", "offline", "--dp.key", "sesame-1"]
    monkeypatch.setattr(sys, "argv", ["fl-lightning", *flags])
    monkeypatch.setattr(sweep, "forks", lambda: forks)
    wandb.teardown()
    cli.main(flags)
    stored = everything_in("runs")
    assert Path("received").read_text() == "sesame-2" and any(name.endswith(".wandb") for name in stored)
    assert not [name for name, content in stored.items() if "sesame" in name or b"sesame" in content]
    assert "sesame" not in "".join(capfd.readouterr())


def test_a_scripts_own_settings_are_stored_without_the_secret():
    config = {"args": {"noise_key": "sesame", "lr": 0.1}, "dp": {"key": 7}}
    logger = WandbLogger(save_dir=os.getcwd(), offline=True)
    fit(Net(), methods=[m.DP(noise_multiplier=1, key="sesame")], config=config, logger=logger, rounds=1, out="run")
    stored = yaml.safe_load(Path("run/config.yaml").read_text())
    assert stored["args"] == {"lr": 0.1} and "key" not in stored["dp"]
    assert not any(b"sesame" in content for content in everything_in("wandb").values())


def test_a_callback_that_asks_for_wandb_in_setup_does_not_publish_the_command_line(monkeypatch):
    class Early(Callback):
        def setup(self, trainer, module, stage):
            self.run_id = trainer.logger.experiment.id

    monkeypatch.setattr(sys, "argv", ["train.py", "--key", "sesame"])
    wandb.teardown()
    logger, callback = WandbLogger(save_dir=os.getcwd(), offline=True), Early()
    fit(Net(), methods=[m.DP(noise_multiplier=1, key="sesame")], callbacks=[callback], logger=logger, rounds=1)
    assert wandb.run is None and list(Path("wandb").glob(f"offline-run-*-{callback.run_id}"))
    assert not any(b"sesame" in content for content in everything_in("wandb").values())


def test_what_clients_log_or_print_does_not_reach_wandb(caplog):
    class Direct(Net):
        def training_step(self, batch, batch_idx):
            wandb.log({"telling": len(batch[1])})
            print("telling")
            if wandb.run:
                wandb.run.log({"telling": len(batch[1])})
            return super().training_step(batch, batch_idx)

    logger = WandbLogger(save_dir=os.getcwd(), offline=True)
    trainer = fit(Direct(), None, blobs(9), methods=[m.DP(noise_multiplier=0.01)], logger=logger, rounds=1)
    assert not any(b"telling" in content for content in everything_in("wandb").values())
    assert trainer.summary["test_loss"] > 0 and "wandb.log is dropped" in caplog.text
