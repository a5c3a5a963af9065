"""The `deploy` commands. One rehearsal runs NVFlare; the other experiments go over plain links."""

import ctypes
import fcntl
import json
import logging
import os
import re
import shutil
import socket
import struct
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fl_lightning import UserError, cli
from fl_lightning.deploy import kits, parties, workspace
from fl_lightning.executors.remote.remote_sites import RemoteSites
from fl_lightning.experiment.apart import load_own_data, site_names
from fl_lightning.experiment.resolve import resolve
from fl_lightning.experiment.settings import PRESETS
from fl_lightning.experiment.training import run_experiment
from remote_sites import Federation
from support import ROOT, everything_in, in_a_fork, summary

QUIET = {"wandb": "disabled", "devices": 1, "accelerator": "cpu", "rounds": 2}


def enter_a_network_of_loopback_alone():
    new_network, new_users, set_flags, up = 0x40000000, 0x10000000, 0x8914, 0x1
    if ctypes.CDLL(None).unshare(new_network | (new_users if os.geteuid() else 0)):
        return False
    with socket.socket() as own:
        fcntl.ioctl(own, set_flags, struct.pack("16sH22x", b"lo", up))
    return True


def test_the_manuals_rehearsal_ends_in_the_bits_of_the_simulation():
    pages = "".join((ROOT / "docs/guides" / page).read_text() for page in ("your-project.md", "deploy.md"))
    for name, content in re.findall(r'```\w+ title="(.*?)"\n(.*?)```', pages, re.S):
        Path(name).write_text(content)
    commands = re.findall(r"^fl-lightning (.* --method scaffold .*)", pages, re.M)

    def run():
        if not enter_a_network_of_loopback_alone():
            return None
        for command in commands:
            cli.main([*command.split(), "--wandb", "disabled", "--devices", "1", "--rounds", "3"])
        own = os.readlink("/proc/self/ns/net")
        return [process.cmdline() for process in psutil.process_iter() if network_of(process) == own]

    if (processes := in_a_fork(run, seconds=300)) is None:
        pytest.skip("no network namespace can be made here")
    assert len(processes) == 1, "only the rehearsal's own process is left"
    assert summary("runs/rehearsed")["weights_sha256"] == summary("runs/simulated")["weights_sha256"]
    entries = [json.loads(line) for line in Path("runs/rehearsed-sites/south/sent.jsonl").read_text().splitlines()]
    assert [entry["round"] for entry in entries if entry["asked"] == "train"] == [1, 2, 3]


def network_of(process):
    try:
        return os.readlink(f"/proc/{process.pid}/ns/net")
    except OSError:
        return None


def test_each_site_makes_its_own_key(capsys, refused):
    def deploy(*words):
        cli.main(["deploy", *words])
        return capsys.readouterr().out

    said = deploy("init", "study", "--host", "hub.invalid", "--sites", "north", "south", "--own-keys")
    fingerprint = re.search(r"SHA256:\S+", said)[0]
    deploy("request", "north")
    deploy("sign", "study/coordinator", "north/north.request.zip")
    accept = ("accept", "north", "north/north.signed.zip", "--fingerprint")
    assert "ingerprint" in refused("deploy", *accept, "SHA256:" + ":".join(["00"] * 32))
    assert "will connect to hub.invalid:8002" in deploy(*accept, fingerprint)

    kit = kits.Kit.read("north", of_coordinator=False)
    key = load_pem_private_key(kit.private_key.read_bytes(), None)
    certificate, root = (
        x509.load_pem_x509_certificate(file.read_bytes()) for file in (kit.certificate, kit.root_certificate)
    )
    certificate.verify_directly_issued_by(root)
    assert certificate.public_key() == key.public_key() and "CN=north" in certificate.subject.rfc4514_string()
    assert kit.private_key.read_bytes() not in everything_in("study").values() and not kit.folder.stat().st_mode & 0o77

    as_submitter = kits._request(
        {"name": "north@site.invalid", "type": "admin", "role": "lead", "org": "site"}, Path("lead")
    )
    for request in (kits.request(Path("east")), as_submitter):
        assert "The sites are north, south" in refused("deploy", "sign", "study/coordinator", request)
    assert "never overwritten" in refused("deploy", "request", "north")
    assert "cannot be called 'Long Beach'" in refused("deploy", "init", "new", "--host", "hub", "--sites", "Long Beach")
    assert "a site's kit" in refused("deploy", "sign", "north", as_submitter)

    local = workspace.make_workspace(kit) / "local"
    resources, rights = (json.loads((local / f"{name}.json").read_text()) for name in ("resources", "authorization"))
    assert resources["class_allow_list"] == [workspace.SPOKE] and resources["allow_log_streaming"] is False
    assert [own["byoc"] for own in rights["permissions"].values()] == ["none"]


