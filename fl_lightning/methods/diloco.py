"""DiLoCo: Douillard et al., 2023."""

from dataclasses import dataclass, replace

import torch

from fl_lightning.authoring import Method, Plan, Server, UserError, check_range
from fl_lightning.methods import roles


@dataclass
class DiLoCo(Method):
    """Clients keep their optimisers from round to round, and the server takes a Nesterov step on the mean update.

    It sets `local_state="keep"`, so with DP all clients must train in every round. In the paper, clients take 500 steps
    of AdamW in a round.

    - State: a vector as large as the model on the server, and each client's optimisers and schedulers.

    Args:
        outer_lr: The server's learning rate.
        momentum: The server's Nesterov momentum.
    """

    paper = "Douillard et al., arXiv 2023"
    order = roles.OPTIMISING
    roles = (roles.SERVER_OPTIMISER,)

    outer_lr: float = 0.7
    momentum: float = 0.9

    def __post_init__(self) -> None:
        check_range("diloco.outer_lr", self.outer_lr)
        check_range("diloco.momentum", self.momentum, 0, 1)

    def arrange(self, plan: Plan) -> Plan:
        if plan.local_state == "reset":
            raise UserError('Under DiLoCo the clients keep their optimisers. Leave out local_state="reset".')
        return replace(plan, local_state="keep")

    def setup(self, server: Server) -> None:
        self.state["velocity"] = torch.zeros_like(server.weights())

    def aggregate(self, server: Server) -> None:
        velocity = self.state["velocity"].mul_(self.momentum).add_(server.update)
        server.update.add_(velocity, alpha=self.momentum).mul_(self.outer_lr)
