"""Signs on a table's cell, where its number is not simply the result of its method."""

from collections.abc import Iterable, Mapping, Sequence

from fl_lightning.core.method import PLAIN_AVERAGING
from fl_lightning.report.runs import Run

INCOMPLETE, DISTURBED, IDLE = "†", "‡", "§"
MEANINGS = {
    INCOMPLETE: "A run has not finished or has no value, so the cell is not ranked.",
    DISTURBED: "Clients were left out for values that were not finite, or rounds were skipped.",
    IDLE: "The weights and the result are those of a simpler method in the table, so what this one adds had no effect.",
}


def marks_of(label: str, groups: Mapping[str, Sequence[Run]], column: str) -> str:
    """Those for what happened in the runs of one label. `column` is the metric's."""
    runs, others = groups[label], [run for other, group in groups.items() if other != label for run in group]
    is_idle = any(_repeats(run, other, column) for run in runs for other in others)
    return DISTURBED * any(map(_was_disturbed, runs)) + IDLE * is_idle


def explained(marks: Iterable[str]) -> str:
    """For the end of a caption."""
    used = set("".join(marks))
    return "".join(f" {mark} {meaning}" for mark, meaning in MEANINGS.items() if mark in used)


def _was_disturbed(run: Run) -> bool:
    columns = [name for name in run.columns if name == "clients/left_out" or name.endswith("/skipped")]
    return any(row.get(name) for row in run.history for name in columns)


def _repeats(run: Run, other: Run, column: str) -> bool:
    """A personal method may leave the global weights as they are, and still change the result."""
    weights = run.summary.get("weights_sha256")
    is_simpler = _stack_of(other) < _stack_of(run)
    is_same = weights and weights == other.summary.get("weights_sha256") and run.final(column) == other.final(column)
    return bool(is_simpler and is_same)


def _stack_of(run: Run) -> set[str]:
    return set(str(run.config["method"]).split("+")) - {PLAIN_AVERAGING}
