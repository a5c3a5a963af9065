"""What the recipes that bring their own module share: the usual flags, and the trainer's options from them."""

import argparse
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fl_lightning.executors.local.hardware import is_follower
from fl_lightning.experiment.settings import default_project
from fl_lightning.experiment.training import forks, wandb_logger
from fl_lightning.run.folder import new_folder

log = logging.getLogger("fl_lightning")


def parser_with_usual_flags(description: str | None, *, devices: int | str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("--data", "--dataset", help="where the data is, or is downloaded to; by default $FL_LIGHTNING_DATA or a cache")
    add("--out", type=Path, help="the folder for the results; by default a new one under runs/")
    add("--resume", action="store_true", help="go on from the checkpoints in --out")
    add("--seed", type=int, default=0, help="seeds the initial weights and all training")
    add("--accelerator", choices=("auto", "cpu", "gpu"), default="auto", help="where the workers run")
    add(
        "--devices",
        type=lambda text: text if text == "auto" else int(text),
        default=devices,
        help="GPUs or CPU workers",
    )
    add("--wandb", choices=("auto", "online", "offline", "disabled"), default="auto", help="auto is online with a key")
    return parser


@contextmanager
def saying_each_thing_once() -> Iterator[None]:
    """For a script of many fits, each of which would repeat the same warnings."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_said = record.getMessage() in said
        said.add(record.getMessage())
        return not was_said

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def results_folder(options: argparse.Namespace, name: str) -> Path:
    usual = Path("runs", name)
    return options.out or (usual if options.resume or is_follower() else new_folder(usual))


def hardware(options: argparse.Namespace) -> dict[str, Any]:
    return {
        "accelerator": options.accelerator,
        "devices": options.devices,
        "strategy": "ddp_fork" if forks() else "auto",
    }


def tracked(options: argparse.Namespace, out: Path, seed: int, config: dict[str, Any]) -> dict[str, Any]:
    """The options of a run that is kept. `config` has its "name"."""
    logger = (
        None if is_follower() else wandb_logger(options.wandb, default_project(), out, config["name"], seed, config)
    )
    return {"out": out, "seed": seed, "config": config, "logger": logger}
