"""Epsilon from the noise and back, by the privacy loss distributions of Google's dp-accounting."""

import math
from functools import lru_cache
from typing import Any

from scipy.optimize import brentq

from fl_lightning.authoring import UserError

LEAST_NOISE, MOST_NOISE = 0.01, 1e6  # below the one, epsilon is in the thousands, and counts as infinite


def library() -> Any:
    try:
        import dp_accounting
    except ModuleNotFoundError as error:
        raise UserError('Privacy needs dp-accounting: pip install "fl-lightning[privacy]"') from error
    return dp_accounting


@lru_cache(8)
def _one_round(noise: float, rate: float, interval: float) -> Any:
    distributions = library().pld.privacy_loss_distribution
    return distributions.from_gaussian_mechanism(noise, sampling_prob=rate, value_discretization_interval=interval)


def _interval(noise: float, rate: float, rounds: int) -> float:
    """About 5e-4 of epsilon, as a Gaussian estimates that. Losses are rounded up to it, so any interval is sound."""
    sampled = rate * math.sqrt(math.expm1(min(noise**-2, 500)))
    shift = math.sqrt(rounds) * min(1 / noise, sampled)
    estimate, long_run = shift**2 / 2 + 4 * shift, math.sqrt(max(1, rounds / 50))  # the rounding adds up over rounds
    return max(5e-4 * estimate / long_run, 1e-5, 1e-4 / noise**2)


@lru_cache(4096)
def epsilon_of(noise: float, rate: float, rounds: int, delta: float) -> float:
    """After so many Gaussian releases with this noise multiplier, each on a Poisson sample at this rate."""
    if not rounds:
        return 0.0
    if noise < LEAST_NOISE:
        return math.inf
    interval = 2.0 ** math.floor(math.log2(_interval(noise, rate, rounds)))  # few values, so that the cache serves
    return float(_one_round(noise, rate, interval).self_compose(rounds).get_epsilon_for_delta(delta))


def noise_for(epsilon: float, rate: float, rounds: int, delta: float) -> float:
    """The least noise multiplier that keeps within epsilon, to 0.1%."""
    high = single_release_noise(epsilon, delta) * math.sqrt(max(rounds, 1)) * 1.01  # enough without any sampling
    while epsilon_of(high, rate, rounds, delta) > epsilon:
        if (high := 2 * high) > MOST_NOISE:
            raise UserError(f"epsilon={epsilon:g} is too small to account for. Raise it, or train for fewer rounds.")
    low = high / 2
    while low > LEAST_NOISE and epsilon_of(low, rate, rounds, delta) <= epsilon:
        low, high = low / 2, low
    if low <= LEAST_NOISE:
        return high
    found = brentq(lambda noise: epsilon_of(noise, rate, rounds, delta) - epsilon, low, high, rtol=2e-4)
    while epsilon_of(found, rate, rounds, delta) > epsilon:
        found *= 1.0004
    return float(found)


def single_release_noise(epsilon: float, delta: float) -> float:
    return float(library().get_sigma_gaussian(epsilon, delta))
