"""The table of one condition, and its forms as text."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape

import numpy as np

from fl_common.csv_text import as_text, csv_line
from fl_common.curves import as_trained, late_change_in, series
from fl_lightning.core.method import PLAIN_AVERAGING
from fl_lightning.experiment.sweep_record import Choice, described
from fl_lightning.report import layout
from fl_lightning.report.cases import Case, choice_of, late_changes
from fl_lightning.report.marks import explained, marks_of
from fl_lightning.report.metric import ACCURACY, MISSING, Metric, mean_and_deviation
from fl_lightning.report.runs import Run, finished
from fl_lightning.run.display import counted

TARGET_SHARE = 0.95
PLACES = {"clients/val/": "the clients' validation data", "clients/test/": "the clients' test data"}  # by prefix


@dataclass
class Line:
    """One method in one condition. Each list has a value for each seed that has one."""

    label: str
    seeds: int
    final: list[float]
    late: list[float]
    difference: list[float]
    rounds: list[float]
    traffic: list[float]
    seconds: list[float]
    sharpness: list[float]
    # Only where a method changes the model after the last round.
    final_difference: list[float]
    before_change: list[float]
    before_change_difference: list[float]
    extra: dict[str, list[float]]  # by column
    choice: Choice | None
    marks: str


@dataclass
class Table:
    case: Case
    baseline: str
    target: float
    last: int
    lines: list[Line]
    metric: Metric
    extra: Sequence[Metric]
    has_default_target: bool

    @property
    def late_change(self) -> str | None:
        """The method that changes the model after the last round, if the table has scores from before it."""
        if not any(line.before_change for line in self.lines):
            return None
        return next(iter(late_changes(self.case.runs)))

    @property
    def caption(self) -> str:
        target = f"{self.target:.1%}" if self.metric.percent else self.metric.shown([self.target]) + self.metric.symbol
        if self.has_default_target:
            target += f", which is {TARGET_SHARE:.0%} of {self.baseline}'s mean over those rounds"
        target = "" if math.isnan(self.target) else f" The target is {target}."
        before = f" The last rounds count as they were before {self.late_change}." if self.late_change else ""
        return (
            f"{subject(self.metric)} as mean ± standard deviation over seeds, at the end and over "
            f"{last_rounds(self.case.runs, self.metric.name, self.last)}{on_held_out(self.case.runs)}. "
            f"The difference is that mean minus {self.baseline}'s with the same seed.{before}{target}"
            f"{explained(line.marks for line in self.lines)}"
        )


def last_rounds(runs: Sequence[Run], name: str, last: int) -> str:
    """What the mean of a column over the last rounds takes in, which is not each of them unless each was evaluated."""
    longest = max((int(run.history[-1]["round"]) for run in runs if run.history), default=0)
    window = f"the last {counted(max(1, min(last, longest)), 'round')}"
    for run in runs:
        rounds, _ = series(run.history, name)
        if len(rounds) and np.sum(rounds > max(rounds[-1] - last, 0)) < min(last, rounds[-1]):
            return f"the evaluations in {window}"
    return window


def on_held_out(runs: Sequence[Run]) -> str:
    held_out = [bool(run.config.get("holdout")) for run in runs]
    return f", {'partly ' * (not all(held_out))}on held-out training data" if any(held_out) else ""


def subject(metric: Metric) -> str:
    if (metric.name, metric.mode) == (ACCURACY, "max"):
        return "Accuracy"
    return f"{_in_words(metric.name)} ({'higher' if metric.mode == 'max' else 'lower'} is better)"


def _in_words(column: str) -> str:
    for prefix, place in PLACES.items():
        if column.startswith(prefix):
            return f"{column.removeprefix(prefix)} on {place}"
    return column


def value_of(run: Run, name: str, last: int | None = None) -> float:
    """A column at the end, or its mean over the last rounds."""
    if last is None or math.isnan(run.final(name)):
        return run.final(name)
    rounds, values = series(as_trained(run.history), name)
    return float(values[rounds > rounds[-1] - last].mean())


def finite(values: Iterable[float]) -> list[float]:
    return list(filter(math.isfinite, values))


def _before_change(run: Run, name: str) -> float:
    if not (name.startswith("test/") and (method := late_change_in(run.history))):
        return math.nan
    return run.history[-1].get(f"{method}/{name.removeprefix('test/')}_before", math.nan)


def _to_target(run: Run, metric: Metric, target: float) -> tuple[float, float, float]:
    for row in run.history:
        if metric.reaches(row.get(metric.name, math.nan), target):
            return row["round"], row.get("comm/total_bytes", math.nan), row.get("clock/seconds", math.nan)
    return math.nan, math.nan, math.nan


def _baseline_in(case: Case, name: str | None) -> str:
    """The one of that name, or else federated averaging, a stack on that, or the first."""
    by_name = {label.lower(): label for label in case.groups}
    stacks = {label: str(runs[0].config["method"]).split("+") for label, runs in case.groups.items()}
    fallback = min(stacks, key=lambda label: (stacks[label] != [PLAIN_AVERAGING], PLAIN_AVERAGING not in stacks[label]))
    if name and name.lower() not in by_name:
        case.warnings.append(f"{name} has no run here, so the baseline is {fallback}.")
    return by_name.get((name or PLAIN_AVERAGING).lower(), fallback)


def tabulate(
    case: Case, baseline: str | None, last: int, target: float | None, metric: Metric, extra: Sequence[Metric]
) -> Table:
    baseline = _baseline_in(case, baseline)
    reference = {run.seed: run for run in finished(case.groups[baseline])}
    final, late = partial(value_of, name=metric.name), partial(value_of, name=metric.name, last=last)
    before_change = partial(_before_change, name=metric.name)
    has_default_target = target is None
    if target is None:
        level = float(np.mean(list(map(late, reference.values()))))
        # A share of a loss, or of a negative score, is better than the baseline's own.
        target = TARGET_SHARE * level if metric.mode == "max" and level >= 0 else math.nan
    has_change = any(not math.isnan(before_change(run)) for run in case.runs)

    def differences(label: str, value: Callable[[Run], float]) -> list[float]:
        paired = [run for run in finished(case.groups[label]) if run.seed in reference and label != baseline]
        return [value(run) - value(reference[run.seed]) for run in paired]

    lines = []
    for label, seeds in sorted(case.groups.items(), key=lambda item: item[0] != baseline):
        runs = finished(seeds)
        reached = [_to_target(run, metric, target) for run in runs]
        line = Line(
            label,
            len(seeds),
            final=finite(map(final, runs)),
            late=finite(map(late, runs)),
            difference=finite(differences(label, late)),
            rounds=finite(rounds for rounds, _, _ in reached),
            traffic=finite(traffic for _, traffic, _ in reached),
            seconds=finite(seconds for _, _, seconds in reached),
            sharpness=finite(run.sharpness for run in runs),
            final_difference=finite(differences(label, final)) if has_change else [],
            before_change=finite(map(before_change, runs)),
            before_change_difference=finite(differences(label, before_change)),
            extra={own.name: finite(run.final(own.name) for run in runs) for own in extra},
            choice=choice_of(runs),
            marks=marks_of(label, case.groups, metric.name),
        )
        lines.append(line)
    return Table(case, baseline, target, last, lines, metric, extra, has_default_target)


def gaps(table: Table) -> list[str]:
    """Warnings about the runs that are in no mean."""
    name, found = table.metric.name, []
    for label, runs in table.case.groups.items():
        if not any(name in run.columns for run in runs):
            found.append(f"{label} has no {name}.")
        elif seeds := [str(run.seed) for run in runs if math.isnan(run.final(name))]:
            found.append(
                f"{label} has no finite {name} at the end with seed {', '.join(seeds)}, so its means leave that seed "
                "out."
            )
    return found


def _cells(table: Table, line: Line) -> dict[str, str]:
    """By heading."""
    shown, unit, choice = table.metric.shown, table.metric.with_symbol(""), line.choice

    def of_seeds(values: Sequence[float]) -> str:
        return "" if len(values) in (0, line.seeds) else f" ({len(values)} of {line.seeds})"

    unreached = MISSING if math.isnan(table.target) or not line.final else "not reached"
    return {
        "Method": line.label,
        "Seeds": str(line.seeds),
        f"Final{unit}": shown(line.final) + of_seeds(line.final) + line.marks,
        "Final difference": shown(line.final_difference, "+"),
        f"Before {table.late_change}{unit}": shown(line.before_change),
        f"Difference before {table.late_change}": shown(line.before_change_difference, "+"),
        f"Last rounds{unit}": shown(line.late) + of_seeds(line.late),
        "Difference": shown(line.difference, "+"),
        "Rounds to target": mean_and_deviation(line.rounds, 1, ".1f") + of_seeds(line.rounds)
        if line.rounds
        else unreached,
        "MB to target": mean_and_deviation(line.traffic, 1e-6, ".1f"),
        "Virtual seconds to target": mean_and_deviation(line.seconds, 1, ".1f"),
        "Sharpness": mean_and_deviation(line.sharpness, 1, ".3f"),
        **{own.heading: own.shown(line.extra[own.name]) + of_seeds(line.extra[own.name]) for own in table.extra},
        "Chosen": described(choice.chosen) + " (edge)" * bool(choice.at_the_edge) if choice else MISSING,
        "Trials": str(len(choice.trials)) if choice else MISSING,
    }


def grid_of(table: Table) -> list[list[str]]:
    """Headings and cells, without the columns that are empty."""
    rows = [_cells(table, line) for line in table.lines]
    kept = [heading for heading in rows[0] if heading == "Method" or any(row[heading] != MISSING for row in rows)]
    return [kept, *([row[heading] for heading in kept] for row in rows)]


def as_terminal(table: Table) -> str:
    caption = layout.one_line(table.caption).replace(". The d", ".\nThe d")
    return "\n".join([layout.one_line(table.case.title), layout.terminal(grid_of(table)), caption])


def as_markdown(table: Table) -> str:
    title, caption = map(layout.markdown_text, (table.case.title, table.caption))
    return "\n\n".join([f"### {title}", layout.markdown(grid_of(table)), caption])


def as_latex(table: Table) -> str:
    return layout.latex(grid_of(table), f"{table.case.title}. {table.caption}")


def as_html(table: Table) -> str:
    return f"{layout.html(grid_of(table))}<p class=note>{escape(table.caption)}</p>"


def as_csv(tables: Sequence[Table]) -> str:
    """Numbers in full, as the runs logged them."""
    lines = [(table, line) for table in tables for line in table.lines]
    metric = tables[0].metric
    kind = "_accuracy" * (metric.name == ACCURACY)
    names = {"final": f"final{kind}", "late": f"last_rounds{kind}", "difference": "difference"}
    names |= {"rounds": "rounds_to_target", "traffic": "bytes_to_target", "sharpness": "sharpness"}
    if any(line.seconds for _, line in lines):
        names["seconds"] = "clock_seconds_to_target"
    if method := next((table.late_change.lower() for table in tables if table.late_change), None):
        names |= {"final_difference": "final_difference", "before_change": f"before_{method}"}
        names["before_change_difference"] = f"before_{method}_difference"
    tuned, rows = any(line.choice for _, line in lines), []
    for table, line in lines:
        row: dict[str, object] = {"case": as_text(table.case.title), "method": as_text(line.label), "seeds": line.seeds}
        row |= {"baseline": as_text(table.baseline), "target": table.target, "seeds_at_target": len(line.rounds)}
        for name, values in ({heading: getattr(line, name) for name, heading in names.items()} | line.extra).items():
            row[as_text(f"{name}_mean")] = statistics.fmean(values) if values else ""
            row[as_text(f"{name}_std")] = statistics.stdev(values) if len(values) > 1 else ""
        if not kind:
            row |= {"metric": as_text(metric.name), "mode": metric.mode}
        if tuned:
            row["chosen"] = as_text(described(line.choice.chosen)) if line.choice else ""
            row["trials"] = len(line.choice.trials) if line.choice else 0
        rows.append(row | {"seeds_finished": sum(bool(run.summary) for run in table.case.groups[line.label])})
    columns = list(rows[0])
    return csv_line(columns) + "".join(csv_line(map(row.get, columns)) for row in rows)