class Apart(Federation):
    """Each party works in a folder that holds only its own files."""

    def __init__(self, experiment, files):
        self.experiment, self.files = QUIET | experiment, files
        super().__init__(None, names=site_names(resolve({}, PRESETS, self.experiment)))

    def _be_site(self, name, listener):
        Path(name).mkdir()
        os.chdir(Path(shutil.copy(self.files[name], name)).parent)
        parties.take_part(listener.accept, name, resolve({}, PRESETS, self.experiment), parties.Limits(), Path("kit"))

    def run(self, monkeypatch):
        with self, self.linked() as links, monkeypatch.context() as patch:
            Path("coordinator").mkdir()
            patch.chdir("coordinator")
            return run_experiment(resolve({}, PRESETS, self.experiment), RemoteSites(self.names, links))

    def assert_same_bits(self, monkeypatch):
        real, simulated = self.run(monkeypatch), run_experiment(resolve({}, PRESETS, self.experiment))
        assert real.summary["weights_sha256"] == simulated.summary["weights_sha256"]
        assert real.client_metrics == simulated.client_metrics and len(real.client_metrics) == 2


def tables(wards=("ab", "ab"), **arguments):
    rng, files = np.random.default_rng(0), {"south": "south.csv", "north": "north.csv"}
    for file, count, levels in zip(files.values(), (40, 55), wards, strict=True):
        lines = [f"{rng.normal():.3f},{rng.choice(list(levels))},{rng.choice(['ill', 'well'])}\n" for _ in range(count)]
        Path(file).write_text("".join(["pressure,ward,label\n", *lines]))
    model = {"class_path": f"{ROOT}/recipes/hospitals_heart.py:LogisticRegression", "init_args": {"lr": 0.1}}
    data = {"class_path": "fl_lightning.data.Tables", "init_args": {"batch_size": 8, "scale_by": "client"} | arguments}
    return {"model": model, "data": data, "sites": {name: {"data": file} for name, file in files.items()}}, files


def test_sites_of_tables(monkeypatch):
    experiment, files = tables()
    Apart(experiment | {"method": "ditto", "lr_decay": 0.5}, files).assert_same_bits(monkeypatch)


def test_a_site_reads_its_data_without_lightnings_lines_about_devices(caplog, monkeypatch):
    for name in ("lightning", "lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning"):
        monkeypatch.setattr(logging.getLogger(name), "propagate", True)
    load_own_data(resolve({}, PRESETS, QUIET | tables()[0]), "north")
    assert "north.csv" in caplog.text and "GPU available" not in caplog.text


def test_sites_whose_columns_would_mean_different_things_are_refused(monkeypatch):
    with pytest.raises(UserError, match=r"differ in their features: north has .*ward=c.*, and south has .*ward=b"):
        Apart(*tables(("ab", "ac"))).run(monkeypatch)


def test_sites_of_images_with_a_guiding_task_at_the_coordinator(monkeypatch):
    rng, files = np.random.default_rng(0), {"north": "north.npz", "south": "south.npz"}
    for file in (*files.values(), "guiding.npz"):
        images, labels = rng.integers(0, 255, (24, 8, 8), np.uint8), np.arange(24) % 3
        np.savez(file, x_train=images[:12], y_train=labels[:12], x_test=images[12:], y_test=labels[12:])
    experiment = {
        "model": "mlp",
        "data": {"class_path": "fl_lightning.data.Images", "init_args": {"image_size": 8}},
        "sites": {name: {"dataset": file} for name, file in files.items()},
        "method": "fedegg",
        "fedegg": {"until": 2},
        "guide_data": str(Path("guiding.npz").absolute()),
    }
    Apart(experiment, files).assert_same_bits(monkeypatch)


@pytest.mark.parametrize(
    ("arguments", "flags", "message"),
    [
        ({"scale_by": "all"}, [], "Give data.init_args.scale_by: client"),
        ({}, ["--holdout", "0.2"], "holdout draws from the rows of all sites"),
        ({}, ["--compile"], "compile needs data at the coordinator"),
        (None, ["--dataset", "digits"], "A deployment needs `sites:`"),
    ],
)
def test_what_needs_all_the_data_in_one_place_is_refused(refused, arguments, flags, message):
    Path("experiment.yaml").write_text(yaml.safe_dump(QUIET | ({} if arguments is None else tables(**arguments)[0])))
    assert message in refused("deploy", "rehearse", "--config", "experiment.yaml", *flags)
