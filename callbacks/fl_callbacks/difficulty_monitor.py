"""FedCL's view of sample difficulty for an ordinary training run."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from fl_callbacks.maths.curriculum import difficulty, fit_mixture
from fl_common.errors import check_count
from fl_common.isolation import evaluating, own_randomness
from fl_common.probe import Probe
from fl_common.steps import labels_of
from fl_common.training_data import TrainingData, gather


class DifficultyMonitor(Callback):
    """After an epoch, scores each training sample's difficulty as FedCL does, and fits a Gaussian mixture to the
    scores.

    It logs `difficulty/...`. The module's logits must be the output of one Linear layer.

    Args:
        components: The components of the mixture.
        top_k: The number of samples in `hardest`.
        every_n_epochs: Score after every so many epochs.
        head: The name of the head. By default it is the Linear layer that gives the logits.

    Attributes:
        mixture: A tensor with the components' weights, means and variances as its rows, easiest first.
        hardest: A list of (index in the dataset, score), hardest first.
    """

    federated_counterpart = "fl_lightning.methods.FedCL"

    def __init__(
        self, components: int = 3, *, top_k: int = 16, every_n_epochs: int = 1, head: str | None = None
    ) -> None:
        for name, value in (("components", components), ("top_k", top_k), ("every_n_epochs", every_n_epochs)):
            check_count(name, value)
        self.components, self.top_k, self.every_n_epochs, self.head = components, top_k, every_n_epochs, head
        self.mixture: Tensor | None = None
        self.hardest: list[tuple[int, float]] = []

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (trainer.current_epoch + 1) % self.every_n_epochs:
            return
        data = TrainingData(trainer, pl_module, "DifficultyMonitor")
        rows = torch.arange(data.size).tensor_split(trainer.world_size)[trainer.global_rank].tolist()
        with torch.no_grad(), own_randomness(0, pl_module.device), evaluating(pl_module):
            probe = Probe(pl_module, data.example(), self.head)
            probe.require_classifier("DifficultyMonitor")
            own = [difficulty(probe.activity(batch).logits, labels_of(batch)).cpu() for batch in data.batches(rows)]
        scores = torch.cat([part for parts in gather(trainer, own) for part in parts])
        self.mixture = fit_mixture(scores, self.components)
        top = scores.topk(min(self.top_k, len(scores)))
        self.hardest = [(data.indices[position], float(scores[position])) for position in top.indices.tolist()]
        figures = {"difficulty/mean": float(scores.mean()), "difficulty/max": self.hardest[0][1]}
        for name, row in zip(("weight", "mean", "variance"), self.mixture.tolist(), strict=True):
            figures |= {f"difficulty/{name}_{index}": value for index, value in enumerate(row)}
        pl_module.log_dict(figures, sync_dist=True)

    def state_dict(self) -> dict[str, Any]:
        return {"mixture": self.mixture, "hardest": self.hardest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.mixture, self.hardest = state_dict["mixture"], list(state_dict["hardest"])
