"""SCAFFOLD: Karimireddy, Kale, Mohri, Reddi, Stich and Suresh, ICML 2020 (option II, weighted by client size)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fl_lightning.authoring import Client, Display, Message, Method, Reply, Server, check_range
from fl_lightning.methods import roles


def move_control_variate(client: Client, change: Tensor) -> Reply:
    """c_i moves by as much of the change as the server hears of, so that c stays the mean of all c_i."""
    sent, size = client.compress(change)
    if sent is not change and sent.any():
        # At the length that comes nearest. The noise of a coarse quantiser would else grow from round to round.
        sent *= sent.double().dot(change.double()) / sent.double().square().sum()
    client.state["c"] = sent + client.state.get("c", 0)
    return Reply(summed={"c_change": sent * client.share}, compressed={"c_change": size})


@dataclass
class Scaffold(Method):
    """SCAFFOLD adds the server's control variate minus the client's to each local gradient.

    - Extra traffic: a vector as large as the model, in each direction. A compressor also compresses the one that goes
      up, without error feedback, and the client's control variate moves by what was sent.
    - State: one such vector on the server, and one on each client.
    - Differences: this is the paper's option II, with the clients weighted as in the mean. It allows for momentum, and
      under an optimiser other than SGD it uses the mean gradient.

    Args:
        server_lr: Multiplies the mean update.
    """

    paper = "Karimireddy et al., ICML 2020"
    only_adds_to_gradients = True
    display = Display(name="SCAFFOLD")
    roles = (roles.CORRECTS_DRIFT,)
    commutes_with = ("fednova",)  # both only scale the update

    server_lr: float = 1.0

    def __post_init__(self) -> None:
        check_range("scaffold.server_lr", self.server_lr)

    def setup(self, server: Server) -> None:
        self.state["c"] = torch.zeros_like(server.weights())

    def broadcast(self, server: Server) -> Message:
        return {"c": self.state["c"]}

    def prepare(self, client: Client) -> None:
        self._correction = client.message["c"] - client.state.get("c", 0)
        client.track_gradients()

    def adjust_gradients(self, client: Client) -> None:
        client.add_to_gradients(self._correction)

    def reply(self, client: Client) -> Reply:
        return move_control_variate(client, client.mean_gradient() - client.message["c"])

    def aggregate(self, server: Server) -> None:
        self.state["c"] += server.summed["c_change"]
        if self.server_lr != 1:
            server.update.mul_(self.server_lr)
