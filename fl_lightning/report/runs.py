"""Reading run folders, and sorting them into cases that can be compared."""

import csv
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from fl_callbacks._helpers.errors import UserError
from fl_callbacks._helpers.files import read_json
from fl_callbacks._helpers.versions import check_version
from fl_lightning.core.text import read_text
from fl_lightning.experiment.yaml_files import parsed
from fl_lightning.run.identity import completed, flattened
from fl_lightning.trainer import FREE_SETTINGS

MAX_CONFIG_SIZE = 2_000_000  # a script's run may store long lists as its methods' arguments
# What a fair comparison holds fixed. Rates are left out, since each method's should be tuned.
FAIR = (
    "model", "pretrained", "freeze_backbone", "projection", "image_size", "augment", "clients", "train_fraction",
    "holdout", "test_samples",
)  # fmt: skip
COLUMN_SETTINGS = ("path_column", "label_column", "client_column", "split_column")
FAIR_IN_ROUNDS = (
    "local_epochs",
    "local_steps",
    "batch_size",
    "accumulate_grad_batches",
    "weighting",
    "batchnorm",
    "client_dropout",
    "extra_methods",
)


@dataclass
class Run:
    folder: Path
    config: dict[str, Any]
    history: list[dict[str, float]]
    summary: dict[str, Any]  # empty if the run has not finished
    surface: dict[str, Any]  # of its loss landscape; empty if it has none

    @classmethod
    def read(cls, folder: Path) -> "Run":
        try:
            text = read_text(folder / "config.yaml", MAX_CONFIG_SIZE)
            config = flattened(parsed(text, "config.yaml", limit=MAX_CONFIG_SIZE))
            with (folder / "metrics.csv").open(encoding="utf-8", newline="") as file:
                # A row that a kill cut short has None for its last cells.
                rows = [row for row in csv.DictReader(file) if None not in row.values()]
            history = [{name: float(cell) for name, cell in row.items() if cell} for row in rows]
        except (OSError, ValueError, AttributeError, TypeError, csv.Error, yaml.YAMLError) as error:
            raise UserError(f"{folder} is not a readable run: {error}") from error
        check_version(config.pop("format_version", None), folder / "config.yaml")
        config = dict.fromkeys(COLUMN_SETTINGS, "auto") | completed(config)  # for runs that do not name them
        summary, surface = (
            read_json(path) if path.exists() else {}
            for path in (folder / "summary.json", folder / "landscape" / "surface.json")
        )
        return cls(folder, config, history, summary, surface)

    @property
    def sharpness(self) -> float:
        return float(self.surface.get("sharpness", math.nan))

    @property
    def seed(self) -> int:
        return int(self.config.get("seed", 0))

    @property
    def label(self) -> str:
        return str(self.config.get("name") or self.config["method"])


@dataclass
class Case:
    """Runs on one dataset, split and cohort size, by label."""

    title: str
    groups: dict[str, list[Run]]
    warnings: list[str] = field(default_factory=list)


def find_runs(paths: Iterable[str | Path]) -> list[Run]:
    folders: dict[Path, Path] = {}
    for path in map(Path, paths):
        if not (
            found := sorted(
                file.parent for file in path.expanduser().rglob("metrics.csv") if file.with_name("config.yaml").exists()
            )
        ):
            raise UserError(f"There is no run in {path}: no folder there holds config.yaml and metrics.csv.")
        folders |= {folder.resolve(): folder for folder in found}
    return [Run.read(folder) for folder in folders.values()]


def _title(config: dict[str, Any]) -> str:
    split = {
        "dirichlet": f"Dir({config.get('alpha', 0):g})",
        "shards": f"{config.get('shards_per_client')} shards a client",
        "iid": "IID",
    }.get(config.get("partition", ""), "given split")
    dataset = Path(str(config.get("dataset") or "own data")).name
    return f"{dataset}, {split}, {config['clients_per_round']} clients a round"


def _differing(runs: Sequence[Run], names: Iterable[str]) -> dict[str, list[Any]]:
    values = {name: list({repr(run.config.get(name)): run.config.get(name) for run in runs}.values()) for name in names}
    return {name: found for name, found in values.items() if len(found) > 1}


def sort_into_cases(runs: Sequence[Run]) -> list[Case]:
    by_title: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        by_title[_title(run.config)][run.label].append(run)
    cases = []
    for title, by_label in by_title.items():
        groups: dict[str, list[Run]] = defaultdict(list)
        for label, alike in by_label.items():
            # Runs that share a label but not their settings must not be averaged as seeds.
            names = [
                name
                for name in dict.fromkeys(name for run in alike for name in run.config)
                if name not in (*FREE_SETTINGS, "seed")
            ]
            differing = _differing(alike, names)
            for run in sorted(alike, key=lambda run: run.seed):
                details = ", ".join(f"{name}={run.config.get(name)}" for name in differing)
                groups[f"{label} ({details})" if details else label].append(run)
        cases.append(Case(title, dict(groups), _warnings(groups)))
    return cases


def _warnings(groups: dict[str, list[Run]]) -> list[str]:
    runs = [run for group in groups.values() for run in group]
    with_rounds = [run for run in runs if run.config["rounds"]]
    differing = _differing(runs, FAIR) | _differing(with_rounds, ("rounds", *FAIR_IN_ROUNDS))
    found = [
        f"The runs are not comparable: they differ in {name} ({', '.join(map(str, values))})."
        for name, values in differing.items()
    ]
    finished = [run for run in runs if run.summary]
    if len({"refit" in str(run.config["method"]).split("+") for run in with_rounds}) > 1:
        found.append("Only some of the runs end with Refit, so their final accuracies also differ by what it gains.")
    if len({run.summary["test_fingerprint"] for run in finished}) > 1:
        found.append("The runs are not comparable: they were scored on different test data.")
    if len({(run.seed, run.summary["partition_fingerprint"]) for run in finished}) > len(
        {run.seed for run in finished}
    ):
        found.append("The runs are not comparable: some with the same seed had different splits.")
    if len({tuple(run.seed for run in group) for group in groups.values()}) > 1:
        found.append("The methods have different seeds; differences use the seeds that they share with the baseline.")
    found += [
        f"{label} has one seed more than once."
        for label, group in groups.items()
        if len({run.seed for run in group}) < len(group)
    ]
    return found + [f"{run.folder} has not finished." for run in runs if not run.summary]
