"""FedNTD: Lee, Jeong, Shin, Bae and Yun, NeurIPS 2022."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning.authoring import CLASSIFIER, COPY, SHARED_WEIGHTS, Client, Method, Step, check_range, labels_of


def not_true_divergence(logits: Tensor, teacher: Tensor, labels: Tensor, temperature: float) -> Tensor:
    others = torch.arange(logits.shape[1] - 1, device=labels.device).expand(len(labels), -1)
    others = others + (others >= labels[:, None])
    local, target = (F.log_softmax(side.gather(1, others) / temperature, 1) for side in (logits, teacher))
    return temperature**2 * F.kl_div(local, target, reduction="batchmean", log_target=True)


@dataclass
class FedNTD(Method):
    """Distils the global model's predictions for all classes but the true one, so that clients do not forget them.

    - Differences: the teacher runs in eval mode.

    Args:
        beta: The weight of the distillation loss.
        temperature: Divides both models' logits in that loss.
    """

    paper = "Lee et al., NeurIPS 2022"
    needs = (CLASSIFIER, COPY, SHARED_WEIGHTS)

    beta: float = 1.0
    temperature: float = 1.0

    def __post_init__(self) -> None:
        check_range("fedntd.beta", self.beta)
        check_range("fedntd.temperature", self.temperature, exclusive=True)

    def prepare(self, client: Client) -> None:
        self._teacher = client.frozen_model()

    def loss(self, client: Client, step: Step) -> Tensor:
        with torch.no_grad():
            teacher = self._teacher.activity(step.batch).logits
        return self.beta * not_true_divergence(step.logits, teacher, labels_of(step.batch), self.temperature)
