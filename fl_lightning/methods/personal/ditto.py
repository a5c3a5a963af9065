"""Ditto: Li, Hu, Beirami and Smith, ICML 2021."""

from dataclasses import dataclass

from fl_lightning.authoring import SHARED_WEIGHTS, Client, Method, Reply, Server, check_range
from fl_lightning.methods import roles
from fl_lightning.methods.fedprox import FedProx


@dataclass
class Ditto(Method):
    """Besides the global model w, each client trains a personal model v on its loss plus (lam / 2) * ‖v - w‖².

    The personal model starts from the initial weights, trains before the global one on the same batches, and is the one
    that the client is scored with. Other methods in the stack do not act on it. A client that was never sampled has the
    global model.

    - State: each client keeps its personal model.

    Args:
        lam: The strength of the pull towards the global model.
    """

    paper = "Li et al., ICML 2021"
    needs = (SHARED_WEIGHTS,)
    order = roles.OWN_MODEL
    suits_privacy = True  # v never leaves the client, and has no part in its update

    lam: float = 0.1

    def __post_init__(self) -> None:
        check_range("ditto.lam", self.lam)

    def start(self, server: Server) -> None:
        server.survey()

    def survey(self, client: Client) -> Reply:
        client.state["first"] = client.snapshot()  # v starts from there, however late its client is first sampled
        return Reply()

    def prepare(self, client: Client) -> None:
        received = client.snapshot()
        client.load(client.state.pop("first", None) or client.state["own"])
        client.train(methods=[FedProx(self.lam)] if self.lam else [])
        client.state["own"] = client.snapshot()
        client.load(received)

    def personalise(self, client: Client) -> None:
        if "own" in client.state:
            client.load(client.state["own"])
