"""FedEGG: Zhai, Gao, Zou, Ye, Chen, Ma and Jiang, "Federated Learning with Explicit Global Guidance"."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch.utils.data import Dataset

from fl_callbacks._helpers.errors import UserError, check_count, check_range
from fl_callbacks.maths.guidance import Guide, log_similarity, threshold
from fl_lightning.core.client import Client
from fl_lightning.core.messages import Reply
from fl_lightning.core.method import FEATURES, Method
from fl_lightning.core.server import Server
from fl_lightning.core.shard import Shard
from fl_lightning.methods import roles
from fl_lightning.methods.figures import draw_gate


@dataclass
class FedEGG(Method):
    """After aggregation, the server trains the model on a guiding task while log2(client loss / guiding loss) < tau.

    Args:
        dataset: The guiding data, in the clients' format, with labels of its own. Only rank 0 reads it.
        tau: The threshold. By default `rho` * the clients' mean log2 cosine to the guiding features + `iota`.
        beta: The weight of the past in the running mean of the clients' loss.
        epochs: Passes over the guiding data in a guided round, unless `steps` gives a number of batches.
        offline: Guide once before round 1 and never again.
    """

    paper = "Zhai et al., Federated Learning with Explicit Global Guidance"
    needs = (FEATURES,)
    order = roles.GUIDING

    dataset: Dataset[Any] | None
    _: KW_ONLY
    tau: float | None = None
    rho: float = 2.0
    iota: float = -0.5
    beta: float = 0.9
    epochs: int = 1
    steps: int | None = None
    batch_size: int = 64
    offline: bool = False

    def __post_init__(self) -> None:
        if self.dataset is not None and not len(Shard.of(self.dataset, "The guiding data")):
            raise UserError("The guiding data is empty.")
        if self.tau is not None and math.isnan(self.tau):
            raise UserError("fedegg.tau must be a number, not NaN.")
        check_range("fedegg.rho", self.rho, -math.inf)
        check_range("fedegg.iota", self.iota, -math.inf)
        check_range("fedegg.beta", self.beta, 0, 1)
        check_count("fedegg.epochs", self.epochs, 0)
        check_count("fedegg.steps", self.steps or 0, 0)
        check_count("fedegg.batch_size", self.batch_size)

    def setup(self, server: Server) -> None:
        if {p for p in server.model.parameters() if p.requires_grad} <= set(server.head.parameters()):
            raise UserError(
                "FedEGG guides the layers before the head, and this model trains none. Unfreeze the backbone."
            )
        labels = Shard.of(self.dataset, "The guiding data").labels()
        self.state["guide"] = Guide(
            server.probe, server.batches(self.dataset, self.batch_size), labels, server.autocast
        )

    def start(self, server: Server) -> None:
        guide = self.state["guide"]
        if self.offline:
            guide.train(server.lr, self.epochs, self.steps)
            return
        guide.measure()
        guide.gate.tau = self.tau
        if self.tau is None:
            visits = server.survey({"feature": guide.mean_feature()}).visits
            guide.gate.tau = threshold([float(visit.sent["log_similarity"]) for visit in visits], self.rho, self.iota)

    def survey(self, client: Client) -> Reply:
        total = torch.stack([features.double().sum(0) for features, _ in client.features()]).sum(0)
        value = log_similarity(total / client.samples, client.message["feature"])
        return Reply(individual={"log_similarity": torch.tensor(value, dtype=torch.float64)})

    def refine(self, server: Server) -> None:
        if not self.offline:
            loss = math.fsum(visit.loss for visit in server.visits) / len(server.visits)
            if math.isnan(loss):
                raise UserError("FedEGG's gate needs the clients' loss, and a client's training_step gave none.")
            for name, value in (
                self.state["guide"].consider(loss, self.beta, server.lr, self.epochs, self.steps).items()
            ):
                server.log(name, value)

    def finish(self, server: Server) -> None:
        if server.folder and server.round and not self.offline:
            draw_gate(server.folder / "figures" / "fedegg_gate.png", server.history)
