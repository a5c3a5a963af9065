"""FedAsync: Xie, Koyejo and Gupta, 2019."""

from dataclasses import dataclass

from fl_lightning.authoring import Change, Server, Upload, check_count, check_range
from fl_lightning.methods.fedbuff import Asynchronous, weighted_sum


@dataclass
class FedAsync(Asynchronous):
    """Each client's model is mixed in as it arrives, with the share `alpha` * s(its staleness a).

    Args:
        alpha: The share of a model that is not stale.
        power: s is (a + 1) ** -power; with 0, staleness does not count.
        hinge: If given, s is 1 up to this staleness, and from there 1 / (power * (a - hinge) + 1).
    """

    paper = "Xie et al., OPT 2020"

    alpha: float = 0.8
    power: float = 0.5
    hinge: int | None = None

    def __post_init__(self) -> None:
        check_range("fedasync.alpha", self.alpha, 0, 1, exclusive=True)
        check_range("fedasync.power", self.power)
        check_count("fedasync.hinge", self.hinge or 0, 0)

    @property
    def uploads_per_step(self) -> int:
        return 1

    def _discount(self, staleness: int) -> float:
        if self.hinge is None:
            return float((staleness + 1) ** -self.power)
        return 1 / (self.power * max(staleness - self.hinge, 0) + 1)

    def combine_uploads(self, server: Server, uploads: list[Upload]) -> Change:
        return weighted_sum(uploads, [self.alpha * self._discount(uploads[0].staleness)], mixes_models=True)
