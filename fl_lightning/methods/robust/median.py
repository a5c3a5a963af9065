"""The median of each coordinate: Yin, Chen, Ramchandran and Bartlett, ICML 2018."""

from dataclasses import dataclass

from torch import Tensor

from fl_lightning.methods.robust.rule import Rule, by_coordinate, median


@dataclass
class Median(Rule):
    """Takes the median of each coordinate of the updates, in place of their mean.

    As under every robust rule, the server holds all updates of the cohort in memory. A client that returns NaN is left
    out, and counts as one of the faulty. If too few clients answer, the round changes nothing, and the column
    `median/skipped` is 1. What clients send to other methods is not protected.

    Args:
        faulty: The most faulty clients that one cohort may hold. It only serves to refuse a cohort of fewer than 2 *
            faulty + 1 clients.
    """

    paper = "Yin et al., ICML 2018"

    faulty: int = 0

    def _of_updates(self, updates: list[Tensor], faulty: int) -> Tensor:
        return by_coordinate(median, updates)
