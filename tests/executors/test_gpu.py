"""Real CUDA. The runs are in processes of their own, since this one hides the GPUs from itself."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from lightning.fabric.plugins.environments.lightning import find_free_network_port

from fl_lightning.run.folder import CHECKPOINT
from on_gpu import CAPTURED, CASES
from support import DIGITS, ROOT, python, summary

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")


def start_all(commands, folder):
    """Side by side, each with its own variables."""
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment |= {} if os.environ["TEST_GPUS"] == "all" else {"CUDA_VISIBLE_DEVICES": os.environ["TEST_GPUS"]}
    if not int(python("-c", "import torch; print(torch.cuda.device_count())", env=environment).stdout):
        pytest.skip("needs a GPU")
    return [
        subprocess.Popen([sys.executable, *map(str, command)], cwd=folder, env=environment | variables)
        for command, variables in commands
    ]


def run_all(commands, folder):
    processes = start_all(commands, folder)
    assert [process.wait(500) for process in processes] == [0] * len(processes)


def on_two_nodes(command):
    """NCCL takes two ranks on one GPU if they claim to be on two hosts."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port()), "NCCL_IB_DISABLE": "1"}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}
    return [(command, shared | {"NCCL_HOSTID": node, "NODE_RANK": node, "RANK": node}) for node in "01"]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("gpu"), ROOT / "tests/on_gpu.py"
    layouts = {
        "one worker": {"devices": 1},
        "two workers": {"devices": 1, "workers_per_device": 2},
        "all GPUs": {},
        "bf16": {"devices": 1, "precision": "bf16-mixed"},
    }
    commands = [([script, name, json.dumps(options)], {}) for name, options in layouts.items()]
    commands += on_two_nodes([script, "NCCL", json.dumps({"devices": 1, "num_nodes": 2})])
    commands += [([script, "eager", json.dumps({"devices": 1, "compile": False})], {})]
    run_all(commands, folder)
    return {name: json.loads((folder / name).read_text()) for name in (*layouts, "NCCL", "eager")}


@pytest.mark.parametrize("case", [*CASES, *CAPTURED])
def test_the_same_bits_in_every_layout_and_nearly_the_same_loss_under_bf16(outcomes, case):
    own = {layout: results[case] for layout, results in outcomes.items()}
    assert not [error for error in own.values() if isinstance(error, str)]
    assert own["one worker"] == own["two workers"] == own["all GPUs"] == own["NCCL"]
    assert own["bf16"][1] == pytest.approx(own["one worker"][1], rel=0.1)
    assert own["eager"][1] == pytest.approx(own["one worker"][1], rel=0.002)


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


def test_a_signal_in_local_training_ends_both_ranks_of_nccl_and_the_run_resumes_to_the_same_bits(tmp_path):
    flags = f"-m fl_lightning train --preset laptop {DIGITS} --wandb disabled --devices 1 --model cnn --batch-size 16"
    flags += " --rounds 12 --local-epochs 20 --local-steps none --compile"
    commands = [*on_two_nodes([*flags.split(), "--num-nodes", 2, "--out", "stopped"])]
    first, second, whole = start_all([*commands, ([*flags.split(), "--out", "whole"], {})], tmp_path)
    try:
        while not (tmp_path / "stopped" / CHECKPOINT).exists() and first.poll() is None:
            time.sleep(0.05)
        first.terminate()
        assert first.wait(30) and second.wait(30) is not None and whole.wait(100) == 0
    finally:
        for process in (first, second, whole):
            process.kill()
    run_all([([*flags.split(), "--out", "stopped", "--resume"], {})], tmp_path)
    assert summary("stopped")["weights_sha256"] == summary("whole")["weights_sha256"]
