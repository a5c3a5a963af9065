"""`fl-lightning compare`: from run folders to tables, figures and one self-contained page."""

import base64
import math
import sys
from collections.abc import Sequence
from html import escape
from pathlib import Path

from fl_common.errors import UserError, check_choice, check_count, check_range
from fl_common.files import write_text
from fl_common.landscape_plots import draw_side_by_side
from fl_lightning.experiment.training import slug
from fl_lightning.report import compare_plots, evidence, table
from fl_lightning.report.against import arrange, check_against, draw_against
from fl_lightning.report.cases import Case, grouped, sort_into_cases
from fl_lightning.report.experiments import without_copies
from fl_lightning.report.layout import one_line
from fl_lightning.report.metric import (
    ACCURACY,
    Metric,
    check_column,
    columns_of,
    default_metric,
    mode_of,
    nearest,
    scale_warnings,
)
from fl_lightning.report.paper_table import PaperTable
from fl_lightning.report.runs import EVALUATED, Run, find_runs
from fl_lightning.run.client_table import SPREAD
from fl_lightning.run.display import counted
from fl_lightning.run.own_files import check_replaceable, staged

LAST = 10
TEXT_FILES = ("paper.md", "paper.tex", "table.csv", "table.md", "table.tex", "index.html")
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: white;
       max-width: 1080px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; width: 100%; border-block: 2px solid; font-variant-numeric: tabular-nums }
