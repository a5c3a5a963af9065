"""Reading run folders."""

import csv
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from fl_common.errors import UserError
from fl_common.files import read_json
from fl_common.plain_values import flattened
from fl_common.text import read_text
from fl_common.versions import check_version
from fl_lightning.experiment.resolve import secret_names
from fl_lightning.experiment.sweep_record import SweepRecord
from fl_lightning.experiment.yaml_files import parsed
from fl_lightning.run.client_models import ClientModels
from fl_lightning.run.constants import is_free
from fl_lightning.run.fingerprints import DATA, INITIAL_WEIGHTS
from fl_lightning.run.identity import is_data_location, is_free_setting
from fl_lightning.run.migration import migrate_settings, was_shown_as_a_share

MAX_CONFIG_SIZE = 2_000_000  # a script's run may store long lists as its methods' arguments
COLUMN_SETTINGS = ("path_column", "label_column", "client_column", "split_column")
# The last round has these.
EVALUATED = ("test/", "val/", "clients/test/", "clients/val/", "clients/train/", "train/loss")


@dataclass
class Run:
    folder: Path
    config: dict[str, Any]
    history: list[dict[str, float]]
    summary: dict[str, Any]  # empty if the run has not finished
    surface: dict[str, Any]  # of its loss landscape; empty if it has none
    record: SweepRecord = field(default_factory=SweepRecord)
    module: dict[str, Any] = field(default_factory=dict)  # its class and simple arguments, where they are stored

    @staticmethod
    def read_config(folder: Path) -> dict[str, Any]:
        try:
            text = read_text(folder / "config.yaml", MAX_CONFIG_SIZE)
            config = flattened(parsed(text, "config.yaml", limit=MAX_CONFIG_SIZE))
        except (OSError, ValueError, AttributeError, TypeError, yaml.YAMLError) as error:
            raise UserError(f"{folder} is not a readable run: {error}") from error
        check_version(config.pop("format_version", None), folder / "config.yaml")
        unnamed, secrets = dict.fromkeys(COLUMN_SETTINGS, "auto"), secret_names([])
        return {name: value for name, value in (unnamed | migrate_settings(config)).items() if name not in secrets}

    @classmethod
    def read(cls, folder: Path) -> "Run":
        config = cls.read_config(folder)
        try:
            with (folder / "metrics.csv").open(encoding="utf-8", newline="") as file:
                # A row that a kill cut short has None for its last cells.
                rows = [row for row in csv.DictReader(file) if None not in row.values()]
            history = [{name: float(cell) for name, cell in row.items() if cell} for row in rows]
        except (OSError, ValueError, TypeError, csv.Error) as error:
            raise UserError(f"{folder} is not a readable run: {error}") from error
        summary, surface, module = (
            read_json(path) if path.exists() else {}
            for path in (folder / "summary.json", folder / "landscape" / "surface.json", folder / "module.json")
        )
        _add_totals(history, summary)
        return cls(folder, config, history, summary, surface, SweepRecord.read(folder), module)

    @cached_property
    def columns(self) -> set[str]:
        """Those that hold a value."""
        return {name for row in self.history for name in row}

    def final(self, name: str) -> float:
        """NaN is an empty cell, and an earlier value must not stand in for that of a run which then diverged."""
        rows = self.history[-1:] if self.summary and name.startswith(EVALUATED) else self.history
        value = next((row[name] for row in reversed(rows) if name in row), math.nan)
        return value if math.isfinite(value) else math.nan

    @property
    def settings(self) -> dict[str, Any]:
        """Those that the seeds of one experiment share."""
        return {name: value for name, value in self.config.items() if name != "seed" and not self.is_free(name)}

    def is_free(self, name: str) -> bool:
        """Where a DataModule's files lie does not count, as long as the run records what they held."""
        value = self.config.get(name)
        return DATA in self._fingerprints if is_data_location(name, value) else is_free_setting(name, value)

    @property
    def _fingerprints(self) -> dict[str, str]:
        return self.summary.get("fingerprints") or {}

    @property
    def accuracy_is_share(self) -> bool:
        recorded = self.summary.get("accuracy_is_share")
        return was_shown_as_a_share(self.history) if recorded is None else bool(recorded)

    @cached_property
    def traits(self) -> dict[str, Any]:
        """What else they share, as far as the run records it. The names of hashes have several words."""
        config, summary = self.config, self.summary
        traits = {name: config.get(name) for name in ("rounds", "eval_every")}
        if any(name.endswith("'s data") for name in self._fingerprints) and "guide_data" in config:
            traits["guide_data"] = Path(str(config["guide_data"])).name
        arguments = self.module.get("arguments", {})
        traits |= {f"module.{name}": value for name, value in arguments.items() if not is_free(name, value)}
        traits |= {f"optimiser.{name}": value for name, value in (summary.get("optimiser") or {}).items()}
        hashes = {name: own for name, own in self._fingerprints.items() if name.endswith((" code", "clock's data"))}
        hashes[DATA] = self._fingerprints.get(DATA) or summary.get("data_fingerprint", "")
        hashes["the clients' loaders"] = summary.get("loaders", "")
        hashes[INITIAL_WEIGHTS] = self._fingerprints.get(INITIAL_WEIGHTS, "")
        hashes |= {
            "the lr_schedule": summary.get("lr_schedule", ""),
            "the test data": summary.get("test_fingerprint", ""),
        }
        return traits | {name: own for name, own in hashes.items() if own}

    @cached_property
    def is_personal(self) -> bool:
        """Whether its clients have models of their own."""
        models = ClientModels.of_run(self.folder)
        return bool(models and models.with_files)

    @property
    def sharpness(self) -> float:
        return float(self.surface.get("sharpness", math.nan))

    @property
    def seed(self) -> int:
        return int(self.config.get("seed", 0))

    @property
    def label(self) -> str:
        return str(self.config.get("name") or self.config["method"])


