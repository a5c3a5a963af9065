"""Virtual time: how long each client takes, from counted steps and bytes and never from the wall."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fl_common.errors import UserError, check_count, check_range, suggestion
from fl_common.isolation import derive_seed

ByClient = float | str | dict[str, float]  # one for all; a distribution; or by the client's name
DISTRIBUTION = re.compile(r"\s*(lognormal|uniform|exponential|halfnormal)\((.*)\)\s*")
CHAIN = re.compile(r"\s*chain\((.*),(.*)\)\s*")
ARGUMENTS = {"lognormal": "median, sigma", "uniform": "low, high", "exponential": "mean", "halfnormal": "scale"}


@dataclass(frozen=True)
class Clock:
    """Simulates time, from counted steps and bytes, so that a run has the same times on any machine.

    A client's round takes `steps * step_seconds + (bytes down + bytes up) / bytes_per_second`. Evaluation, the server's
    work and a method's further passes take no time. A private run cannot have a clock.

    Each of the first three arguments is a number, a dict by the client's name, or a distribution from which each client
    draws once, by the run's seed: "lognormal(median, sigma)", "uniform(low, high)", "exponential(mean)" or
    "halfnormal(scale)".

    Args:
        step_seconds: The time of one optimiser step. By default it is 1, unless `trace` gives it.
        bytes_per_second: The speed of a client's link, in both directions. With None, messages take no time.
        availability: The probability that a client can be reached in a round. With "chain(wake, sleep)", a client that
            is off comes on in the next round with the first probability, and one that is on goes off with the second.
        deadline: The seconds after which a round closes. A late client does not train and keeps its state, but its
            traffic counts.
        over_selection: This multiple of `clients_per_round` is invited, and the round closes when `clients_per_round`
            have answered.
        quorum: If fewer clients answer in time, the round is abandoned. It costs its time and traffic, and the model
            does not change.
        jitter: A distribution whose draw multiplies a client's time, anew in each round.
        trace: The path of a table with the column `client`, and columns for any of the first three arguments, which it
            overrides. With a column `round`, a row holds from that round on.
    """

    step_seconds: ByClient | None = None
    bytes_per_second: ByClient | None = None
    availability: ByClient = 1.0
    deadline: float | None = None
    over_selection: float = 1.0
    quorum: int = 1
    jitter: str | None = None
    trace: str | None = None

    def __post_init__(self) -> None:
        check_range("clock.deadline", 1 if self.deadline is None else self.deadline, exclusive=True)
        check_range("clock.over_selection", self.over_selection, 1)
        check_count("clock.quorum", self.quorum)
        if self.jitter is not None:
            _drawn("jitter", self.jitter, np.random.default_rng(0), 1)


TraceRow = tuple[int, str, str, float]  # from this round on, this client has this value of that property


class OnOffChain:
    """Each client's two-state Markov chain. It begins as it is in the long run, and needs no checkpoint."""

    def __init__(self, text: str, clients: int, seed: int) -> None:
        match = CHAIN.fullmatch(text)
        try:
            self._wake, self._sleep = map(float, match.groups() if match else ())
        except ValueError:
            raise UserError(f'clock.availability cannot be {text!r}. Write "chain(wake, sleep)".') from None
        check_range("The chance to wake in clock.availability", self._wake, 0, 1, exclusive=True)
        check_range("The chance to sleep in clock.availability", self._sleep, 0, 1)
        self._clients, self._seed = clients, seed
        self._begin()

    def _luck(self) -> np.ndarray:
        return np.random.default_rng(derive_seed(self._seed, self._round, "on and off")).random(self._clients)

    def _begin(self) -> None:
        self._round = 0
        self._is_on = self._luck() < self._wake / (self._wake + self._sleep)

    def is_on(self, round_number: int) -> np.ndarray:
        if round_number < self._round:
            self._begin()
        while self._round < round_number:
            self._round += 1
            luck = self._luck()
            self._is_on = np.where(self._is_on, luck >= self._sleep, luck < self._wake)
        return self._is_on


