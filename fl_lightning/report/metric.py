"""The column that runs are judged by: whether it exists, which way is better, and how it is shown."""

import difflib
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fl_common.errors import UserError, check_choice
from fl_lightning.report.runs import Run, finished

MISSING = "-"
ACCURACY = "test/accuracy"
ACCURACIES = (ACCURACY, "clients/test/accuracy")  # personal methods have only the second
# Whole names only: more of `accuracy_std` or `neg_loss` is not what it is of `accuracy` or `loss`.
_BEFORE = r"((val|valid|test|train|mean|balanced|macro|micro|binary|multiclass|top\d+)_?)*"
_AFTER = r"(_(macro|micro|top\d+))?(_(weighted|min|max|p10))?"
_BYTES = r"(total_)?bytes(_up|_down)?"
_PLAIN = {
    "max": r"accuracy|acc|auc|auroc|roc_auc|auprc|average_precision|f1|f1_?score|precision|recall|r2"
    r"|dice(_?score)?|m?iou|jaccard|psnr|ssim|mcc|bleu|map",
    "min": rf"loss|error|mse|rmse|mae|mape|wer|cer|nll|perplexity|epsilon|{_BYTES}|\w+_seconds",
}
# The columns that the trainer counts itself, unless the module logs them. Any other is shown as it was logged.
MEASURED_ACCURACY = re.compile(r"((test|val)/|clients/((test|val|train)/)?)accuracy(_(weighted|min|max|p10))?")
UNITS = {"": 1, "%": 100, "MB": 1e-6}  # by symbol: what a value is multiplied by to be shown


@dataclass(frozen=True)
class Metric:
    name: str
    mode: str | None  # min or max; None for an extra column whose direction is not known
    symbol: str
    decimals: int

    @classmethod
    def of(cls, name: str, runs: Sequence[Run], mode: str | None = None) -> "Metric":
        check_column(name, runs)
        having = finished([run for run in runs if name in run.columns])
        if MEASURED_ACCURACY.fullmatch(name) and all(run.accuracy_is_share for run in having):
            return cls(name, mode or known_mode(name), "%", 2)
        sizes = [abs(final) for run in runs if math.isfinite(final := run.final(name)) and final]
        if _is(_BYTES, name) and min(sizes, default=0) >= 1e6:
            return cls(name, mode or known_mode(name), "MB", 1)
        decimals = 3 - math.floor(math.log10(min(sizes, default=1)))  # four digits of the smallest
        return cls(name, mode or known_mode(name), "", min(max(decimals, 0), 10))

    @property
    def unit(self) -> float:
        return UNITS[self.symbol]

    @property
    def percent(self) -> bool:
        return self.symbol == "%"

    def with_symbol(self, heading: str) -> str:
        return f"{heading} ({self.symbol})" if self.symbol else heading

    @property
    def heading(self) -> str:
        return self.with_symbol("accuracy" if self.name == ACCURACY else self.name)

    def shown(self, values: Sequence[float], sign: str = "") -> str:
        return mean_and_deviation(values, self.unit, f"{sign}.{self.decimals}f")

    def best(self, values: Iterable[float]) -> float:
        return max(values) if self.mode == "max" else min(values)

    def reaches(self, value: float, target: float) -> bool:
        return value >= target if self.mode == "max" else value <= target


def mean_and_deviation(values: Sequence[float], unit: float, form: str) -> str:
    if not values:
        return MISSING
    spread = f" ± {unit * statistics.stdev(values):{form.lstrip('+')}}" if len(values) > 1 else ""
    return f"{unit * statistics.fmean(values):{form}}{spread}"


def scale_warnings(metric: Metric, runs: Sequence[Run]) -> list[str]:
    """Where the module of some runs logs an accuracy of its own, and that of others does not."""
    kinds = {run.accuracy_is_share for run in runs if metric.name in run.columns and run.summary}
    if len(kinds) < 2 or not MEASURED_ACCURACY.fullmatch(metric.name):
        return []
    return [
        f"In some runs the module logs {metric.name} itself, and that value is shown unscaled. Check that it is a "
        "fraction from 0 to 1, as in the other runs."
    ]


def _is(words: str, name: str) -> bool:
    return bool(re.fullmatch(f"{_BEFORE}({words}){_AFTER}", name.rpartition("/")[2].lower()))


def known_mode(name: str) -> str | None:
    return next((mode for mode, words in _PLAIN.items() if _is(words, name)), None)


def mode_of(name: str, mode: str | None) -> str:
    if mode is not None:
        check_choice("mode", mode, ("min", "max"))
    if not (mode := mode or known_mode(name)):
        raise UserError(f"Is a lower or a higher {name} better? Say so with --mode min or --mode max.")
    return mode


def columns_of(runs: Iterable[Run]) -> list[str]:
    return sorted({name for run in runs for name in run.columns} - {"round"})


def nearest(name: str, options: Sequence[str]) -> str:
    ending = [option for option in options if option.lower().endswith((f"/{name.lower()}", f".{name.lower()}"))]
    names = list(dict.fromkeys(ending + difflib.get_close_matches(name, options)))[:3]
    return f" The nearest: {', '.join(names)}." if names else ""


def check_column(name: str, runs: Sequence[Run]) -> None:
    if name not in (columns := columns_of(runs)):
        raise UserError(
            f"No run has values in a column {name!r}.{nearest(name, columns)} They have: {', '.join(columns)}."
        )


def shared_accuracy(runs: Sequence[Run]) -> str | None:
    """The accuracy that every evaluated run has."""
    evaluated = [run for run in runs if run.summary or run.columns & set(ACCURACIES)]
    return next((name for name in ACCURACIES if evaluated and all(name in run.columns for run in evaluated)), None)


def default_metric(runs: Sequence[Run]) -> str:
    """Accuracy, else the score that most runs have, else a loss. Test data comes before validation data, and where a
    method is personal the clients' own come first, since only they show what it does."""
    columns = columns_of(runs)

    def rank(name: str) -> tuple[bool, bool, int, bool]:
        having = sum(name in run.columns for run in runs)
        return name != ACCURACY, _is("loss", name), -having, name.startswith("clients/")

    def best_of(prefix: str) -> str | None:
        scores = [name for name in columns if re.match(prefix, name) and known_mode(name)]
        return min(scores, key=lambda name: (*rank(name), not name.endswith("/accuracy")), default=None)

    is_personal = any(run.is_personal for run in runs)
    own_models = best_of("clients/test/") or best_of("clients/val/") if is_personal else None
    if own_models and not all(own_models in run.columns for run in runs if run.summary):
        own_models = None
    if name := own_models or shared_accuracy(runs) or best_of("(clients/)?test/") or best_of("(clients/)?val/"):
        return name
    if "train/loss" in columns:
        return "train/loss"
    if not columns:
        raise UserError("None of the runs has finished a round yet.")
    raise UserError(f"The runs have no accuracy or loss. Choose a column with --metric: {', '.join(columns)}.")
