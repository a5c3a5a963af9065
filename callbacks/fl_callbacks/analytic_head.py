"""AFL's closed-form head for an ordinary training run."""

from typing import Any, Literal

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from fl_callbacks.maths import analytic
from fl_common.errors import check_choice, check_range
from fl_common.isolation import evaluating, own_randomness
from fl_common.probe import Probe
from fl_common.steps import labels_of
from fl_common.training_data import TrainingData, gather


class AnalyticHead(Callback):
    """Fits the head by least squares on the training set's features, as AFL does.

    The module's logits must be the output of one Linear layer.

    Args:
        when: Whether to fit "before" or "after" training.
        fit_scale: Whether to scale the head by the factor with the lowest cross-entropy.
        head: The name of the head. By default it is the Linear layer that gives the logits.
        ridge: The ridge penalty, as a share of the features' mean eigenvalue. By default it is 0.01 before training,
            and 0 after it.

    Attributes:
        scale: The factor that was used, once the head is fitted.
    """

    federated_counterpart = "fl_lightning.methods.AFL"

    def __init__(
        self,
        when: Literal["before", "after"] = "before",
        *,
        fit_scale: bool = True,
        head: str | None = None,
        ridge: float | None = None,
    ) -> None:
        check_choice("when", when, ("before", "after"))
        check_range("ridge", ridge or 0)
        self.ridge = (analytic.RIDGE if when == "before" else 0.0) if ridge is None else ridge
        self.when, self.fit_scale, self.head = when, fit_scale, head
        self.scale: float | None = None

    @property
    def state_key(self) -> str:
        return self._generate_state_key(when=self.when)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._probe(TrainingData(trainer, pl_module, "AnalyticHead"))  # refuses before training, not after it
        if self.when == "before" and trainer.global_step == 0:
            self._fit(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.when == "after":
            self._fit(trainer, pl_module)

    def _probe(self, data: TrainingData) -> Probe:
        with own_randomness(0, data.module.device):
            probe = Probe(data.module, data.example(), self.head)
            probe.require_classifier("AnalyticHead")
            probe.require_plain_head("AnalyticHead")
            probe.require_unmixed_features("AnalyticHead", data.example())
        return probe

    @torch.no_grad()
    def _fit(self, trainer: Trainer, module: LightningModule) -> None:
        data = TrainingData(trainer, module, "AnalyticHead")
        probe, rows = self._probe(data), range(trainer.global_rank, data.size, trainer.world_size)
        with own_randomness(0, module.device), evaluating(module):
            parts = [(probe.features(batch).cpu(), labels_of(batch).cpu()) for batch in data.batches(rows)]
        features = torch.cat([torch.zeros(0, probe.head.in_features), *(part[0] for part in parts)]).double()
        labels = torch.cat([torch.zeros(0, dtype=torch.long), *(part[1] for part in parts)])
        grams, crosses = zip(*gather(trainer, analytic.moments(features, labels, probe.head.out_features)), strict=True)
        gram, cross = torch.stack(grams).sum(0), torch.stack(crosses).sum(0)
        cure = "give AnalyticHead a larger ridge, such as ridge=0.01."
        weight = analytic.least_squares(gram, cross, probe.head, self.ridge, cure)
        self.scale = 1.0
        if self.fit_scale:
            losses = gather(trainer, analytic.losses_by_scale(features @ weight, labels))
            self.scale = analytic.best_scale(torch.stack(losses).sum(0))
        analytic.write_head(probe.head, weight * self.scale)

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scale = state_dict["scale"]
