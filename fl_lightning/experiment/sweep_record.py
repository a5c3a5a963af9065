"""What a sweep notes in a run's folder, since the run's own settings do not say it: its condition, row and tuning."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeGuard

from pydantic import TypeAdapter, ValidationError

from fl_common.errors import UserError
from fl_common.files import read_json, write_json

FILE = "sweep.json"


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def described(values: Mapping[str, Any]) -> str:
    """Settings as text, in which 1 and 1.0 read the same."""
    return ", ".join(
        f"{name}={str(value).removesuffix('.0') if is_number(value) else value}" for name, value in values.items()
    )


@dataclass
class Trial:
    values: dict[str, Any]
    score: float | None
    problem: Literal["failed", "diverged"] | None = None


@dataclass
class Choice:
    """The outcome of tuning one method in one condition."""

    chosen: dict[str, Any]
    metric: str
    mode: str
    holdout: float
    seed: int
    trials: list[Trial]

    @property
    def at_the_edge(self) -> dict[str, Any]:
        """Neither 0 nor a value that only ties with another gives a reason to look beyond."""
        edges, best = {}, next((trial.score for trial in self.trials if trial.values == self.chosen), None)
        for name, value in self.chosen.items():
            tried = {trial.values[name] for trial in self.trials if is_number(trial.values.get(name))}
            is_tie = any(trial.score == best and trial.values.get(name) != value for trial in self.trials)
            if is_number(value) and value and not is_tie and len(tried) > 1 and value in (min(tried), max(tried)):
                edges[name] = value
        return edges

    def without_scores(self) -> "Choice":
        return replace(self, trials=[Trial(trial.values, None) for trial in self.trials])

    def warnings(self, label: str) -> list[str]:
        found = [
            f"{label}: the trial with {described(trial.values)} {trial.problem}, and counts as the worst."
            for trial in self.trials
            if trial.problem
        ]
        scores = {trial.score for trial in self.trials}
        if len(self.trials) > 1 and len(scores) == 1 and None not in scores:
            found.append(f"{label}: all trials have the same {self.metric}, so the first was taken.")
        elif edges := self.at_the_edge:
            found.append(f"{label}: {described(edges)} lies at the edge of the grid; a better value may lie beyond.")
        return found


def budget_warnings(trials: Mapping[str, int]) -> list[str]:
    """From the number of trials of each method in one condition."""
    if len(set(trials.values())) < 2:
        return []
    counts = ", ".join(f"{label} {count}" for label, count in trials.items())
    return [f"The methods have unequal numbers of trials ({counts}), which favours those with more."]


@dataclass
class SweepRecord:
    role: Literal["final", "trial", "superseded"] = "final"
    case: dict[str, Any] = field(default_factory=dict)  # None for a setting that only other conditions give
    choice: Choice | None = None
    row: int = 0  # its method's place in the sweep's list, and so in the tables

    @classmethod
    def read(cls, folder: Path) -> "SweepRecord":
        if not (folder / FILE).exists():
            return cls()
        try:
            return TypeAdapter(cls).validate_python(read_json(folder / FILE))
        except ValidationError as error:
            raise UserError(f"{folder / FILE} is damaged: {error.errors()[0]['msg']}.") from error

    def write(self, folder: Path) -> None:
        if self != SweepRecord.read(folder):
            write_json(folder / FILE, asdict(self))
