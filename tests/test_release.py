"""Programs and checkpoints of release e71da89. The fixtures were made by it, and must never be made again."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

from fl_lightning import methods as m
from support import ROOT, Net, fit, flat, rows

SNIPPETS, RUNS = ROOT / "tests/fixtures/snippets-v1", ROOT / "tests/fixtures/script-runs-v1"


class Scheduled(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5), "interval": "step"}]


def run(name, out, rounds, **options):
    data = load_file(RUNS / "data.safetensors")
    *clients, test = (TensorDataset(x, y) for x, y in zip(data["x"].chunk(4), data["y"].chunk(4), strict=True))
    module, methods = {
        "guided": (Net(norm=True, dropout=0.2), [m.Scaffold(), m.FedAdam(), m.FedEGG(test, tau=5)]),
        "warm": (Net(lr=0.02), [m.AFL(), m.FedDC(), m.MOON(), m.FedDistill(), m.FedDisco(), m.FedNTD()]),
        "scheduled": (Scheduled(momentum=0.5), [m.Scaffold(), m.FedProx(), m.FedNova(), m.FedAvgM()]),
    }[name]
    fit(module, clients, test, methods=methods, rounds=rounds, clients_per_round=2, out=out, resume=True, **options)
    return flat(module)


@pytest.mark.parametrize("name", ["guided", "warm", "scheduled"])
def test_a_checkpoint_resumes_to_the_weights_that_the_release_reached(name):
    shutil.copytree(RUNS / name, "run")
    result = run(name, "run", rounds=4, devices=2)
    torch.testing.assert_close(result, load_file(RUNS / "after-4-rounds.safetensors")[name], atol=1e-4, rtol=1e-4)
    assert rows("run")[:-2] == rows(RUNS / name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", sorted(set(SNIPPETS.iterdir()) - {SNIPPETS / "README.txt"}), ids=lambda page: page.stem
)
def test_the_snippets_of_its_manual_run(page):
    """Each page goes on from the README's example."""
    exec((SNIPPETS / "README.txt").read_text(), namespace := {"__name__": "snippet"})
    assert namespace["trainer"].summary["test_accuracy"] > 0.7
    exec(page.read_text(), namespace)
