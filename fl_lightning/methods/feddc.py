"""FedDC: Gao, Fu, Li, Chen, Xu and Xu, CVPR 2022, as in the authors' code."""

import torch

from fl_lightning.authoring import Client, Message, Reply, Server
from fl_lightning.methods.feddyn import FedDyn


class FedDC(FedDyn):
    """FedDyn with control variates like SCAFFOLD's."""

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
        client.state["c"] = change + client.state.get("c", 0)
        reply = super().reply(client)
        reply.summed["c_change"] = change * client.share
        return reply

    def aggregate(self, server: Server) -> None:
        self.state["c"] += server.summed["c_change"]
        super().aggregate(server)
