"""FedDisco: Ye, Xu, Wang, Xu, Chen and Wang, ICML 2023."""

from dataclasses import dataclass

import torch

from fl_lightning.authoring import FEATURES, Client, Method, Reply, Server, check_range


@dataclass
class FedDisco(Method):
    """Weights a client by max(0, n - a * d + b), which lowers the weight of clients with skewed labels.

    Here n is the client's usual weight in the cohort, and d is its share of the cohort's discrepancy: the KL divergence
    of a client's labels from the uniform distribution.

    - Extra traffic: one number up, once.
    - State: that number for each client, on the server.
    - Differences: if all weights are 0, the usual weights are used.

    Args:
        a: The strength of the penalty for discrepancy.
        b: An offset that is added to every weight.
    """

    paper = "Ye et al., ICML 2023"
    needs = (FEATURES,)  # the head's width is the number of classes

    a: float = 0.5
    b: float = 0.1

    def __post_init__(self) -> None:
        check_range("feddisco.a", self.a)
        check_range("feddisco.b", self.b)

    def start(self, server: Server) -> None:
        self.state["discrepancy"] = {visit.client: float(visit.sent["discrepancy"]) for visit in server.survey().visits}

    def survey(self, client: Client) -> Reply:
        shares = client.label_counts().double() / client.samples
        return Reply(individual={"discrepancy": torch.xlogy(shares, len(shares) * shares).sum().clamp(min=0)})

    def weigh(self, server: Server, weights: dict[int, float]) -> dict[int, float]:
        discrepancy = self.state["discrepancy"]
        total = sum(discrepancy[client] for client in weights) or 1.0
        shares = server.base_weights(weights)
        adjusted = {c: max(0.0, shares[c] - self.a * discrepancy[c] / total + self.b) for c in weights}
        return adjusted if any(adjusted.values()) else shares