class Timing:
    """A clock for one run's clients and seed."""

    def __init__(self, clock: Clock, names: Sequence[str], seed: int, trace: Sequence[TraceRow] = ()) -> None:
        self.clock, self._seed, positions = clock, seed, {name: position for position, name in enumerate(names)}
        self._changes: dict[tuple[str, int], list[tuple[int, float]]] = {}
        for first_round, client, name, value in sorted(trace):
            _check_names("trace", [client], positions)
            self._changes.setdefault((name, positions[client]), []).append((first_round, _checked(name, value)))
        given = {name: getattr(clock, name) for name in ("step_seconds", "bytes_per_second", "availability")}
        for name in ("step_seconds", "bytes_per_second"):
            first_rounds = {client: first for first, client, own, _ in sorted(trace, reverse=True) if own == name}
            lacking = [client for client in names if first_rounds.get(client, math.inf) > 1]
            if given[name] is None and first_rounds and lacking:
                raise UserError(
                    f"clock.trace has no {name} for the client {lacking[0]!r} in round 1. Add it, or give "
                    f"clock.{name} for what the trace leaves out."
                )
        if clock.step_seconds is None:
            given["step_seconds"] = 1.0
        self.bytes_take_time = clock.bytes_per_second is not None or any(row[2] == "bytes_per_second" for row in trace)
        self._clients, self._chain = len(names), None
        if str(clock.availability).lstrip().startswith("chain"):
            self._chain = OnOffChain(given.pop("availability"), len(names), seed)
        self._values = {name: _by_client(name, own, positions, seed) for name, own in given.items()}

    def _value(self, name: str, client: int, round_number: int) -> float:
        if earlier := [value for first, value in self._changes.get((name, client), ()) if first <= round_number]:
            return earlier[-1]
        if name == "availability" and self._chain:
            return float(self._chain.is_on(round_number)[client])
        return self._values[name][client]

    def available(self, clients: Sequence[int], round_number: int) -> list[int]:
        rng = np.random.default_rng(derive_seed(self._seed, round_number, "availability"))
        luck = rng.random(self._clients)
        return [client for client in clients if luck[client] < self._value("availability", client, round_number)]

    def seconds(self, client: int, round_number: int, steps: int, traffic: int) -> float:
        step, link = (self._value(name, client, round_number) for name in ("step_seconds", "bytes_per_second"))
        seconds = steps * step + traffic / link
        if self.clock.jitter is None:
            return seconds
        rng = np.random.default_rng(derive_seed(self._seed, round_number, client, "jitter"))
        return seconds * _drawn("jitter", self.clock.jitter, rng, 1)[0]


def _by_client(name: str, given: ByClient | None, positions: Mapping[str, int], seed: int) -> list[float]:
    if given is None and name == "bytes_per_second":
        return [math.inf] * len(positions)
    if isinstance(given, str):
        values = _drawn(name, given, np.random.default_rng(derive_seed(seed, "clock", name)), len(positions))
        return [min(value, 1.0) for value in values] if name == "availability" else values
    if not isinstance(given, Mapping):
        return [_checked(name, given)] * len(positions)
    by_name = {str(client): value for client, value in given.items()}
    _check_names(name, list(by_name), positions)
    if missing := [client for client in positions if client not in by_name]:
        raise UserError(f"clock.{name} has no value for the client {missing[0]!r}.")
    return [_checked(name, by_name[client]) for client in positions]


def _check_names(name: str, clients: Sequence[str], positions: Mapping[str, int]) -> None:
    if unknown := [client for client in clients if client not in positions]:
        raise UserError(
            f"clock.{name} names {unknown[0]!r}, but no client has that name.{suggestion(unknown[0], positions)}"
        )


def _checked(name: str, value: float | None) -> float:
    check_range(f"clock.{name}", value, 0, 1 if name == "availability" else math.inf, exclusive="bytes" in name)
    return float(value or 0)


def _drawn(name: str, text: str, rng: np.random.Generator, count: int) -> list[float]:
    forms = ", ".join(f"{kind}({arguments})" for kind, arguments in ARGUMENTS.items())
    refusal = UserError(f"clock.{name} cannot be {text!r}. A distribution is one of {forms}, with no negative number.")
    if not (match := DISTRIBUTION.fullmatch(str(text))):
        raise refusal
    try:
        kind, numbers = match[1], [float(part) for part in match[2].split(",")]
    except ValueError:
        raise refusal from None
    if len(numbers) != ARGUMENTS[kind].count(",") + 1 or not all(0 <= number < math.inf for number in numbers):
        raise refusal
    if kind == "lognormal":
        values = numbers[0] * rng.lognormal(0, numbers[1], count)
    elif kind == "uniform":
        values = rng.uniform(min(numbers), max(numbers), count)
    else:
        values = numbers[0] * (rng.exponential(1, count) if kind == "exponential" else np.abs(rng.normal(0, 1, count)))
    return list(map(float, values))
