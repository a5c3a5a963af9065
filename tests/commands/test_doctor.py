import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from fl_lightning import cli
from fl_lightning.commands import doctor, trial_run
from fl_lightning.executors.local.team import Team
from support import NO_KERNEL, break_the_gpu, python, serving


def findings(text):
    return {
        subject.strip(): (status, rest)
        for status, subject, rest in re.findall(r"^(ok|note|FAILED) +(.{15})(.*)", text, re.M)
    }


@pytest.fixture
def examine(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "LEAST_DISK", 0)

    def run():
        try:
            cli.main(["doctor"])
        except SystemExit as stop:
            return findings(capsys.readouterr().out), stop.code
        return findings(capsys.readouterr().out), 0

    return run


def failures(found):
    return {subject: text for subject, (status, text) in found.items() if status == "FAILED"}


def test_two_healthy_gpus(pretend, examine, monkeypatch):
    monkeypatch.setattr(doctor, "LEAST_SHARED_MEMORY", 0)
    found, status = pretend(2, examine)
    assert status == 0 and "wandb login" in found["W&B"][1]
    assert {found[subject][0] for subject in ("versions", "GPU 0", "GPU 1", "gloo", "NCCL", "same bits")} == {"ok"}


def test_each_failure_names_its_cure(examine, monkeypatch):
    break_the_gpu(monkeypatch, NO_KERNEL)
    Path("a file").touch()
    monkeypatch.setenv("FL_LIGHTNING_CACHE", "a file/cache")
    monkeypatch.setattr(doctor.metadata, "requires", lambda _: ["numpy>=99", "absent-package", "x; extra == 'dev'"])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64e6))
    with serving(lambda *_: (401, {"errors": [{"message": "unauthorised"}]})) as url:
        monkeypatch.setenv("WANDB_BASE_URL", url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        found, status = examine()
    cures = {
        "versions": 'pip install "numpy>=99" "absent-package"',
        "GPU 0": "no kernels",
        "cache": "FL_LIGHTNING_CACHE",
        "W&B": "wandb login",
    }
    assert status == 1 and failures(found).keys() == cures.keys() and "--shm-size" in found["shared memory"][1]
    assert all(cure in found[subject][1] for subject, cure in cures.items())


def test_a_collective_that_hangs(examine, monkeypatch):
    monkeypatch.setattr(doctor, "RUN_SECONDS", 2)
    monkeypatch.setattr(Team, "add_up_everywhere", lambda *_: time.sleep(600))
    found, status = examine()
    assert status == 1 and list(failures(found)) == ["gloo"] and "GLOO_SOCKET_IFNAME" in found["gloo"][1]


def test_bits_that_differ(examine, monkeypatch):
    monkeypatch.setattr(trial_run, "on_one_worker", lambda options, report: report("weights differ"))
    assert list(failures(examine()[0])) == ["same bits"]


@pytest.mark.slow
def test_under_torchrun():
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={find_free_network_port()}"]
    output = python(*launcher, "-m", "fl_lightning", "doctor", check=False).stdout
    assert output.count("A sum over 2 workers is right") == 1 and findings(output)["same bits"][0] == "ok"
