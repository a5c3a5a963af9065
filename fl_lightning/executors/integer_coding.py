"""Terms as integers at steps that are fixed beforehand, since masks cancel only if all clients use the same.

| Coding | For | Step |
|---|---|---|
| narrow | float32 and below | 2^-40 |
| wide | the model's statistics, metrics, and integers | 2^-50 |
| precise | a method's sums in float64 | 2^-130 |
| gram | the upper triangle of a `Gram`'s product | 2^-30, which is exact |

The first word of a value counts modulo 2^64, and each further one holds 40 more bits.
"""

import math

import torch
from torch import Tensor

from fl_lightning.core.masked import WORDS, Coding

NARROW_SCALE = 2.0**40
HIGH_SCALE, LOW_BITS = 2.0**10, 40
LOW_SCALE = 2.0**LOW_BITS
GRAM_SCALE = 2.0**15  # of the rows, so that of their product is its square
FIRST_SCALE: dict[Coding, float] = {
    "narrow": NARROW_SCALE,
    "wide": HIGH_SCALE,
    "precise": HIGH_SCALE,
    "gram": GRAM_SCALE**2,
}


def count_values(coding: Coding, shape: list[int]) -> int:
    return shape[0] * (shape[0] + 1) // 2 if coding == "gram" else math.prod(shape)


def encoded(value: Tensor, factor: float, coding: Coding, terms: int) -> Tensor | None:
    """None if the value is not finite, or so large that a sum of so many terms might overflow."""
    flat = value.detach()[_upper_triangle(len(value), value.device)] if coding == "gram" else value.detach().flatten()
    rest = (flat.float() if coding == "narrow" else flat.double()) * (factor * FIRST_SCALE[coding])
    if len(rest) and not float(rest.abs().max()) * terms < 2.0**62:
        return None
    words = [rest.long()]
    while len(words) < WORDS[coding]:
        rest = (rest - rest.trunc()) * LOW_SCALE
        words.append(rest.long())
    return torch.stack(words).cpu()


def carry(words: Tensor) -> None:
    """In place, so that a number has one spelling. Otherwise the words' sums would tell more than the number's."""
    for position in reversed(range(1, len(words))):
        words[position - 1] += words[position] >> LOW_BITS
        words[position] &= (1 << LOW_BITS) - 1


def decoded(words: Tensor, coding: Coding, shape: list[int]) -> Tensor:
    carry(words := words.clone())
    if coding == "narrow":
        return (words[0].float() / NARROW_SCALE).view(shape)
    values = words[0].double()
    for position in range(1, len(words)):
        values += words[position].double() / LOW_SCALE**position
    values /= FIRST_SCALE[coding]
    if coding != "gram":
        return values.view(shape)
    matrix, upper = values.new_zeros(shape), _upper_triangle(shape[0], values.device)
    matrix[upper] = matrix.T[upper] = values
    return matrix


def _upper_triangle(size: int, device: torch.device) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool, device=device).triu_()
