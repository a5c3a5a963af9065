"""Machines other than the one that runs the tests: broken GPUs, notebooks beside a GPU, clusters, Windows."""

import os
import socket
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import support
from fl_common import files
from fl_lightning import UserError
from fl_lightning.core.failures import WorkerLost
from fl_lightning.executors.local import gpus, kernels, launch, network
from fl_lightning.executors.local.hardware import Hardware
from fl_lightning.executors.local.team import Team
from fl_lightning.methods import FedEGG, Scaffold
from support import NO_KERNEL, Net, blobs, break_the_gpu, fit, in_a_fork

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020)."


@pytest.mark.parametrize(("message", "cure"), [(NO_KERNEL, "no kernels"), (OLD_DRIVER, "update the NVIDIA driver")])
def test_a_gpu_that_torch_cannot_use_is_refused_before_any_download(monkeypatch, refused, message, cure):
    break_the_gpu(monkeypatch, message)
    error = refused("train", "--dataset", "cifar100")
    assert message.rstrip(".") in error and cure in error and "--accelerator cpu" in error
    assert not list(Path().rglob("cifar100"))


def test_the_cpu_still_trains_beside_such_a_gpu(monkeypatch):
    class WithAdam(Net):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    expected = fit(WithAdam()).summary["weights_sha256"]
    break_the_gpu(monkeypatch, NO_KERNEL)
    assert fit(WithAdam(), devices=2).summary["weights_sha256"] == expected


@pytest.fixture
def no_forks(monkeypatch):
    """As in a notebook that has used its GPU."""
    monkeypatch.setattr(launch, "forks_work", lambda accelerator: False)


def test_a_process_that_has_used_cuda_does_not_fork(pretend):
    def before_and_after():
        before = gpus.forks_work("cuda")
        torch.ones(1, device="cuda")
        return before, gpus.forks_work("cuda")

    assert pretend(1, before_and_after) == (True, False)


def test_workers_that_are_new_processes_give_the_same_bits(no_forks):
    gain = 0.5

    class OfTheNotebook(Net):
        def forward(self, x):
            return gain * super().forward(x)

    def run(devices):
        methods, module = [Scaffold(), FedEGG(blobs(40), iota=9)], OfTheNotebook(norm=True, dropout=0.2)
        return fit(module, methods=methods, devices=devices, lr_schedule=lambda _: 0.5, out=f"on {devices}").summary

    assert run(2)["weights_sha256"] == run(1)["weights_sha256"]


def test_code_that_a_new_process_would_not_see_is_refused(no_forks, monkeypatch):
    monkeypatch.setattr(support.Net, "forward", lambda self, x: 2 * self.head(self.body(x)))
    with pytest.raises(UserError, match="differ in the loss of a trial step"):
        fit(Net(), devices=2)


@pytest.mark.parametrize("interface", ["older", "newer"])
def test_tf32_reaches_a_new_process(interface):
    def chosen():
        if interface == "older":
            torch.set_float32_matmul_precision("high")
        else:
            torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision = "tf32", "ieee"
        return kernels.read_switches()

    switches = in_a_fork(chosen)
    assert in_a_fork(lambda: kernels.write_switches(switches) or kernels.read_switches()) == switches
    assert switches != kernels.read_switches()


def test_a_module_that_cannot_be_sent_is_refused(no_forks):
    (module := Net()).lock = threading.Lock()
    with pytest.raises(UserError, match=r"cannot be pickled.*lock.*run this as a script"):
        fit(module, devices=2)


@pytest.mark.parametrize(
    ("text", "has_died"),
    [("NCCL error: unhandled system error, /dev/shm/nccl-x", False), ("Connection closed by peer [::1]:4", True)],
)
def test_only_a_closed_connection_is_taken_for_a_death(text, has_died):
    team = Team(SimpleNamespace(device=None, global_rank=0, world_size=1, strategy=None))
    with pytest.raises(WorkerLost) as failure, team._connected():
        raise RuntimeError(text)
    assert text in str(failure.value) and ("has died" in str(failure.value)) == has_died


@pytest.mark.parametrize(
    ("own", "master", "names", "expected"),
    [
        ("10.0.0.2", "10.0.0.1", ["eth0", "ib0"], None),  # gloo's own choice is right
        ("127.0.1.1", "10.0.1.9", ["eth0", "ib0"], "ib0"),
        ("127.0.1.1", "127.0.1.1", ["docker0", "eth0"], "eth0"),
        ("127.0.1.1", "127.0.1.1", ["eth0", "ib0"], UserError),
    ],
)
def test_gloo_does_not_listen_on_loopback_across_nodes(monkeypatch, own, master, names, expected):
    cards = {name: [SimpleNamespace(family=socket.AF_INET, address=f"10.0.{i}.2")] for i, name in enumerate(names)}
    monkeypatch.setattr(network.psutil, "net_if_addrs", lambda: cards)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, _: [[0, 0, 0, "", [master if host == "node0" else own]]])
    monkeypatch.setattr(network, "_source_address", lambda address: address.rpartition(".")[0] + ".2")
    monkeypatch.setattr(os, "environ", {})
    if expected is UserError:
        with pytest.raises(UserError, match=r"GLOO_SOCKET_IFNAME.*eth0 or ib0"):
            network.choose_interface(2, "node0")
    else:
        network.choose_interface(2, "node0")
        assert os.environ.get("GLOO_SOCKET_IFNAME") == expected


def test_a_checkpoint_under_windows_rules(monkeypatch):
    real_open, flushed = os.open, []

    def open_as_windows(path, flags, *arguments, **options):
        if Path(path).is_dir():
            raise PermissionError(13, "Permission denied")
        flushed.append(flags)
        return real_open(path, flags, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_as_windows)
        patch.setattr(sys, "platform", "win32")
        files.save_tree(Path("state"), {"round": 1}, durable=True)
    assert flushed == [os.O_RDWR] and files.load_tree(Path("state")) == {"round": 1}


def test_without_nccl_gpus_use_gloo_and_without_fork_a_notebook_is_told(monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    assert Hardware("cuda", 2, 1, 1, "32-true", "rerun").backend == "gloo"

    def without_fork():
        del os.fork
        with pytest.raises(UserError, match="only a script"):
            fit(Net(), devices=2)

    in_a_fork(without_fork)
