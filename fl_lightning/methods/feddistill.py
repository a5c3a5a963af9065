"""FedDistill: Jeong, Oh, Kim, Park, Bennis and Kim, 2018, with weight averaging, as FedGen's authors run it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning.authoring import CLASSIFIER, Client, Message, Method, Reply, Server, Step, check_range, labels_of


@dataclass
class FedDistill(Method):
    """Clients share their mean logits for each class, and distil from the cohort's mean of them.

    - Extra traffic: a matrix of classes by classes, in each direction.
    - State: one such matrix on the server, and one on each client.
    - Differences: this is the variant of FedGen's authors, which also averages the weights.

    Args:
        gamma: The weight of the distillation loss.
    """

    paper = "Jeong et al., NeurIPS workshop 2018"
    needs = (CLASSIFIER,)

    gamma: float = 1.0

    def __post_init__(self) -> None:
        check_range("feddistill.gamma", self.gamma)

    def broadcast(self, server: Server) -> Message:
        return dict(self.state)

    def prepare(self, client: Client) -> None:
        if not client.state:
            weight = client.head.weight
            client.state.update(sums=weight.new_zeros(len(weight), len(weight)), counts=weight.new_ones(len(weight)))

    def loss(self, client: Client, step: Step) -> Tensor | None:
        labels, sums = labels_of(step.batch), client.state["sums"]
        sums.index_add_(0, labels, step.logits.detach().to(sums))
        client.state["counts"].index_add_(0, labels, sums.new_ones(len(labels)))
        if "logits" not in client.message:
            return None
        target = torch.softmax(client.message["logits"][labels], 1)
        return self.gamma * F.kl_div(F.log_softmax(step.logits, 1), target, reduction="batchmean")

    def reply(self, client: Client) -> Reply:
        return Reply(summed={"logits": client.state["sums"] / client.state["counts"][:, None]})

    def aggregate(self, server: Server) -> None:
        self.state["logits"] = server.summed["logits"] / len(server.visits)
