"""FedDyn: Acar, Zhao, Matas, Mattina, Whatmough and Saligrama, ICLR 2021."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fl_lightning.authoring import Client, Method, Reply, Server, check_range
from fl_lightning.methods import roles


@dataclass
class FedDyn(Method):
    """Adds a proximal term whose centre moves with the sum of the client's past updates, until the local optima agree.

    - State: a vector as large as the model on the server, and one on each client. Both add the update as it was sent,
      after any compression.
    - Differences: the model that is broadcast is the one that is evaluated. `gradient_clip_val` clips only the gradient
      of the module's loss, and is off by default.

    Args:
        alpha: The strength of the proximal term. Under `weighting="size"`, it is divided by the client's size relative
            to the mean size.
    """

    paper = "Acar et al., ICLR 2021"
    only_adds_to_gradients = True
    roles = (roles.CORRECTS_DRIFT, roles.RESCALES_UPDATES)
    weighting = "uniform"  # sizes enter through each client's alpha

    alpha: float = 0.01

    def __post_init__(self) -> None:
        check_range(f"{self.name}.alpha", self.alpha)

    def setup(self, server: Server) -> None:
        self.state["H"] = torch.zeros_like(server.weights())

    def prepare(self, client: Client) -> None:
        self._relative_size = client.share * client.population
        self._alpha = self.alpha / self._relative_size
        self._correction: Tensor = self._alpha * client.state.setdefault("h", torch.zeros_like(client.update))

    def adjust_gradients(self, client: Client) -> None:
        client.pull_to_start(self._alpha)
        client.add_to_gradients(self._correction)

    def reply(self, client: Client) -> Reply:
        with client.as_sent():  # H must stay the mean of all h_i, and the server knows only what was sent
            update = client.update.clone()
        client.state["h"] += update
        # Summed apart from the mean, whose weights another method may change.
        return Reply(summed={"update": update}, from_model=("update",))

    def aggregate(self, server: Server) -> None:
        self.state["H"] += server.summed["update"] / len(server.clients)
        server.update.add_(self.state["H"])
