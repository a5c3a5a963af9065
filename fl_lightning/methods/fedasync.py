"""FedAsync: Xie, Koyejo and Gupta, 2019."""

from dataclasses import dataclass

from fl_lightning.authoring import Change, Server, Upload, check_count, check_range
from fl_lightning.methods.fedbuff import Asynchronous, weighted_sum


@dataclass
class FedAsync(Asynchronous):
    """Mixes each client's model into the global model as it arrives, with a weight that falls with its staleness.

    Rounds and staleness are as in FedBuff, with one upload in a round.

    - Differences: staleness comes from the trainer's `clock`. For the paper's proximal term, stack it with FedProx.

    Args:
        alpha: The weight of a model that is not stale.
        power: A staleness of a multiplies the weight by (a + 1)^(-power). With 0, staleness has no effect.
        hinge: If given, the factor is instead 1 up to this staleness, and then 1 / (power * (a - hinge) + 1).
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
