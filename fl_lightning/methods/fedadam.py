"""FedAdam: Reddi et al., ICLR 2021, in the paper's form: v starts at tau^2, and there is no bias correction."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fl_lightning.authoring import Method, Server, check_range
from fl_lightning.methods import roles


@dataclass
class FedAdam(Method):
    """Runs Adam on the server, with the mean update as its negative gradient.

    As in the paper, the second moment starts at tau², and there is no bias correction.

    - State: two vectors as large as the model, on the server.

    Args:
        server_lr: The server's learning rate.
        beta1: The decay of the first moment.
        beta2: The decay of the second moment.
        tau: Is added to the root of the second moment. A smaller value makes the step more adaptive.
    """

    paper = "Reddi et al., ICLR 2021"
    order = roles.OPTIMISING
    roles = (roles.SERVER_OPTIMISER,)

    server_lr: float = 0.01
    beta1: float = 0.9
    beta2: float = 0.99
    tau: float = 1e-3

    def __post_init__(self) -> None:
        check_range(f"{self.name}.server_lr", self.server_lr)
        check_range(f"{self.name}.beta1", self.beta1, 0, 1)
        check_range(f"{self.name}.beta2", self.beta2, 0, 1)
        check_range(f"{self.name}.tau", self.tau, exclusive=True)

    def setup(self, server: Server) -> None:
        weights = server.weights()
        self.state.update(u=torch.zeros_like(weights), v=torch.full_like(weights, self.tau**2))

    def _change_in_v(self, v: Tensor, square: Tensor) -> Tensor:
        return square - v

    def aggregate(self, server: Server) -> None:
        u, v = self.state["u"], self.state["v"]
        u.lerp_(server.update, 1 - self.beta1)
        v.add_(self._change_in_v(v, server.update.square()), alpha=1 - self.beta2)
        server.update.copy_(self.server_lr * u / (v.sqrt() + self.tau))
