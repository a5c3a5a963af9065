"""The mathematics of FedEGG (Zhai et al.): the threshold, the gate, and training on the guiding task.

What is in float64 is on the CPU, since Apple's GPUs have none.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_common.attributes import Attributes
from fl_common.capture import CapturedStep, check_agreement
from fl_common.errors import UserError
from fl_common.isolation import Values, differentiable_in_eval_mode, evaluating, own_randomness
from fl_common.probe import Probe
from fl_common.steps import copy_of, labels_of
from fl_common.update_fusion import descend

SMALLEST_COSINE = 1e-6
SMALLEST_LOSS = 1e-30


def log_similarity(feature: Tensor, guiding_feature: Tensor) -> float:
    """Eq. 3: log2 of the cosine between two mean features."""
    cosine = F.cosine_similarity(feature.cpu().double(), guiding_feature.cpu().double(), dim=0)
    return math.log2(max(float(cosine), SMALLEST_COSINE))


def threshold(log_similarities: Sequence[float], rho: float, iota: float) -> float:
    """Eq. 2."""
    return rho * math.fsum(log_similarities) / len(log_similarities) + iota


def labelled_features(probe: Probe, batches: Iterable[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    for batch in batches:
        with torch.no_grad(), evaluating(probe.module):
            features = probe.features(batch)
        yield features, labels_of(batch)


def mean_feature(batches: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    total, count = torch.zeros((), dtype=torch.float64), 0
    for features, _ in batches:
        total, count = total + features.cpu().double().sum(0), count + len(features)
    return total / count


@dataclass
class Gate:
    """Open while log2(task loss / guiding loss) is below `tau`."""

    tau: float = 0.0
    guiding_loss: float = math.nan
    task_loss: float | None = None

    def observe(self, loss: float, beta: float) -> None:
        self.task_loss = loss if self.task_loss is None else beta * self.task_loss + (1 - beta) * loss

    @property
    def ratio(self) -> float:
        assert self.task_loss is not None
        return math.log2(max(self.task_loss, SMALLEST_LOSS) / max(self.guiding_loss, SMALLEST_LOSS))


class Guide:
    """The guiding task's own linear head on a model's features, and its gate.

    `measured` gives the features and labels on which the guiding loss is taken; by default those of all the data.
    """

    def __init__(
        self,
        probe: Probe,
        batches: Callable[[Sequence[int]], Iterator[Any]],
        labels: Tensor,
        autocast: Callable[[], AbstractContextManager[Any]],
        measured: Callable[[], Iterable[tuple[Tensor, Tensor]]] | None = None,
    ) -> None:
        self.measured = measured or (lambda: labelled_features(probe, batches(range(len(labels)))))
        self.probe, self.batches, self.size, self.autocast = probe, batches, len(labels), autocast
        self.classes = labels.unique().to(probe.head.weight.device)
        if len(self.classes) < 2:
            raise UserError("The guiding data must hold at least two classes.")
        self.head = nn.Linear(probe.head.in_features, len(self.classes)).to(probe.head.weight)
        self.gate = Gate()
        self._lr = self.head.weight.new_zeros(())
        self._captured: CapturedStep | None = None
        self._is_as_captured: Callable[[], bool] = bool

    def mean_feature(self) -> Tensor:
        return mean_feature(self.measured())

    def measure(self) -> None:
        losses, count = [], 0
        with torch.no_grad(), self.autocast():
            for features, labels in self.measured():
                losses.append(self._loss(features, labels, "sum"))
                count += len(labels)
        self.gate.guiding_loss = float(torch.stack(losses).cpu().double().sum()) / count
        if not math.isfinite(self.gate.guiding_loss):
            raise UserError("The guiding loss is not finite. Lower the learning rate, or check the guiding data.")

    def train(self, lr: float, epochs: int, steps: int | None) -> None:
        """Plain SGD for `steps` batches, or else `epochs` passes. Eval mode leaves BatchNorm statistics alone."""
        taken, captured = 0, self._captured if self._is_as_captured() else None
        self._lr.fill_(lr)
        with torch.enable_grad(), differentiable_in_eval_mode(self.probe.module):
            for _ in range(epochs if steps is None else steps):
                for batch in self.batches(torch.randperm(self.size).tolist()):
                    if captured and captured.fits(batch):
                        captured(batch)
                    else:
                        for parameter, gradient in self._gradients(batch):
                            parameter.data.add_(gradient, alpha=-lr)
                    if (taken := taken + 1) == steps:
                        return

    def _trainable(self) -> list[Tensor]:
        return [p for p in (*self.probe.module.parameters(), *self.head.parameters()) if p.requires_grad]

    def _gradients(self, batch: Any) -> list[tuple[Tensor, Tensor]]:
        with self.autocast():
            loss = self._loss(self.probe.features(batch), labels_of(batch), "mean")
        # autograd.grad leaves .grad, and with it DDP's hooks, untouched.
        gradients = torch.autograd.grad(loss, parameters := self._trainable(), allow_unused=True)
        return [pair for pair in zip(parameters, gradients, strict=True) if pair[1] is not None]

    def _step(self, batch: Any) -> list[Tensor]:
        gradients = self._gradients(batch)
        with torch.no_grad():
            for parameter, gradient in gradients:
                descend(parameter, gradient, self._lr)
        return []

    def capture(self, lr: float, tolerance: float) -> None:
        """Run full batches as a captured step until a setting of the module changes, or raise NotCapturable."""
        module, parameters = self.probe.module, self._trainable()
        examples = [next(self.batches(torch.arange(self.size).roll(shift).tolist())) for shift in (0, 1)]
        start, updates = [parameter.detach().clone() for parameter in parameters], []
        self._lr.fill_(lr)
        with torch.enable_grad(), differentiable_in_eval_mode(module):
            captured = CapturedStep(self._step, module, [*self.head.parameters(), self.classes, self._lr], examples)
            for step in (self._step, captured):
                before = Values([*parameters, *module.buffers()])
                with own_randomness(0, self._lr.device):
                    for batch in examples:
                        step(copy_of(batch))
                changes = [(now.detach() - first).flatten() for now, first in zip(parameters, start, strict=True)]
                updates.append({"the update": torch.cat(changes)})
                before.restore()
        check_agreement(updates[0], updates[1], tolerance)
        attributes, trainable = Attributes(module), list(map(id, parameters))
        self._captured = captured
        self._is_as_captured = lambda: not attributes.changes()[0] and list(map(id, self._trainable())) == trainable

    def consider(self, loss: float, beta: float, lr: float, epochs: int, steps: int | None) -> dict[str, float]:
        """Take in the main task's loss and guide if the gate is open. Returns the figures to log."""
        self.gate.observe(loss, beta)
        ratio = self.gate.ratio
        guided = ratio < self.gate.tau and (epochs if steps is None else steps) > 0
        if guided:
            self.train(lr, epochs, steps)
            self.measure()
        return {"loss_ratio": ratio, "guided": float(guided), **asdict(self.gate)}

    def _loss(self, features: Tensor, labels: Tensor, reduction: str) -> Tensor:
        return F.cross_entropy(self.head(features), torch.searchsorted(self.classes, labels), reduction=reduction)

    def state_dict(self) -> dict[str, Any]:
        return {"head": self.head.state_dict(), "gate": asdict(self.gate), "is_captured": bool(self._captured)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.head.load_state_dict(state["head"])
        self.gate = Gate(**state["gate"])
        if not state.get("is_captured"):  # rounding differs, so a resumed run does as it did
            self._captured = None
        elif not self._captured:
            raise UserError(
                "Cannot resume: the saved run captured its guiding step (compile=True), but this run has not. Resume "
                "with the same settings and hardware."
            )
