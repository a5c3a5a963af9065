"""MOON: Li, He and Song, CVPR 2021."""

import logging
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning.authoring import COPY, FEATURES, SHARED_WEIGHTS, Client, Method, Server, Step, check_range

log = logging.getLogger("fl_lightning")


def contrast(features: Tensor, received: Tensor, previous: Tensor, temperature: float) -> Tensor:
    gap = F.cosine_similarity(features, previous) - F.cosine_similarity(features, received)
    return F.softplus(gap / temperature).mean()


@dataclass
class MOON(Method):
    """A contrastive loss draws the features towards the global model's, and away from the client's previous model's.

    - State: each client keeps its previous model.
    - Differences: it contrasts the input of the head; `--projection 256` adds the paper's projection layers, for any
      method. There is no contrastive term the first time that a client trains. If only the head trains, it equals
      FedAvg and warns.

    Args:
        mu: The weight of the contrastive loss.
        temperature: Divides the cosine similarities in that loss.
    """

    paper = "Li et al., CVPR 2021"
    needs = (FEATURES, COPY, SHARED_WEIGHTS)

    mu: float = 1.0
    temperature: float = 0.5

    def __post_init__(self) -> None:
        check_range("moon.mu", self.mu)
        check_range("moon.temperature", self.temperature, exclusive=True)

    def setup(self, server: Server) -> None:
        head = set(server.head.parameters())
        if all(parameter in head for parameter in server.model.parameters() if parameter.requires_grad):
            log.warning("MOON acts on the layers before the head, and has no effect while those are frozen.")

    def prepare(self, client: Client) -> None:
        self._models = [client.frozen_model(), client.frozen_model(**client.state)] if client.state and self.mu else []

    def loss(self, client: Client, step: Step) -> Tensor | None:
        if not self._models:
            return None
        with torch.no_grad():
            received, previous = (model.features(step.batch) for model in self._models)
        return self.mu * contrast(step.features, received, previous, self.temperature)

    def reply(self, client: Client) -> None:
        client.state.update(weights=client.weights(), statistics=client.statistics())
