"""What travels under secure aggregation, beside or in place of the unmasked messages."""

from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

LEAST_COHORT = 3  # of two clients, each could take its own part off the sum, and so read the other's
METRICS, CHECK = "the metrics", "the masks' check"  # owners of totals, which no method's name can be
Coding = Literal["narrow", "wide", "precise", "gram"]  # how a value becomes integers
WORDS: dict[Coding, int] = {"narrow": 1, "wide": 2, "precise": 4, "gram": 1}  # of 8 bytes, for each value


@dataclass(frozen=True)
class Masking:
    """What a client must know of the others to mask its upload. All jobs that go out together hold the same."""

    attempt: str  # random, so that no mask is used twice
    cohort: list[int]
    total_weight: float  # of the cohort. A client checks its aggregation weight against it


@dataclass
class MaskedTerm:
    """A client's term of one sum. Alone, its words are uniformly random."""

    owner: str
    name: str
    coding: Coding
    shape: list[int]
    words: Tensor | None = field(repr=False)  # int64, a row for each word of a value; None once they are in the sum
