"""q-FFL's q-FedAvg: Li, Sanjabi, Beirami and Smith, ICLR 2020."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fl_lightning.authoring import Client, Display, Method, Reply, Server, Upload, UserError, check_range, uses
from fl_lightning.methods import roles


@dataclass
class QFedAvg(Method):
    """Weights each update by a power of the global model's loss on the client's data, to make the result fairer.

    With many local steps it learns slowly.

    - Extra traffic: one number up.
    - Differences: cohorts are drawn uniformly, not by size.

    Args:
        q: The power. With 0, the result is the unweighted mean.
    """

    paper = "Li et al., ICLR 2020"
    display = Display(name="q-FedAvg")
    weighting = "uniform"
    roles = (roles.RESCALES_UPDATES,)

    q: float = 1.0

    def __post_init__(self) -> None:
        check_range("qfedavg.q", self.q)

    def conflict_with(self, other: Method) -> str | None:
        return "QFedAvg sets the clients' weights itself" if uses(other, "weigh") else None

    def prepare(self, client: Client) -> None:
        loss = client.task_loss()
        if loss is None or loss < 0:
            raise UserError(f"QFedAvg needs a loss that is not negative, and training_step gave {loss}.")
        self._loss = loss + 1e-10

    def reply(self, client: Client) -> Reply:
        return Reply(individual={"loss": torch.tensor(self._loss, dtype=torch.float64)})

    def combine_uploads(self, server: Server, uploads: list[Upload]) -> Tensor:
        losses = torch.stack([visit.sent["loss"] for visit in server.visits]).cpu()
        updates = [upload.change.update for upload in uploads if upload.change]
        squares = torch.stack([update.double().square().sum() for update in updates])
        # The paper's fraction, with L = 1 / lr, reduced by L and by the largest loss to the power of q.
        powers = (losses / losses.max()) ** self.q
        shares = powers / (powers * (1 + self.q * squares / (losses * (server.lr or 1)))).sum()
        return sum((float(share) * update for share, update in zip(shares, updates, strict=True)), torch.zeros(()))
