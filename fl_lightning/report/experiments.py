"""Which runs are seeds of one experiment. Only those are averaged."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from fl_lightning.report.runs import Run
from fl_lightning.run.fingerprints import INITIAL_WEIGHTS

SHOWN_OF_A_HASH = 6


def without_copies(runs: Sequence[Run]) -> list[Run]:
    """A run that has the label, the settings, the seed and the results of an earlier one counts once."""
    kept: dict[str, Run] = {}
    for run in runs:
        rows = [{name: value for name, value in row.items() if not name.startswith("time/")} for row in run.history]
        results = run.summary.get("weights_sha256"), rows
        kept.setdefault(repr((run.label, run.seed, run.settings, run.traits, run.record.case, results)), run)
    return list(kept.values())


def what_parts(runs: Sequence[Run]) -> list[str]:
    """For each run of one label: how its experiment differs from the others, or nothing if there is only one."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    differing = [name for name in names if len({repr(run.config.get(name)) for run in runs}) > 1]
    details = [tuple(f"{name}={run.config.get(name)}" for name in differing) for run in runs]
    # A trait is named only where it parts runs that nothing before it does: another lr is another optimiser, too.
    for name in dict.fromkeys(name for run in runs for name in run.traits):
        known: dict[tuple[str, ...], set[str]] = {own: set() for own in details}
        for run, own in zip(runs, details, strict=True):
            if name in run.traits:  # an unfinished run, or one of an earlier release, does not record all
                known[own].add(repr(run.traits[name]))
        details = [
            (*own, _described(name, run.traits)) if len(known[own]) > 1 else own
            for run, own in zip(runs, details, strict=True)
        ]
    # A script's seeds each have their own initial weights, so only two runs of one seed can show a difference.
    starts: dict[Any, set[Any]] = defaultdict(set)
    for run, own in zip(runs, details, strict=True):
        starts[own, run.seed] |= {run.summary.get("initial_weights")} - {None}
    details = [
        (*own, _described(INITIAL_WEIGHTS, {INITIAL_WEIGHTS: run.summary.get("initial_weights")}))
        if len(starts[own, run.seed]) > 1
        else own
        for run, own in zip(runs, details, strict=True)
    ]
    return [", ".join(own) for own in details]


def _described(name: str, traits: Mapping[str, Any]) -> str:
    if name not in traits:
        return f"{name} unknown"
    is_hash = " " in name
    return f"{name} {str(traits[name])[:SHOWN_OF_A_HASH]}" if is_hash else f"{name}={traits[name]}"
