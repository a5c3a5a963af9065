"""FedProx: Li, Sahu, Zaheer, Sanjabi, Talwalkar and Smith, MLSys 2020."""

from dataclasses import dataclass

from fl_lightning.authoring import SHARED_WEIGHTS, Client, Method, check_range


@dataclass
class FedProx(Method):
    """Clients minimise their loss plus (mu / 2) * ||w - x||^2, where x is the model they received."""

    paper = "Li et al., MLSys 2020"
    only_adds_to_gradients = True
    needs = (SHARED_WEIGHTS,)
    commutes_with = ("feddc", "feddyn", "scaffold")  # all only add to the gradients

    mu: float = 0.01

    def __post_init__(self) -> None:
        check_range("fedprox.mu", self.mu)

    def adjust_gradients(self, client: Client) -> None:
        client.pull_to_start(self.mu)
