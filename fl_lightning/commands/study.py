"""A recipe that is a whole sweep: it tunes, runs the seeds, and compares."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fl_common.csv_text import as_text, csv_line
from fl_common.errors import check_count
from fl_common.files import write_text
from fl_lightning.commands.sweep import sweep
from fl_lightning.report.compare import compare
from fl_lightning.report.runs import Run
from fl_lightning.run.folder import new_folder
from fl_lightning.run.own_files import check_replaceable, staged

RESULTS = "results.csv"


def run_study(preset: Mapping[str, Any], flags: dict[str, Any], columns: Sequence[str]) -> None:
    """A tuned setting for which `flags` has one value is not tuned."""
    first, repeats = flags.pop("seed"), flags.pop("repeats")
    check_count("--repeats", repeats)
    grid = {name: flags.pop(name) for name in preset["tune"]}
    content = {**preset, "seeds": list(range(first, first + repeats))}
    content["tune"] = {name: values for name, values in grid.items() if len(values) > 1}
    flags |= {name: values[0] for name, values in grid.items() if len(values) == 1}
    if not content["tune"]:
        content = {key: value for key, value in content.items() if key not in ("metric", "holdout")}
    usual, is_dry = Path(content.pop("out")), flags["dry_run"]
    goes_on = flags.pop("resume", None) or is_dry
    out = flags["out"] = Path(flags["out"] or (usual if goes_on else new_folder(usual))).expanduser()
    check_replaceable(out, [RESULTS])
    sweep(content, flags, None)
    if is_dry:
        return
    print()
    tables = compare([out], out / "comparison", columns=columns)
    with staged(out) as staging:
        write_text(staging / RESULTS, _by_client([run for table in tables for run in table.case.runs]))
    print(f"Each client's scores are in {out / RESULTS}")


def _by_client(runs: Sequence[Run]) -> str:
    """Of each run's last evaluation."""
    rows = []
    for run in (run for run in runs if (run.folder / "clients.csv").exists()):
        with (run.folder / "clients.csv").open(encoding="utf-8", newline="") as file:
            own = list(csv.DictReader(file))
        last = [row for row in own if row["round"] == own[-1]["round"]]
        rows += [{"method": as_text(run.label), "seed": run.seed} | row for row in last]
    headings = list(dict.fromkeys(name for row in rows for name in row))
    return csv_line(headings) + "".join(csv_line(row.get(name, "") for name in headings) for row in rows)
