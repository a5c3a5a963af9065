"""FedProx: Li, Sahu, Zaheer, Sanjabi, Talwalkar and Smith, MLSys 2020."""

from dataclasses import dataclass

from fl_lightning.authoring import SHARED_WEIGHTS, Client, Method, check_range


@dataclass
class FedProx(Method):
    """Clients minimise their loss plus (mu / 2) * ‖w - x‖², where x is the global model that they received.

    - Differences: it does not simulate stragglers. For unequal work, give the trainer's `local_steps` as a function.

    Args:
        mu: The strength of the proximal term.
    """

    paper = "Li et al., MLSys 2020"
    only_adds_to_gradients = True
    needs = (SHARED_WEIGHTS,)
    commutes_with = ("feddc", "feddyn", "scaffold")  # all only add to the gradients

    mu: float = 0.01

    def __post_init__(self) -> None:
        check_range("fedprox.mu", self.mu)

    def adjust_gradients(self, client: Client) -> None:
        client.pull_to_start(self.mu)
