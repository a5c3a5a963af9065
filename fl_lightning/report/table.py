"""The figures of a comparison, and their forms as text."""

import csv
import io
import math
import re
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape

import numpy as np
from tabulate import tabulate as laid_out

from fl_lightning.core.charts import as_trained, series
from fl_lightning.report.runs import Case, Run
from fl_lightning.run.folder import as_text

TARGET_SHARE = 0.95
MISSING = "-"
HEADINGS = (
    "Method",
    "Seeds",
    "Final (%)",
    "Final difference",
    "Before Refit (%)",
    "Difference before Refit",
    "Last rounds (%)",
    "Difference",
    "Rounds to target",
    "MB to target",
    "Sharpness",
)


@dataclass
class Line:
    """One method in one case. Each list has a value for each seed that has one."""

    label: str
    seeds: int
    final: list[float]
    late: list[float]
    difference: list[float]
    rounds: list[float]
    traffic: list[float]
    sharpness: list[float]
    # Only where runs end with Refit.
    final_difference: list[float]
    before_refit: list[float]
    before_refit_difference: list[float]

    def cells(self) -> list[str]:
        reached = "" if len(self.rounds) in (0, self.seeds) else f" ({len(self.rounds)} of {self.seeds})"
        return [
            self.label,
            str(self.seeds),
            _shown(self.final, 100, ".2f"),
            _shown(self.final_difference, 100, "+.2f"),
            _shown(self.before_refit, 100, ".2f"),
            _shown(self.before_refit_difference, 100, "+.2f"),
            _shown(self.late, 100, ".2f"),
            _shown(self.difference, 100, "+.2f"),
            _shown(self.rounds, 1, ".1f") + reached if self.rounds else "not reached",
            _shown(self.traffic, 1e-6, ".1f"),
            _shown(self.sharpness, 1, ".3f"),
        ]


@dataclass
class Table:
    case: Case
    baseline: str
    target: float
    last: int
    lines: list[Line]

    @property
    def caption(self) -> str:
        target = "" if math.isnan(self.target) else f" The target is {self.target:.1%}."
        refit = " The last rounds count as they were before Refit." * any(line.before_refit for line in self.lines)
        return (
            f"Accuracy as mean ± standard deviation over seeds, at the end and over the last {self.last} rounds. "
            f"The difference is of the latter from {self.baseline}, paired by seed.{refit}{target}"
        )


def _shown(values: Sequence[float], unit: float, form: str) -> str:
    if not values:
        return MISSING
    spread = f" ± {unit * statistics.stdev(values):{form.lstrip('+')}}" if len(values) > 1 else ""
    return f"{unit * statistics.fmean(values):{form}}{spread}"


def _final(run: Run) -> float:
    accuracy = series(run.history, "test/accuracy")[1]
    return float(accuracy[-1]) if len(accuracy) else math.nan


def _before_refit(run: Run) -> float:
    return run.history[-1].get("refit/accuracy_before", math.nan) if run.history else math.nan


def _late(run: Run, last: int) -> float:
    rounds, accuracy = series(as_trained(run.history), "test/accuracy")
    return float(accuracy[rounds > rounds[-1] - last].mean()) if len(rounds) else math.nan


def _to_target(run: Run, target: float) -> tuple[float, float]:
    traffic = run.summary.get("traffic", {}).get("preparation", 0.0)
    for row in run.history:
        traffic += row["comm/bytes_up"] + row["comm/bytes_down"]
        if row.get("test/accuracy", -1) >= target:
            return row["round"], traffic
    return math.nan, math.nan


