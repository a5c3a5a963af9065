"""The error for a caller's mistake, and checks of arguments."""

import difflib
import math
from collections.abc import Iterable
from numbers import Integral, Real


class UserError(ValueError):
    """A mistake in settings or data. The message names the cause and the cure."""


def check_count(name: str, value: object, least: int = 1) -> None:
    """Raise a `UserError` about the argument `name` unless `value` is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UserError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_range(name: str, value: object, low: float = 0, high: float = math.inf, *, exclusive: bool = False) -> None:
    """Raise a `UserError` about the argument `name` unless `value` is a finite number from `low` to `high`.

    `exclusive` rules out `low` itself.
    """
    if (
        isinstance(value, Real)
        and math.isfinite(value)
        and low <= float(value) <= high
        and not (exclusive and value == low)
    ):
        return
    bounds = [] if low == -math.inf else [f" above {low:g}" if exclusive else f" of at least {low:g}"]
    bounds += [] if high == math.inf else [f" at most {high:g}"]
    raise UserError(f"{name} must be a finite number{' and'.join(bounds)}, not {value!r}.")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Raise a `UserError` about the argument `name` unless `value` is one of the `choices`."""
    options = list(choices)
    if value not in options:
        raise UserError(
            f"Unknown {name} {value!r}.{suggestion(str(value), options)} Choose from: {', '.join(options)}."
        )


def suggestion(word: str, options: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the one of the `options` that is nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(options), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
