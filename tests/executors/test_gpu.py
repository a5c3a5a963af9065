"""Real CUDA. The runs are in processes of their own, since this one hides the GPUs from itself."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from on_gpu import CASES
from support import DIGITS, ROOT, python, summary

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")


def run_all(commands, folder):
    """Side by side, each with its own variables."""
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment |= {} if os.environ["TEST_GPUS"] == "all" else {"CUDA_VISIBLE_DEVICES": os.environ["TEST_GPUS"]}
    if not int(python("-c", "import torch; print(torch.cuda.device_count())", env=environment).stdout):
        pytest.skip("needs a GPU")
    processes = [
        subprocess.Popen([sys.executable, *map(str, command)], cwd=folder, env=environment | variables)
        for command, variables in commands
    ]
    assert [process.wait(500) for process in processes] == [0] * len(processes)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, script, port = tmp_path_factory.mktemp("gpu"), ROOT / "tests/on_gpu.py", find_free_network_port()
    layouts = {
        "one worker": {"devices": 1},
        "two workers": {"devices": 1, "workers_per_device": 2},
        "all GPUs": {},
        "bf16": {"devices": 1, "precision": "bf16-mixed"},
    }
    commands = [([script, name, json.dumps(options)], {}) for name, options in layouts.items()]
    for node in (0, 1):  # NCCL takes two ranks on one GPU if they claim to be on two hosts
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}", f"--master-port={port}"]
        variables = {
            "NCCL_HOSTID": str(node),
            "NCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
        }
        commands.append(([*torchrun, script, "NCCL", json.dumps({"devices": 1, "num_nodes": 2})], variables))
    run_all(commands, folder)
    return {name: json.loads((folder / name).read_text()) for name in (*layouts, "NCCL")}


@pytest.mark.parametrize("case", CASES)
def test_the_same_bits_in_every_layout_and_nearly_the_same_loss_under_bf16(outcomes, case):
    own = {layout: results[case] for layout, results in outcomes.items()}
    assert not [error for error in own.values() if isinstance(error, str)]
    assert own["one worker"] == own["two workers"] == own["all GPUs"] == own["NCCL"]
    assert own["bf16"][1] == pytest.approx(own["one worker"][1], rel=0.1)


def test_the_cuda_graph_is_captured_agrees_and_gives_the_same_bits_on_two_workers(tmp_path):
    flags = f"-m fl_lightning train --preset laptop {DIGITS} --wandb disabled --devices 1 --model cnn --batch-size 16"
    flags += " --momentum 0.5 --lr 0.02 --method scaffold+fedegg --guide-data fonts --fedegg.iota 9"
    variants = {"eager": [], "one": ["--compile"], "two": ["--compile", "--workers-per-device", 2]}
    run_all([([*flags.split(), *own, "--out", name], {}) for name, own in variants.items()], tmp_path)
    eager, one, two = map(summary, variants)
    assert one["captured_step"] and one["weights_sha256"] == two["weights_sha256"]
    assert one["test_loss"] == pytest.approx(eager["test_loss"], rel=0.01)


def test_the_command_line_gives_the_same_bits_on_one_worker_and_two(tmp_path):
    flags = f"-m fl_lightning train --preset laptop {DIGITS} --wandb disabled --devices 1 --augment --batchnorm average"
    flags += " --model resnet18 --no-pretrained --image-size 32 --lr 0.01 --method scaffold+fedegg --guide-data fonts"
    run_all([([*flags.split(), "--workers-per-device", count, "--out", count], {}) for count in (1, 2)], tmp_path)
    assert summary("1")["weights_sha256"] == summary("2")["weights_sha256"]