def finished(runs: Sequence[Run]) -> Sequence[Run]:
    """The seeds that count in a mean. One that stopped early counts only as long as none has finished."""
    return [run for run in runs if run.summary] or runs


def missing_seeds(runs: Sequence[Run], name: str) -> str:
    """What a figure must say of its mean, unless every seed has finished with a value in that column."""
    seeds = {run.seed for run in runs}
    whole = {run.seed for run in runs if run.summary and (name not in run.columns or math.isfinite(run.final(name)))}
    return "" if whole == seeds else f"{len(whole)} of {len(seeds)} seeds finished"


def _add_totals(history: list[dict[str, float]], summary: dict[str, Any]) -> None:
    """Bytes and seconds so far, with those from before round 1, which only the summary has."""
    traffic = summary.get("traffic") or {}
    totals: dict[str, tuple[tuple[str, ...], float]] = {
        "comm/total_bytes": (("comm/bytes_up", "comm/bytes_down"), traffic.get("preparation", 0)),
        "time/total_seconds": (("time/round_seconds",), (summary.get("seconds") or {}).get("preparation", 0)),
    }
    for way in ("up", "down"):
        in_rounds = sum(row.get(f"comm/bytes_{way}", 0) for row in history)
        totals[f"comm/total_bytes_{way}"] = (f"comm/bytes_{way}",), traffic.get(way, in_rounds) - in_rounds
    for name, (parts, total) in totals.items():
        if all(part in row for row in history for part in parts):
            for row in history:
                row[name] = total = total + sum(row[part] for part in parts)


def find_runs(paths: Iterable[str | Path]) -> list[Run]:
    """In the order of the paths, and under one path in that of a sweep's methods."""
    runs: dict[Path, Run] = {}
    for path in map(Path, paths):
        files = sorted(path.expanduser().rglob("metrics.csv"))
        found = [Run.read(file.parent) for file in files if file.with_name("config.yaml").exists()]
        if not found:
            raise UserError(f"There is no run in {path}: no folder there holds config.yaml and metrics.csv.")
        runs |= {run.folder.resolve(): run for run in sorted(found, key=lambda run: run.record.row)}
    return list(runs.values())
