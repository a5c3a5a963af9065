"""Every method, loop, callback and recipe on pretend GPUs, which refuse what CUDA would refuse."""

import importlib
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics.functional.classification import multiclass_confusion_matrix

import on_gpu
import pretend_cuda
from fl_callbacks import LossLandscape
from fl_lightning import data
from fl_lightning.methods import AFL, FedProx, Method, Scaffold
from fl_lightning.site import features
from stock_runs import all_five, trained
from support import DIGITS, IMAGE_RECIPES, Net, blobs, fit, flat, summary

GPU = {"accelerator": "gpu"}


@pytest.fixture(scope="module", autouse=True)
def imported_once():
    """Each fork would import these again."""
    for name in ("sklearn.mixture", "scipy.interpolate", "matplotlib.figure", "fl_lightning.experiment.training"):
        importlib.import_module(name)

    data.load("digits")


def test_the_pretence_refuses_what_cuda_would(pretend):
    with pytest.raises(AssertionError, match="same device"):
        pretend(1, lambda: torch.ones(2, device="cuda") + torch.ones(2))
    with pytest.raises(AssertionError, match="RNN backward"):
        pretend(1, lambda: nn.LSTM(2, 2).to("cuda").eval()(torch.ones(1, 2, device="cuda"))[0].sum().backward())
    with pytest.raises(AssertionError, match="float64"):
        pretend(1, lambda: torch.ones(2, device="cuda").double(), quirks=["mps"])


CASES = [case for case in on_gpu.CASES if case != "attention"]


@pytest.mark.parametrize("case", CASES)
def test_every_tensor_is_in_its_place_on_two_gpus(pretend, case):
    assert pretend(2, on_gpu.outcome, *on_gpu.CASES[case], GPU | {"rounds": 2}, 60)[1][1] is not None


@pytest.mark.parametrize(
    "case", [case if case in ("fedegg", "scaffold") else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
def test_the_same_bits_on_one_gpu_and_two(pretend, case):
    one, two = (pretend(gpus, on_gpu.outcome, *on_gpu.CASES[case], GPU | {"rounds": 2}, 60) for gpus in (1, 2))
    assert one == two


@pytest.mark.parametrize("quirks", [[], ["mps"]], ids=["cuda", "mps"])
def test_the_callbacks_in_a_stock_trainer(pretend, quirks):
    def weights(**options):
        return flat(trained(all_five(), epochs=1, **options)[1]).cpu().tolist()

    assert pretend(1, lambda: weights(**GPU), quirks=quirks) == pytest.approx(weights(), abs=1e-5)


def test_the_callbacks_in_a_stock_trainer_on_two_gpus(pretend):
    def weights(**options):
        return flat(trained(all_five(), epochs=1, **options)[1]).cpu().tolist()

    on_two = pretend(2, lambda: weights(**GPU, batch_size=32, devices=2, strategy="ddp_fork"))
    assert on_two == pytest.approx(weights(batch_size=64), abs=1e-3)


def test_a_federated_landscape(pretend):
    def sharpness(devices):
        fit(Net(), rounds=1, callbacks=[landscape := LossLandscape(3, 16, path=False)], devices=devices, **GPU)
        return landscape.sharpness

    assert pretend(1, sharpness, 1) == pretend(2, sharpness, 2) != 0


@pytest.mark.parametrize("path", IMAGE_RECIPES, ids=lambda path: path.stem)
def test_a_recipe_takes_its_paper_preset(pretend, path):
    def run(out):
        flags = f"{DIGITS} --model cnn --rounds 1 --local-steps 2 --train-fraction 0.1 --guide-data fonts"
        sys.argv = [path.name, *flags.split(), "--wandb=disabled", "--no-landscape", "--out", out]
        runpy.run_path(str(path), run_name="__main__")
        return summary(out)["weights_sha256"]

    assert pretend(1, run, "one") == pretend(2, run, "two")
    config = Path("two/config.yaml").read_text()
    assert "preset: paper" in config and "devices: 2" in config


@pytest.mark.parametrize("methods", [[], [FedProx(), Scaffold()]], ids=["plain", "corrected"])
def test_a_step_of_the_lean_loop_never_waits_for_the_host(pretend, methods):
    waits = []

    class Logs(on_gpu.Convolutional):
        def training_step(self, batch, batch_idx):
            waits.append(pretend_cuda.syncs.total())
            self.log("loss", loss := super().training_step(batch, batch_idx))
            return loss

    def run():
        clients = [data.load("digits").train.with_options(augment=True)]
        fit(Logs(), clients, rounds=1, local_steps=9, methods=methods, gradient_clip_val=1.0, **GPU)
        return waits[-9:], pretend_cuda.syncs.total()

    at_each_step, at_the_end = pretend(1, run)
    assert at_each_step == [at_each_step[0]] * 9 and at_each_step[0] < at_the_end


def test_folding_survives_tf32(pretend):
    def is_folded():
        torch.manual_seed(0)
        module, seen = Net(), []
        layers = [layer for size in (1, 8, 8, 8) for layer in (nn.Conv2d(size, 8, 3, 1, 1), nn.BatchNorm2d(8))]
        module.body = nn.Sequential(*layers, nn.MaxPool2d(8), nn.Flatten())
        for norm in layers[1::2]:
            norm.running_var.uniform_(0.1, 2)
        fold = features.for_inference
        features.for_inference = lambda *args: seen.append(probe := fold(*args)) or probe
        fit(module, [TensorDataset(torch.randn(9, 1, 8, 8), torch.arange(9) % 3)], rounds=0, methods=[AFL()], **GPU)
        return seen[0].module is not module

    assert pretend(1, is_folded, quirks=["tf32"])


class LooksAround(Method):
    def start(self, server):
        self.state["fused attention"] = torch.backends.cuda.mem_efficient_sdp_enabled()
        scores = torch.randn(64, 300, device=server.device)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            matrix = multiclass_confusion_matrix(scores, scores.argmax(1), 300)
        self.state["right"] = int(matrix.trace())
        self.state["bytes"] = max(event.cpu_memory_usage for event in profile.events())


def test_a_run_takes_repeatable_attention_and_counts_confusions_in_little_memory(pretend):
    def run():
        fit(Net(), [blobs(9)], rounds=0, methods=[method := LooksAround()], **GPU)
        return method.state, torch.backends.cuda.mem_efficient_sdp_enabled()

    seen, afterwards = pretend(1, run)
    assert (seen["fused attention"], afterwards, seen["right"]) == (False, True, 64)
    assert 8 * 300**2 <= seen["bytes"] < 4 * 8 * 300**2


def test_evaluation_holds_nothing_of_classes_squared(pretend):
    class Wide(Net):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(8, 200_000)

        def training_step(self, batch, batch_idx):
            return F.cross_entropy(self(batch[0]), batch[1])

    def run():
        return fit(Wide(), [blobs(4)], blobs(4), rounds=1, **GPU).summary["test_accuracy"]

    assert pretend(1, run) is not None  # a table of classes squared would take 320 GB
