"""The trimmed mean of each coordinate: Yin, Chen, Ramchandran and Bartlett, ICML 2018."""

from torch import Tensor

from fl_lightning.methods.robust.rule import Rule, by_coordinate, trimmed_mean


class TrimmedMean(Rule):
    """Takes the mean of each coordinate of the updates, without its `faulty` highest and `faulty` lowest values.

    Buffers get the trimmed mean too. What Median says of all robust rules applies.
    """

    paper = "Yin et al., ICML 2018"

    def _of_updates(self, updates: list[Tensor], faulty: int) -> Tensor:
        return by_coordinate(lambda rows: trimmed_mean(rows, faulty), updates)

    def _of_buffers(self, rows: Tensor, faulty: int) -> Tensor:
        return trimmed_mean(rows, faulty)
