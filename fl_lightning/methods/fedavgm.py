"""FedAvgM: Hsu, Qi and Brown, 2019."""

from dataclasses import dataclass

import torch

from fl_lightning.authoring import Method, Server, check_range
from fl_lightning.methods import roles


@dataclass
class FedAvgM(Method):
    """Applies the mean update with momentum on the server.

    - State: a vector as large as the model, on the server.

    Args:
        beta: The momentum.
        server_lr: The server's learning rate.
    """

    paper = "Hsu et al., arXiv 2019"
    order = roles.OPTIMISING
    roles = (roles.SERVER_OPTIMISER,)

    beta: float = 0.9
    server_lr: float = 1.0

    def __post_init__(self) -> None:
        check_range("fedavgm.beta", self.beta, 0, 1)
        check_range("fedavgm.server_lr", self.server_lr)

    def setup(self, server: Server) -> None:
        self.state["u"] = torch.zeros_like(server.weights())

    def aggregate(self, server: Server) -> None:
        server.update.copy_(self.state["u"].mul_(self.beta).add_(server.update)).mul_(self.server_lr)