th { border-bottom: 1px solid } th, td { padding: .3em .6em; text-align: right }
th:first-child, td:first-child { text-align: left }
section { overflow-x: auto } img { max-width: 100% } figure { margin: 1em 0; text-align: center }
figcaption { font-weight: 600 } .note { color: #555; font-size: 13px }
.warning { background: #fff4e0; border-left: 4px solid #e69f00; padding: .4em .8em }
"""


def compare(
    runs: Sequence[str | Path],
    out: str | Path,
    *,
    baseline: str | None = None,
    last: int | None = None,
    target: float | None = None,
    paths: bool = False,
    trust_code: bool = False,
    metric: str | None = None,
    mode: str | None = None,
    columns: Sequence[str] = (),
    by: Sequence[str] = (),
    x: str | None = None,
    against: Sequence[str] = (),
) -> list[table.Table]:
    check_count("--last", LAST if last is None else last)
    out, found = Path(out).expanduser(), _each_once(_of_one_kind(find_runs(runs)))
    x = x or ("clock" if all("clock/seconds" in run.columns for run in found) else "rounds")
    judged = _metric(found, metric, mode)
    check_range("--target", target or 0, *((0, 1) if judged.percent else (-math.inf, math.inf)))
    _check_axes(found, by, x, against)
    extra = [Metric.of(name, found) for name in dict.fromkeys(columns)]
    arranged = {name: arrange(found, name, judged, last) for name in against}
    tables = [table.tabulate(case, baseline, last or LAST, target, judged, extra) for case in _cases(found, by)]
    if baseline:
        check_choice("baseline", baseline.lower(), {line.label.lower(): 0 for own in tables for line in own.lines})

    check_replaceable(out, TEXT_FILES)  # now, and not after the plots
    with staged(out) as staging:
        sections = []
        for number, own in enumerate(tables, 1):
            own.case.warnings += table.gaps(own) + compare_plots.axis_warnings(own, x)
            own.case.warnings += scale_warnings(judged, own.case.runs)
            print(table.as_terminal(own), end="\n\n", flush=True)
            _warn(own.case.warnings)
            sections.append(_section(own, staging, f"-{number}" if len(tables) > 1 else "", x, paths, trust_code))
        paper = PaperTable.of(tables, last)
        if len(tables) > 1:
            print(paper.as_terminal(), end="\n\n", flush=True)
        overview = [paper.as_html()]
        for name, (panels, warnings) in arranged.items():
            _warn(warnings)
            y_label = judged.heading + (f", last {last} rounds" if last else "")
            draw_against(picture := staging / f"against-{slug(name)}.png", panels, name, y_label)
            overview += [*map(_warning, warnings), _figure(picture, f"{y_label} against {name}")]
        if left := sorted(_plots_in(out) - _plots_in(staging)):
            _warn([f"These plots in {out} are from an earlier comparison: {', '.join(left)}."])
        _write(staging, tables, paper, [f"<section>{''.join(overview)}</section>", *sections])
    print(f"The page is {out / 'index.html'}; the plots and the table as CSV, Markdown and LaTeX are beside it.")
    return tables


def _plots_in(folder: Path) -> set[str]:
    kinds = ("curves", "paths", "landscapes", "against-")
    return {path.stem for kind in kinds for path in folder.glob(f"{kind}*.png")}


def _of_one_kind(runs: list[Run]) -> list[Run]:
    """Tuning runs never share a table with final runs."""
    by_role = grouped(runs, lambda run: run.record.role)
    kept = by_role.get("final") or by_role.get("trial") or runs
    if count := len(runs) - len(kept):
        print(f"Left out: {counted(count, 'run')} of tuning.\n")
    return kept


def _each_once(runs: list[Run]) -> list[Run]:
    kept = without_copies(runs)
    for folder in sorted({run.folder for run in runs} - {run.folder for run in kept}):
        print(f"Left out: {folder}, which repeats another run.\n")
    return kept


def _metric(runs: list[Run], name: str | None, mode: str | None) -> Metric:
    if name is None:
        if mode:
            raise UserError("--mode says whether a lower or a higher --metric is better. Give --metric too.")
        if (name := default_metric(runs)) != ACCURACY:
            scores = ", ".join(
                own for own in columns_of(runs) if own.startswith(EVALUATED) and not own.endswith(SPREAD)
            )
            is_for_own_models = name.startswith("clients/") and any(run.is_personal for run in runs)
            opening = "The runs"
            if is_for_own_models:
                opening = "Some clients have personalised models, so the runs"
            elif any(ACCURACY in run.columns for run in runs):
                opening = f"Not every run has {ACCURACY}, so the runs"
            print(f"{opening} are compared by {name}. --metric takes: {scores}.\n")
    check_column(name, runs)
    return Metric.of(name, runs, mode_of(name, mode))


def _check_axes(runs: list[Run], by: Sequence[str], x: str, against: Sequence[str]) -> None:
    settings = sorted({name for run in runs for name in run.config})
    for name in by:
        if name not in settings:
            raise UserError(f"--by {name}: no run has such a setting.{nearest(name, settings)}")
    check_choice("--x", x, compare_plots.X_AXES)
    if not any(compare_plots.X_AXES[x][0] in run.columns for run in runs):
        raise UserError(f"--x {x}: none of the runs records {x}.")
    for name in against:
        check_against(name, runs)


def _cases(runs: list[Run], by: Sequence[str]) -> list[Case]:
    cases = sort_into_cases(runs, by)
    intended = by or all(run.record.case for run in runs)
    if len(cases) > 1 and all(len(case.groups) == 1 for case in cases) and not intended:
        cases[0].warnings.append("The runs are not comparable: they differ in dataset, split (alpha) or cohort size.")
    if runs[0].record.role != "final":
        cases[0].warnings.append("These are runs of a sweep's tuning, not its final runs.")
    return cases


def _warn(warnings: Sequence[str]) -> None:
    for warning in warnings:
        print(f"warning: {one_line(warning)}", file=sys.stderr)


def _warning(text: str) -> str:
    return f"<p class=warning>{escape(text)}</p>"


def _write(out: Path, tables: Sequence[table.Table], paper: PaperTable, sections: Sequence[str]) -> None:
    write_text(out / "paper.md", paper.as_markdown())
    write_text(out / "paper.tex", paper.as_latex())
    write_text(out / "table.csv", table.as_csv(tables))
    write_text(out / "table.md", "\n\n".join(map(table.as_markdown, tables)) + "\n")
    write_text(out / "table.tex", "% needs \\usepackage{booktabs}\n" + "\n\n".join(map(table.as_latex, tables)) + "\n")
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"<title>Comparison</title><style>{STYLE}</style>"
    body = "<h1>Comparison</h1>" + "".join(sections)
    write_text(
        out / "index.html",
        f'<!doctype html><html lang="en"><head>{head}</head><body>{body}</body></html>\n',
    )


def _section(own: table.Table, out: Path, suffix: str, x: str, paths: bool, trust_code: bool) -> str:
    compare_plots.draw_curves(curves := out / f"curves{suffix}.png", own, x)
    parts = [f"<h2>{escape(own.case.title)}</h2>", *map(_warning, own.case.warnings)]
    parts += [table.as_html(own), _figure(curves, f"{own.metric.heading} against {x}"), evidence.as_html(own)]
    if paths:
        compare_plots.draw_shared_plane(plane := out / f"paths{suffix}.png", own, trust_code)
        parts.append(_figure(plane, f"Paths on one plane, under {own.baseline}'s BatchNorm statistics", captioned=True))
    if surfaces := {label: run.surface for label, run in compare_plots.first_seed(own).items() if run.surface}:
        draw_side_by_side(landscapes := out / f"landscapes{suffix}.png", surfaces)
        parts.append(_figure(landscapes, "Loss landscapes of the first seed", captioned=True))
    return f"<section>{''.join(parts)}</section>"


def _figure(path: Path, text: str, *, captioned: bool = False) -> str:
    caption = f"<figcaption>{escape(text)}</figcaption>" if captioned else ""
    source = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
    return f'<figure>{caption}<img alt="{escape(text)}" src="{source}"></figure>'
