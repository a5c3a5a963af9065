"""FedDC: Gao, Fu, Li, Chen, Xu and Xu, CVPR 2022, as in the authors' code."""

from dataclasses import replace

import torch

from fl_lightning.authoring import Client, Message, Reply, Server
from fl_lightning.methods.feddyn import FedDyn
from fl_lightning.methods.scaffold import move_control_variate


class FedDC(FedDyn):
    """FedDyn with control variates like SCAFFOLD's.

    - Extra traffic: a vector as large as the model, in each direction. It is compressed as SCAFFOLD's is.
    - State: two such vectors on the server, and two on each client.
    - Differences: those of FedDyn. The control variates use each client's actual steps and learning rate.
    """

    paper = "Gao et al., CVPR 2022"

    def setup(self, server: Server) -> None:
        super().setup(server)
        self.state["c"] = torch.zeros_like(server.weights())

    def broadcast(self, server: Server) -> Message:
        return {"c": self.state["c"]}

    def prepare(self, client: Client) -> None:
        super().prepare(client)
        self._correction += client.message["c"] / self._relative_size - client.state.get("c", 0)
        client.track_gradients()

    def reply(self, client: Client) -> Reply:
        change = client.mean_gradient() - client.message["c"] / self._relative_size
        reply, control = super().reply(client), move_control_variate(client, change)
        return replace(reply, summed=reply.summed | control.summed, compressed=control.compressed)

    def aggregate(self, server: Server) -> None:
        self.state["c"] += server.summed["c_change"]
        super().aggregate(server)
