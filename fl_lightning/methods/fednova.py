"""FedNova: Wang, Liu, Liang, Joshi and Poor, NeurIPS 2020."""

import torch

from fl_lightning.authoring import ONE_OPTIMISER, Client, Method, Reply, Server
from fl_lightning.methods import roles


class FedNova(Method):
    """Normalises each client's update by its number of local steps, so that clients with more steps do not dominate.

    - Extra traffic: one number up.
    - Differences: not all clients need to take part in a round. Under an optimiser other than SGD, each step counts as
      1.
    """

    paper = "Wang et al., NeurIPS 2020"
    needs = (ONE_OPTIMISER,)
    roles = (roles.RESCALES_UPDATES,)

    def reply(self, client: Client) -> Reply:
        steps = torch.tensor(client.effective_steps(), dtype=torch.float64)
        return Reply(individual={"steps": steps}, update_scale=1 / (client.effective_steps(with_pull=True) or 1))

    def aggregate(self, server: Server) -> None:
        server.update.mul_(sum(visit.weight * float(visit.sent["steps"]) for visit in server.visits))
