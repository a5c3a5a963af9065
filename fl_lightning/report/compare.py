"""`fl-lightning compare`: from run folders to tables, figures and one self-contained page."""

import base64
import sys
from collections.abc import Sequence
from html import escape
from pathlib import Path

from fl_callbacks._helpers.errors import check_choice, check_count, check_range
from fl_callbacks._helpers.files import write_text
from fl_callbacks._helpers.landscape_plots import draw_side_by_side
from fl_lightning.report import compare_figures, table
from fl_lightning.report.runs import find_runs, sort_into_cases

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: white;
       max-width: 1080px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; width: 100%; border-block: 2px solid; font-variant-numeric: tabular-nums }
th { border-bottom: 1px solid } th, td { padding: .3em .6em; text-align: right; white-space: nowrap }
th:first-child, td:first-child { text-align: left; white-space: normal }
section { overflow-x: auto } img { max-width: 100% } figure { margin: 1em 0; text-align: center }
figcaption { font-weight: 600 } .note { color: #555; font-size: 13px }
.warning { background: #fff4e0; border-left: 4px solid #e69f00; padding: .4em .8em }
"""


def compare(
    runs: Sequence[str | Path],
    out: str | Path,
    *,
    baseline: str | None = None,
    last: int = 10,
    target: float | None = None,
    paths: bool = False,
    trust_code: bool = False,
) -> list[table.Table]:
    check_count("--last", last)
    check_range("--target", target or 0, 0, 1)
    out, cases = Path(out).expanduser(), sort_into_cases(find_runs(runs))
    if baseline:
        check_choice(
            "baseline", baseline.lower(), dict.fromkeys(label.lower() for case in cases for label in case.groups)
        )
    if len(cases) > 1 and all(len(case.groups) == 1 for case in cases):
        cases[0].warnings.append("The runs are not comparable: they differ in dataset, split (alpha) or cohort size.")
    tables = [table.tabulate(case, baseline, last, target) for case in cases]
    sections = []
    for number, own in enumerate(tables, 1):
        print(table.as_terminal(own), end="\n\n", flush=True)
        for warning in own.case.warnings:
            print(f"warning: {warning}", file=sys.stderr)
        sections.append(_section(own, out, f"-{number}" if len(tables) > 1 else "", paths, trust_code))
    write_text(out / "table.csv", table.as_csv(tables))
    write_text(out / "table.md", "\n\n".join(map(table.as_markdown, tables)) + "\n")
    write_text(out / "table.tex", "% needs \\usepackage{booktabs}\n" + "\n\n".join(map(table.as_latex, tables)) + "\n")
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"<title>Comparison</title><style>{STYLE}</style>"
    write_text(
        out / "index.html",
        f'<!doctype html><html lang="en"><head>{head}</head><body>{"".join(sections)}</body></html>\n',
    )
    print(f"The page is {out / 'index.html'}; the plots and the table as CSV, Markdown and LaTeX are beside it.")
    return tables


def _section(own: table.Table, out: Path, suffix: str, paths: bool, trust_code: bool) -> str:
    compare_figures.draw_curves(curves := out / f"curves{suffix}.png", own)
    parts = [
        f"<h2>{escape(own.case.title)}</h2>",
        *(f"<p class=warning>{escape(text)}</p>" for text in own.case.warnings),
    ]
    parts += [table.as_html(own), _figure(curves, "Accuracy and loss by round")]
    if paths:
        compare_figures.draw_shared_plane(plane := out / f"paths{suffix}.png", own, trust_code)
        parts.append(_figure(plane, f"Paths on one plane, under {own.baseline}'s BatchNorm statistics", captioned=True))
    if surfaces := {label: run.surface for label, run in compare_figures.first_seed(own).items() if run.surface}:
        draw_side_by_side(landscapes := out / f"landscapes{suffix}.png", surfaces)
        parts.append(_figure(landscapes, "Loss landscapes of the first seed", captioned=True))
    return f"<section>{''.join(parts)}</section>"


def _figure(path: Path, text: str, *, captioned: bool = False) -> str:
    caption = f"<figcaption>{escape(text)}</figcaption>" if captioned else ""
    source = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
    return f'<figure>{caption}<img alt="{escape(text)}" src="{source}"></figure>'
