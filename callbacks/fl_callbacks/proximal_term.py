"""The proximal penalty (mu / 2) * ||w - w0||^2 of FedProx (Li et al., 2020)."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from fl_callbacks.maths.gradients import add_proximal_gradient
from fl_common.errors import check_range


class ProximalTerm(Callback):
    """Adds FedProx's term mu * (w - w0) to the gradients, where w0 holds the weights at the start of training.

    Args:
        mu: The strength of the term.
    """

    federated_counterpart = "fl_lightning.methods.FedProx"

    def __init__(self, mu: float = 0.01) -> None:
        check_range("mu", mu)
        self.mu = mu
        self._anchors: dict[str, Tensor] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._anchors = {
            name: self._anchors.get(name, parameter.detach()).to(parameter.device, copy=True)
            for name, parameter in pl_module.named_parameters()
        }

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        named = {name: parameter for name, parameter in pl_module.named_parameters() if parameter in stepped}
        add_proximal_gradient(list(named.values()), [self._anchors[name] for name in named], self.mu)

    def state_dict(self) -> dict[str, Any]:
        return {"anchors": self._anchors}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._anchors = dict(state_dict["anchors"])
