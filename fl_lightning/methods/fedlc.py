"""FedLC: Zhang, Li, Li, Xu, Wu, Ding and Wu, ICML 2022."""

from dataclasses import dataclass

from torch import Tensor

from fl_lightning.authoring import CLASSIFIER, Client, Method, check_range, uses
from fl_lightning.methods import roles
from fl_lightning.methods.fedcl import FedCL

FEWEST = 1e-8  # stands for the count of a class that a client lacks


def offsets(counts: Tensor, tau: float) -> Tensor:
    """Less their smallest, which the softmax does not see, so that equal counts change no bit."""
    values = tau * counts.double().clamp(min=FEWEST) ** -0.25
    return values - values.min()


@dataclass
class FedLC(Method):
    """In local training, subtracts tau * n^(-1/4) from each class's logit, where the client has n samples of the class.

    - Differences: the calibrated logits go into the module's loss, whatever that is. A class that the client lacks
      counts as 1e-8 samples.

    Args:
        tau: The strength of the calibration.
    """

    paper = "Zhang et al., ICML 2022"
    needs = (CLASSIFIER,)
    order = roles.CALIBRATING
    suits_privacy = True

    tau: float = 1.0

    def __post_init__(self) -> None:
        check_range("fedlc.tau", self.tau)

    def conflict_with(self, other: Method) -> str | None:
        distils = uses(other, "loss") and CLASSIFIER in other.needs and not isinstance(other, FedCL)
        return f"{type(other).__name__} would distil from logits that FedLC has shifted" if distils else None

    def prepare(self, client: Client) -> None:
        shift = offsets(client.label_counts(), self.tau).to(client.head.weight)
        self._hook = client.head.register_forward_hook(lambda _, __, logits: logits - shift.to(logits.dtype))

    def reply(self, client: Client) -> None:
        self._hook.remove()  # before other methods measure the trained model
