"""What W&B gets of a sweep, with the real client offline."""

import glob
from pathlib import Path

from fl_lightning.cli import main
from fl_lightning.experiment.resolve import resolve
from fl_lightning.experiment.settings import PRESETS
from fl_lightning.experiment.wandb_runs import LONGEST_GROUP, logger_of_run
from fl_lightning.report.dashboard import workspace
from support import wandb_records

SWEEP = """
{dataset: digits, model: mlp, image_size: 8, clients: 2, rounds: 1, landscape: false, devices: 1, wandb: offline,
 alphas: [0.1], seeds: [0, 1], methods: [fedprox], tune: {lr: [0.1]}}
"""


def group(fingerprints=None, **flags):
    return logger_of_run(resolve(flags, PRESETS), Path(), fingerprints or {})._wandb_init["group"]


def test_a_group_says_what_differs_and_holds_only_seeds():
    assert group(method="fedegg", alpha=0.1, seed=1, devices=2) == "fedegg alpha=0.1 cifar100"
    assert group(alpha=0.01, rounds=40) == group() != group(rounds=41)
    assert group({"the data": "a"}) != group({"the data": "b"})
    many = {"name": "x" * 200, "lr": 1, "alpha": 1, "momentum": 0.5, "weight_decay": 0.5, "train_fraction": 0.5}
    assert group(**many, projection=8) != group(**many, projection=9) and len(group(**many)) <= LONGEST_GROUP


def test_a_sweep_names_its_runs_and_ends_with_one_for_the_table_and_one_command(capsys):
    Path("s.yaml").write_text(SWEEP)
    for _ in range(2):
        main(["sweep", "s.yaml"])
        (command,) = [line for line in capsys.readouterr().out.splitlines() if "wandb sync" in line]
    folders = [Path(own) for pattern in command.split("wandb sync ")[1].split() for own in glob.glob(pattern)]
    assert sorted(folders) == sorted(Path().rglob("offline-run-*")) and len(folders) == 4
    records = [wandb_records(folder.parents[1]) for folder in folders if folder.parents[1] != Path("runs/s")]
    runs = [next(record["run"] for record in own if record["type"] == "run") for own in records]
    finals = [run for run in runs if run["job_type"] != "tuning"]
    assert sorted(run["display_name"] for run in finals) == [f"fedprox alpha=0.1 lr=0.1 seed {seed}" for seed in (0, 1)]
    assert len({run["run_group"] for run in finals}) == 1 and "#" not in finals[0]["run_group"]
    (table,) = Path("runs/s/wandb").glob("offline-run-*/files/media/table/table_*")
    assert "FedProx" in table.read_text() and list(Path("runs/s/wandb").rglob("curves*.png"))
    assert "tuning" in workspace("", "project")._to_model().spec.model_dump_json()
