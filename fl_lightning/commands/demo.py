"""`fl-lightning demo`: a real federation on scikit-learn's digits, with no download and no key."""

import logging
from pathlib import Path

from fl_lightning.executors.local.hardware import is_follower
from fl_lightning.experiment.resolve import resolve
from fl_lightning.experiment.settings import PRESETS
from fl_lightning.experiment.training import run_experiment
from fl_lightning.report.compare import TEXT_FILES, compare
from fl_lightning.run.folder import new_folder
from fl_lightning.run.own_files import check_replaceable

METHODS = ("fedavg", "fedegg", "fedcl", "afl")
SETTINGS = {
    "preset": "laptop",
    "dataset": "digits",
    "model": "mlp",
    "image_size": 8,
    "clients": 20,
    "alpha": 0.1,
    "clients_per_round": 5,
    "rounds": 40,
    "local_epochs": 2,
    "batch_size": 16,
    "lr": 0.05,
    "weighting": "uniform",
    "guide_data": "fonts",
    "accelerator": "cpu",
    "wandb": "disabled",
    "landscape": False,
}


def run_demo(out: str | None, devices: int) -> None:
    folder = Path(out) if out else Path("runs/demo") if is_follower() else new_folder(Path("runs/demo"))
    if not is_follower():
        check_replaceable(folder, TEXT_FILES)
        print(f"Handwritten digits on 20 clients with skewed labels, trained by {devices} CPU workers.", flush=True)
    logging.getLogger("fl_lightning").setLevel(logging.WARNING)
    for method in METHODS:
        run_experiment(resolve(SETTINGS | {"method": method, "devices": devices, "out": str(folder / method)}, PRESETS))
    if not is_follower():
        print()
        compare([folder / method for method in METHODS], folder)
