"""What stands behind a condition's table: each seed's difference from the baseline, and the scores of tuning."""

import math
from html import escape

from fl_lightning.experiment.sweep_record import described
from fl_lightning.report import layout
from fl_lightning.report.metric import MISSING
from fl_lightning.report.runs import finished
from fl_lightning.report.table import Table


def paired_differences(table: Table) -> list[list[str]]:
    """Of the final values, by seed. Empty if no method shares a seed with the baseline."""
    metric = table.metric
    finals = {
        label: {run.seed: value for run in finished(runs) if math.isfinite(value := run.final(metric.name))}
        for label, runs in table.case.groups.items()
    }
    baseline, rows = finals.pop(table.baseline), []
    for label, own in finals.items():
        if paired := {seed: own[seed] - baseline[seed] for seed in baseline if seed in own}:
            wins = sum(value > 0 if metric.mode == "max" else value < 0 for value in paired.values())
            cells = [metric.shown([paired[seed]], "+") if seed in paired else MISSING for seed in baseline]
            rows.append([label, *cells, metric.shown(list(paired.values()), "+"), f"{wins} of {len(paired)}"])
    return [["Method", *(f"Seed {seed}" for seed in baseline), "Mean", "Better in"], *rows] if rows else []


def tuning_scores(table: Table) -> list[list[str]]:
    rows = []
    for line in table.lines:
        for trial in line.choice.trials if line.choice else ():
            assert line.choice
            score = trial.problem or ("withheld" if trial.score is None else f"{trial.score:.4g}")
            form = layout.Bold if trial.values == line.choice.chosen else str
            rows.append([line.label, form(described(trial.values)), line.choice.metric, form(score)])
    return [["Method", "Trial", "Metric", "Score"], *rows] if rows else []


def as_html(table: Table) -> str:
    notes = {
        "Paired differences": (
            paired_differences(table),
            f"The final {table.metric.heading} minus {table.baseline}'s with the same seed.",
        ),
        "Tuning": (tuning_scores(table), "One seed, scored on held-out training data. The choice is in bold."),
    }
    return "".join(
        f"<h3>{title}</h3>{layout.html(rows)}<p class=note>{escape(note)}</p>"
        for title, (rows, note) in notes.items()
        if rows
    )
