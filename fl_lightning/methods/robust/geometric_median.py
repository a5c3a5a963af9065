"""The geometric median, as in RFA: Pillutla, Kakade and Harchaoui, 2022."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fl_lightning.authoring import check_count, check_range
from fl_lightning.methods.robust.rule import Rule, by_coordinate, median

SETTLED = 1e-6  # the mean of the unit vectors to the updates, which is zero at the median


@dataclass
class GeometricMedian(Rule):
    """Takes the point with the least summed distance to the updates, by Weiszfeld's algorithm.

    The search starts from the median of each coordinate. Buffers do not count in the distances, and get their median.
    What Median says of all robust rules applies.

    Args:
        faulty: The most faulty clients that one cohort may hold. It only serves to refuse a cohort of fewer than 2 *
            faulty + 1 clients.
        passes: The most iterations. They end sooner once the point stops moving.
        nu: An update within this distance counts as lying at the point.
    """

    paper = "Pillutla et al., IEEE Transactions on Signal Processing 2022"

    faulty: int = 0
    passes: int = 200
    nu: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("geometricmedian.passes", self.passes)
        check_range("geometricmedian.nu", self.nu, exclusive=True)

    def _of_updates(self, updates: list[Tensor], faulty: int) -> Tensor:
        point = by_coordinate(median, updates).double()  # from the mean, a few passes would not escape a huge update
        for _ in range(self.passes):
            distances = torch.stack([(update - point).norm() for update in updates])
            weights = torch.where(distances > self.nu, 1 / distances, 0)
            pull = torch.zeros_like(point)
            for update, weight in zip(updates, weights.tolist(), strict=True):
                pull.add_(update - point, alpha=weight)
            # Each update at the point holds it with a force of 1 (Vardi and Zhang, 2000).
            force = float(pull.norm()) - int((weights == 0).sum())
            if force <= SETTLED * len(updates):
                break
            point += pull * (force / pull.norm() / weights.sum())
        return point.to(updates[0].dtype)
