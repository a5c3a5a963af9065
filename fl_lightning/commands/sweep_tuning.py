"""Tuning in a sweep: each method's trials on held-out training data, and the choice between them."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fl_common.errors import UserError, check_range
from fl_common.files import read_json, write_json
from fl_common.plain_values import flattened, nested
from fl_lightning.commands.sweep_plan import Planned, check_size
from fl_lightning.core.publication import SCORES
from fl_lightning.executors.local.hardware import launcher
from fl_lightning.experiment.layers import under
from fl_lightning.experiment.private_data import publication_of
from fl_lightning.experiment.resolve import as_config
from fl_lightning.experiment.sweep_record import FILE, Choice, SweepRecord, Trial, budget_warnings, described
from fl_lightning.experiment.training import slug
from fl_lightning.report.cases import grouped
from fl_lightning.report.metric import check_column, columns_of, default_metric, mode_of
from fl_lightning.report.runs import Run
from fl_lightning.run.folder import new_folder

HOLDOUT = 0.1
SCORED = ("train/", "val/", "test/", "clients/val/", "clients/test/")
LOSSES = ("test/loss", "clients/test/loss", "val/loss", "clients/val/loss")


@dataclass
class Search:
    """One method under one condition."""

    finals: list[Planned]
    trials: list[Planned]
    folder: Path

    @property
    def label(self) -> str:
        return str(self.finals[0].folder.parent)

    def values_of(self, trial: Planned) -> dict[str, Any]:
        config = flattened(as_config(trial.settings))
        full_names = {name: trial.settings.stands_for.get(name, name) for name in self.finals[0].grid}
        # A value that is a class stands under several keys.
        return {name: config.get(full, nested(under(full, config))) for name, full in full_names.items()}


def searches_of(runs: Sequence[Planned], out: Path, seed: Any) -> list[Search]:
    groups = [finals for finals in grouped(runs, lambda run: run.folder.parent).values() if finals[0].grid]
    if not groups:
        return []
    check_size(len(runs) + sum(math.prod(map(len, finals[0].grid.values())) for finals in groups))
    if launcher() or any(run.settings.num_nodes > 1 for run in runs):
        raise UserError("A sweep with `tune:` runs on one machine, without torchrun or srun.")
    shares = {run.settings.holdout if "holdout" in run.given else HOLDOUT for run in runs}
    if len(shares) > 1:
        raise UserError(
            "With `tune:`, all methods and conditions must share one holdout. Give it once, or as --holdout."
        )
    check_range("Tuning never uses the test set, so holdout", holdout := shares.pop(), 0, 0.9, exclusive=True)
    return [_search(finals, out, {"seed": seed, "holdout": holdout, "landscape": False}) for finals in groups]


def folder_of_trials(run: Planned, out: Path) -> Path:
    return out / "tuning" / run.folder.parent.relative_to(out)


def _search(finals: list[Planned], out: Path, fixed: Mapping[str, Any]) -> Search:
    first = finals[0]
    search = Search(finals, [], folder_of_trials(first, out))
    trials: dict[Path, Planned] = {}
    for point in itertools.product(*first.grid.values()):
        trial = first.changed(
            dict(zip(first.grid, point, strict=True)) | dict(fixed), replace(first.record, role="trial")
        )
        text = described(search.values_of(trial))
        if (folder := search.folder / _folder_name(text) / f"seed{trial.settings.seed}") in trials:
            raise UserError(f"Under `tune:`, {first.settings.name} has {text} twice.")
        name = f"{first.settings.name} (trial: {text})"
        trials[folder] = replace(trial, settings=replace(trial.settings, name=name, out=str(folder)))
    return replace(search, trials=list(trials.values()))


def _folder_name(text: str) -> str:
    """Where it had to be cut or changed, a hash keeps it apart from others."""
    name = slug(whole := text.replace(", ", "-"))
    return name if name == whole else f"{name[:70]}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def unequal_budgets(runs: Sequence[Planned]) -> list[str]:
    by_case = grouped(runs, lambda run: run.folder.parent.parent).values()
    counts = (
        {str(run.settings.name): math.prod(map(len, run.grid.values())) if run.grid else 0 for run in case}
        for case in by_case
    )
    return list(dict.fromkeys(text for own in counts for text in budget_warnings(own)))


def on_the_test_set(run: Planned) -> Planned:
    """In a sweep that tunes, the holdout is for the trials alone."""
    return replace(run, settings=replace(run.settings, holdout=0.0), given=run.given | {"holdout": 0.0})


def metric_for(trials: Sequence[Run], metric: str | None, mode: str | None) -> tuple[str, str]:
    """One for the whole sweep."""
    kept = "The trials are kept; run the sweep again with another --metric."
    is_asked_for, metric = bool(metric), metric or default_metric(trials)
    if not (is_asked_for or metric.startswith(("test/", "val/", "clients/"))):
        raise UserError(f"The trials share no score to tune by. They have: {', '.join(columns_of(trials))}. {kept}")
    try:
        check_column(metric, trials)
    except UserError as error:
        raise UserError(f"{error} {kept}") from error
    return metric, mode_of(metric, mode)


def is_on_the_holdout(metric: str, trials: Iterable[Run]) -> bool:
    """The holdout takes the place of the test set, or of the validation set where there is no test set."""
    has_test_set = any(name.startswith(("test/", "clients/test/")) for trial in trials for name in trial.columns)
    return metric.removeprefix("clients/").startswith("test/" if has_test_set else "val/")


def choose(search: Search, finished: Mapping[Path, Run], metric: str, mode: str) -> Choice:
    """The best trial at its last round; of equal ones, the first."""
    runs = [finished.get(trial.folder) for trial in search.trials]
    if any(runs) and not any(metric in run.columns for run in runs if run):
        raise UserError(f"Its trials have no {metric}. Choose a --metric that all methods have.")
    trials = []
    for trial, run in zip(search.trials, runs, strict=True):
        values = search.values_of(trial)
        if run is None:
            trials.append(Trial(values, None, "failed"))
        elif _diverged(run, metric, list(filter(None, runs))):
            trials.append(Trial(values, None, "diverged"))
        else:
            trials.append(Trial(values, run.final(metric)))
    scores = {index: trial.score for index, trial in enumerate(trials) if trial.score is not None}
    if not scores:
        raise UserError("All its trials failed or diverged, so there is nothing to choose.")
    _check_trials_differ(search, list(filter(None, runs)))
    best = (max if mode == "max" else min)(scores, key=scores.__getitem__)
    settings = search.trials[best].settings
    choice = Choice(trials[best].values, metric, mode, settings.holdout, settings.seed, trials)
    if (file := search.folder / "choice.json").exists():
        read_json(file)  # which refuses a file that no sweep wrote
    write_json(file, asdict(choice))
    return choice


def _check_trials_differ(search: Search, runs: Sequence[Run]) -> None:
    weights = {run.summary.get("weights_sha256") for run in runs}
    # The hash is that of the global model. What clients keep local shows only in their scores.
    scores = {str([run.final(name) for name in sorted(run.columns) if name.startswith(SCORED)]) for run in runs}
    if len(runs) < 2 or None in weights or len(weights) > 1 or len(scores) > 1:
        return
    first = search.finals[0]
    if not first.settings.rounds:
        return  # a closed-form method in a sweep that tunes the others' learning rate
    cure = "Tune another setting, or other values."
    if "optimizer" in first.settings.arguments:
        cure += " `optimizer:` replaces the model's configure_optimizers, so its learning rate is optimizer.lr."
    tuned = " and ".join(name for name, values in first.grid.items() if len(values) > 1)
    raise UserError(f"Its {len(runs)} finished trials have identical weights, so tuning {tuned} has no effect. {cure}")


def _diverged(run: Run, metric: str, peers: Sequence[Run]) -> bool:
    def left_out(own: Run) -> float:
        return sum(row.get("clients/left_out", 0) for row in own.history)

    # Outputs of NaN still have an accuracy, so the loss counts too.
    losses = [name for name in LOSSES if any(name in peer.columns for peer in peers)]
    # Clients that return NaN in every trial have bad data, which is not the setting's fault.
    return any(math.isnan(run.final(name)) for name in (metric, *losses)) or left_out(run) > min(map(left_out, peers))


def with_choice(search: Search, choice: Choice) -> list[Planned]:
    if not publication_of(search.finals[0].settings).allows("fact", SCORES):
        choice = choice.without_scores()  # the final runs train on the samples that were scored
    return [on_the_test_set(run).changed(choice.chosen, replace(run.record, choice=choice)) for run in search.finals]


def set_aside(search: Search, choice: Choice) -> None:
    """A wider grid may give another choice. The seeds that ran with the former make room, and are kept."""
    for folder in sorted(file.parent for file in search.finals[0].folder.parent.glob(f"seed*/{FILE}")):
        record = SweepRecord.read(folder)
        if record.choice and record.choice.chosen != choice.chosen and (folder / "config.yaml").exists():
            former = described(record.choice.chosen)
            place = new_folder(search.folder / "superseded" / _folder_name(former) / folder.name)
            place.rmdir()  # Windows renames onto no folder
            replace(record, role="superseded").write(folder)
            folder.rename(place)
            print(f"{folder} ran with the earlier choice, {former}, and has moved to {place}.", flush=True)
