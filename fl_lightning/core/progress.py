"""What local training has done so far, as methods need to know it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import SGD, Optimizer

from fl_common.errors import UserError


@dataclass
class Step:
    """One training step, as a method's `loss` hook sees it.

    Attributes:
        batch: The batch.
        loss: The loss that `training_step` returned.
        features: The head's input.
        logits: The head's output.
    """

    batch: Any
    loss: Tensor
    features: Tensor
    logits: Tensor


def mean_of_rates(rates: Sequence[float]) -> float:
    """A rate that stays the same comes out exactly."""
    return rates[0] if min(rates) == max(rates) else math.fsum(rates) / len(rates)


class OptimiserRecord:
    """For each parameter group, `reach` is how far a constant gradient of 1 would have moved SGD with its momentum."""

    def __init__(self, optimizer: Optimizer, lr_factor: float, *, is_wrapped: bool, is_continued: bool) -> None:
        self._optimizer, self.steps = optimizer, 0
        self.rates: list[float] = []  # of the first group, at each step
        self.lr = float(self.groups[0].get("lr") or 0.0) * lr_factor
        is_exact = type(optimizer) is SGD and not is_wrapped
        self.is_sgd = is_exact and not any(group["dampening"] or group["maximize"] for group in self.groups)
        if self.is_sgd and is_continued and any(group["momentum"] for group in self.groups):
            self.is_sgd = False  # the update also holds the momentum of earlier rounds
        self.momentum = float(self.groups[0]["momentum"]) if self.is_sgd else 0.0
        self.reach: dict[int, float] = {}  # by the group's position
        self._inertia: dict[int, float] = {}

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups

    @property
    def mean_rate(self) -> float | None:
        return mean_of_rates(self.rates) if self.rates else None

    def count_step(self) -> None:
        """Call this while the groups hold the rates that the step used."""
        self.steps += 1
        if (rate := self.groups[0].get("lr")) is not None:
            self.rates.append(float(rate))
        for index, group in enumerate(self.groups) if self.is_sgd else ():
            inertia = self._inertia[index] = group["momentum"] * self._inertia.get(index, 0.0) + 1
            distance = group["momentum"] * inertia + 1 if group["nesterov"] else inertia
            self.reach[index] = self.reach.get(index, 0.0) + float(group["lr"]) * distance

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.groups for parameter in group["params"]]


@dataclass
class Progress:
    optimisers: list[OptimiserRecord] = field(default_factory=list)
    stepping: OptimiserRecord | None = None  # while gradients are adjusted
    pull: float = 0.0  # the strength of the proximal terms in the last step
    additions: list[Tensor] | None = None  # if a list, corrections are only noted: a captured step will apply them
    tracks_gradients: bool = False
    gradient_sum: Tensor | None = None  # where the mean gradient cannot be read off the update
    recompute_gradients: Callable[[], Tensor | None] | None = None
    adding: Callable[[], AbstractContextManager[Any]] = nullcontext  # marks changes that commute with each other
    frozen: list[Tensor] = field(default_factory=list)  # parameters and buffers that this training must leave alone
    sent_update: Tensor | None = None  # once a transform or a compressor has had it
    compress: Callable[[Tensor], tuple[Tensor, int]] | None = None  # once a compressor has had the update
    read_as_sent: set[str] = field(default_factory=set)  # the methods that have asked for `sent_update`

    def freeze(self, tensors: Sequence[Tensor]) -> None:
        self.frozen += tensors
        for tensor in tensors:
            tensor.requires_grad_(False)

    def only_optimiser(self) -> OptimiserRecord:
        if len(self.optimisers) != 1:
            raise UserError(
                f"The method needs a module with one optimiser, but this module has {len(self.optimisers)}."
            )
        return self.optimisers[0]
