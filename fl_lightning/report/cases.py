"""Sorting runs into conditions that can be compared, and saying where a comparison is not fair."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from fl_common.curves import late_change_in
from fl_lightning.experiment.sweep_record import Choice, budget_warnings, described
from fl_lightning.methods import Method, built_in, roles
from fl_lightning.report.experiments import what_parts
from fl_lightning.report.runs import Run
from fl_lightning.run.fingerprints import DATA

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
SPLIT = ("partition", "alpha", "shards_per_client")
# What a fair comparison holds fixed. Rates are left out, since each method's should be tuned.
FAIR = (
    "model", "model.class_path", "pretrained", "freeze_backbone", "projection", "image_size", "augment", "clients",
    "train_fraction", "holdout", "client_holdout", "test_samples", "resize", "normalise", "dirichlet_cap",
)  # fmt: skip
FAIR_IN_ROUNDS = (
    "local_epochs",
    "local_steps",
    "local_state",
    "batch_size",
    "accumulate_grad_batches",
    "weighting",
    "batchnorm",
    "client_dropout",
    "extra_methods",
)


@dataclass
class Case:
    """Runs on one dataset, split and cohort size, and in one condition of their sweep, by label."""

    parts: tuple[str, ...]  # of its title
    groups: dict[str, list[Run]]
    warnings: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return ", ".join(self.parts)

    @property
    def runs(self) -> list[Run]:
        return [run for group in self.groups.values() for run in group]


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def title_parts(run: Run) -> tuple[str, str, str]:
    config = run.config
    split = {
        "dirichlet": f"Dir({config.get('alpha', 0):g})",
        "shards": f"{config.get('shards_per_client')} shards per client",
        "iid": "IID",
    }.get(config.get("partition", ""), "given split")
    dataset = Path(str(config.get("dataset") or "own data").rpartition(":")[2]).name
    return dataset, split, f"{config['clients_per_round']} clients per round"


def differing(runs: Sequence[Run], names: Iterable[str] | None = None) -> dict[str, list[Any]]:
    """Of the given settings, or else of all that seeds share."""
    names = dict.fromkeys(name for run in runs for name in run.settings) if names is None else names
    values = {name: list({repr(run.config.get(name)): run.config.get(name) for run in runs}.values()) for name in names}
    return {name: found for name, found in values.items() if len(found) > 1}


def choice_of(runs: Sequence[Run]) -> Choice | None:
    return next((run.record.choice for run in runs if run.record.choice), None)


def sort_into_cases(runs: Sequence[Run], by: Sequence[str] = ()) -> list[Case]:
    """`by` names settings that make a condition, besides those of a sweep's conditions."""
    by_title = grouped(runs, title_parts)
    # A setting parts the runs only if it would otherwise part the runs of one method.
    names = [
        name
        for name in dict.fromkeys([*(name for run in runs for name in run.record.case), *by])
        if name in by
        or any(
            len({_in_case(run, name) for run in alike}) > 1
            for alike in grouped(runs, lambda run: (title_parts(run), run.label)).values()
        )
    ]
    cases = []
    for title, titled in by_title.items():
        for own, together in grouped(titled, lambda run: tuple(_in_case(run, name) for name in names)).items():
            groups = _by_label(together)
            cases.append(Case((*title, *filter(None, own)), groups, _warnings(groups) + _tuning_warnings(groups)))
    return cases


def _in_case(run: Run, name: str) -> str:
    """The record comes first: a method without DP has no dp.epsilon, and yet it ran in that condition."""
    value = run.record.case.get(name, run.config.get(name))
    in_title = name in SPLIT and run.config.get("partition") in ("dirichlet", "shards")
    return "" if value is None or in_title else described({name: value})


def _by_label(runs: Sequence[Run]) -> dict[str, list[Run]]:
    groups: dict[str, list[Run]] = defaultdict(list)
    for label, alike in grouped(runs, lambda run: run.label).items():
        alike = sorted(alike, key=lambda run: run.seed)
        for run, details in zip(alike, what_parts(alike), strict=True):
            groups[f"{label} ({details})" if details else label].append(run)
    return dict(groups)


def _tuning_warnings(groups: dict[str, list[Run]]) -> list[str]:
    choices = {label: choice_of(runs) for label, runs in groups.items()}
    found = budget_warnings({label: len(choice.trials) if choice else 0 for label, choice in choices.items()})
    if len({(choice.metric, choice.mode, choice.holdout) for choice in choices.values() if choice}) > 1:
        found.append("The methods were not tuned by the same metric on the same held-out data.")
    return found + [text for label, choice in choices.items() if choice for text in choice.warnings(label)]


def methods_of(run: Run) -> list[type[Method]]:
    """Those that are built in."""
    return [built_in()[name] for name in str(run.config["method"]).split("+") if name in built_in()]


def late_changes(runs: Sequence[Run]) -> list[str]:
    """The methods that change the runs' models after the last round."""
    return sorted({method.title() for run in runs if (method := late_change_in(run.history))})


def _warnings(groups: dict[str, list[Run]]) -> list[str]:
    runs = [run for group in groups.values() for run in group]
    with_rounds = [run for run in runs if run.config["rounds"]]
    is_by_clock = all("clock/seconds" in run.columns for run in runs)  # their rounds are of unlike lengths anyway
    unequal = differing(runs, FAIR) | differing(with_rounds, (*(() if is_by_clock else ("rounds",)), *FAIR_IN_ROUNDS))
    unequal |= differing(with_rounds, ("clock.step_seconds", "clock.bytes_per_second", "clock.availability"))
    found = [
        f"The runs are not comparable: they differ in {name} ({', '.join(map(str, values))})."
        for name, values in unequal.items()
    ]
    if differing(with_rounds, ["eval_every"]) and not is_by_clock:
        found.append("The runs differ in eval_every, so only their final values are comparable.")
    summarised = [run for run in runs if run.summary]
    ended = [run for run in with_rounds if run.summary]
    if (changes := late_changes(ended)) and not all(late_change_in(run.history) for run in ended):
        found.append(
            f"Only some of the runs end with {changes[0]}, so the differences in final accuracy include its gain."
        )
    if len({run.summary.get("test_fingerprint") for run in summarised} - {None}) > 1:
        found.append("The runs are not comparable: they were scored on different test data.")
    elif len({run.traits.get(DATA) for run in summarised} - {None}) > 1:
        found.append("The runs are not comparable: they had different data.")
    # A private run does not tell its split, and pooled training has none.
    federated = [run for run in summarised if not any(roles.POOLS_DATA in kind.roles for kind in methods_of(run))]
    splits = {(run.seed, split) for run in federated if (split := run.summary.get("partition_fingerprint"))}
    if len(splits) > len({seed for seed, _ in splits}):
        found.append("The runs are not comparable: some with the same seed had different splits.")
    if len({tuple(run.seed for run in group) for group in groups.values()}) > 1:
        found.append("The methods have different seeds; differences use the seeds that they share with the baseline.")
    found += [
        f"{label} has several runs with the same seed."
        for label, group in groups.items()
        if len({run.seed for run in group}) < len(group)
    ]
    return found + [
        f"{run.folder} has not finished: it is running, stopped or failed." for run in runs if not run.summary
    ]
