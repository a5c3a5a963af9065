"""A table says what happened: only seeds of one experiment are averaged, and a doubtful cell is marked."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from fl_lightning import ClientData, cli
from fl_lightning.methods import Ditto, FedBN, FedProx
from support import Net, blobs, federation, fit

pytestmark = pytest.mark.filterwarnings("ignore")


class Rated(Net):
    def __init__(self, options=None):
        super().__init__()
        self.options = options or {"lr": 0.1}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), **self.options)


def run(out, module=None, clients=None, test=None, **options):
    fit(module or Rated(), clients, test or blobs(30, 9), out=f"runs/{out}", **{"rounds": 2} | options)


def compared():
    cli.main(["compare", "runs"])
    with Path("comparison/table.csv").open(encoding="utf-8") as file:
        return {row["method"]: row for row in csv.DictReader(file)}


def paper_row(name):
    return next(line for line in Path("comparison/paper.tex").read_text().splitlines() if line.startswith(name))


@pytest.mark.parametrize(
    ("other", "said"),
    [
        ({"rounds": 3}, "rounds=3"),
        ({"module": Rated({"lr": 0.2})}, "optimiser.lr=0.2"),
        ({"module": Rated({"lr": 0.1, "momentum": 0.9})}, "optimiser.momentum=0.9"),
        ({"lr_schedule": lambda number: 0.5}, "the lr_schedule"),
        ({"test": blobs(30, 8)}, "the test data"),
        ({"clients": [DataLoader(own, 4) for own in federation()]}, "the clients' loaders"),
        ({"clients": federation((20, 33, 7, 41))}, "the data"),
    ],
)
def test_an_unlike_run_is_no_seed(other, said):
    run("a", seed=0), run("b", seed=1), run("c", seed=2, **other)
    seeds = {row["seeds"]: label for label, row in compared().items()}
    assert seeds.keys() == {"1", "2"} and said in seeds["1"]


def test_a_copy_counts_once(capsys):
    run("a"), run("b", seed=1)
    shutil.copytree("runs/a", "runs/backup")
    assert compared()["fedavg"]["seeds"] == "2"
    assert "runs/backup, which repeats another run" in capsys.readouterr().out


def test_a_cell_whose_clients_were_left_out_is_marked():
    broken = TensorDataset(blobs(8).tensors[0] * torch.nan, blobs(8).tensors[1])
    run("a", clients=[*federation(), broken]), run("b", clients=[*federation(), blobs(8)], methods=[FedProx(1.0)])
    compared()
    assert "‡" in paper_row("FedAvg") and "‡" not in paper_row("FedProx")
    assert "‡ Clients were left out" in Path("comparison/paper.tex").read_text()


def test_a_method_without_effect_is_marked():
    run("a"), run("b", methods=[FedBN()]), run("c", methods=[FedProx(1.0)])
    compared()
    assert ["§" in paper_row(name) for name in ("FedAvg", "FedBN", "FedProx")] == [False, True, False]


def test_a_personal_method_is_judged_by_the_clients_own_models():
    sites = [ClientData(blobs(20, seed), test=blobs(10, 5 + seed)) for seed in range(2)]
    run("a", clients=sites), run("b", clients=sites, methods=[Ditto()])
    assert compared()["ditto"]["metric"] == "clients/test/accuracy"


def test_a_score_on_validation_data_comes_before_the_training_loss():
    class Scored(Rated):
        def validation_step(self, batch, batch_idx):
            self.log("val/dice", 0.5)

    fit(Scored(), [ClientData(blobs(20), val=blobs(10, 5))], out="runs/a", rounds=1)
    assert compared()["fedavg"]["metric"] in ("clients/val/accuracy", "clients/val/dice")