def tabulate(case: Case, baseline: str | None, last: int, target: float | None) -> Table:
    by_name = {label.lower(): label for label in case.groups}
    plain = [label for label, runs in case.groups.items() if "fedavg" in str(runs[0].config["method"]).split("+")]
    baseline = by_name.get((baseline or "fedavg").lower(), next(iter(plain or case.groups)))
    reference = {run.seed: run for run in case.groups[baseline]}
    late = partial(_late, last=last)
    target = TARGET_SHARE * float(np.mean(list(map(late, reference.values())))) if target is None else target
    has_refit = any(not math.isnan(_before_refit(run)) for runs in case.groups.values() for run in runs)

    def differences(label: str, figure: Callable[[Run], float]) -> list[float]:
        paired = [run for run in case.groups[label] if run.seed in reference and label != baseline]
        return [figure(run) - figure(reference[run.seed]) for run in paired]

    lines = []
    for label, runs in sorted(case.groups.items(), key=lambda item: item[0] != baseline):
        columns = (
            map(_final, runs),
            map(late, runs),
            differences(label, late),
            *zip(*(_to_target(run, target) for run in runs), strict=True),
            [run.sharpness for run in runs],
            differences(label, _final) if has_refit else [],
            map(_before_refit, runs),
            differences(label, _before_refit),
        )
        lines.append(Line(label, len(runs), *(list(filter(math.isfinite, column)) for column in columns)))
    return Table(case, baseline, target, last, lines)


def _grid(table: Table) -> list[list[str]]:
    """Headings and cells, without the columns that are empty."""
    columns = zip(HEADINGS, *(line.cells() for line in table.lines), strict=True)
    kept = [column for index, column in enumerate(columns) if index == 0 or set(column[1:]) != {MISSING}]
    return [list(row) for row in zip(*kept, strict=True)]


def _layout(rows: list[list[str]], form: str) -> str:
    head, *body = rows
    return laid_out(body, head, form, disable_numparse=True, colalign=["left", *["right"] * (len(head) - 1)])


def as_terminal(table: Table) -> str:
    rows = [[re.sub(r"[\x00-\x1f]", " ", cell) for cell in row] for row in _grid(table)]
    return "\n".join([table.case.title, _layout(rows, "simple"), table.caption.replace(". The d", ".\nThe d")])


def as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_|<>\[\]$&#~])", r"\\\1", text).replace("\n", " ")

    rows = [list(map(escaped, row)) for row in _grid(table)]
    return "\n\n".join([f"### {escaped(table.case.title)}", _layout(rows, "pipe"), escaped(table.caption)])


def as_latex(table: Table) -> str:
    special = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    special |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "\n": " "}
    special |= {character: f"\\{character}" for character in "&%$#_{}"}
    escapes = str.maketrans(special)
    head, *body = (" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in _grid(table))
    return "\n".join([
        r"\begin{table}", r"\centering\small",
        rf"\caption{{{f'{table.case.title}. {table.caption}'.translate(escapes)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(_grid(table)[0]) - 1)}}}", r"\toprule", head, r"\midrule", *body,
        r"\bottomrule", r"\end{tabular}", r"\end{table}",
    ])  # fmt: skip


def as_html(table: Table) -> str:
    return f"{_layout(_grid(table), 'html')}<p class=note>{escape(table.caption)}</p>"


def as_csv(tables: Sequence[Table]) -> str:
    """Numbers in full, with accuracies from 0 to 1."""
    names = {"final": "final_accuracy", "late": "last_rounds_accuracy", "difference": "difference"}
    names |= {"rounds": "rounds_to_target", "traffic": "bytes_to_target", "sharpness": "sharpness"}
    if any(line.before_refit for table in tables for line in table.lines):
        names |= {name: name for name in ("final_difference", "before_refit", "before_refit_difference")}
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    figures = [f"{name}_{kind}" for name in names.values() for kind in ("mean", "std")]
    writer.writerow(["case", "method", "seeds", "baseline", "target", "seeds_at_target", *figures])
    for table in tables:
        for line in table.lines:
            cells: list[object] = [
                as_text(table.case.title),
                as_text(line.label),
                line.seeds,
                as_text(table.baseline),
                table.target,
                len(line.rounds),
            ]
            for values in (getattr(line, name) for name in names):
                cells += [
                    statistics.fmean(values) if values else "",
                    statistics.stdev(values) if len(values) > 1 else "",
                ]
            writer.writerow(cells)
    return text.getvalue()
