"""FedRep: Collins, Hassani, Mokhtari and Shakkottai, ICML 2021."""

from dataclasses import dataclass

from torch import nn

from fl_lightning.authoring import SHARED_WEIGHTS, Client, UserError, check_count
from fl_lightning.methods import roles
from fl_lightning.methods.personal.fedper import FedPer


@dataclass
class FedRep(FedPer):
    """As FedPer, but a client first trains its head alone, and then the shared backbone alone.

    Other methods in the stack act only on the second phase.

    Args:
        head_epochs: The epochs of the first phase. The second is the run's usual local training.
    """

    paper = "Collins et al., ICML 2021"
    needs = (SHARED_WEIGHTS,)
    order = roles.BEFORE_CLIENT_RULES

    head_epochs: int = 10

    def __post_init__(self) -> None:
        check_count("fedrep.head_epochs", self.head_epochs, 0)

    def keep_local(self, model: nn.Module, head: nn.Module | None) -> list[str]:
        self._head = super().keep_local(model, head)
        if not self._head:
            raise UserError("FedRep trains the head first, so fedrep.layers cannot be empty.")
        return self._head

    def prepare(self, client: Client) -> None:
        client.train(self.head_epochs, only=self._head)
        client.freeze(self._head)
