"""What local training has done so far, as methods need to know it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import SGD, Optimizer

from fl_common.errors import UserError


@dataclass
class Step:
    """One training step, as a method's `loss` hook sees it."""

    batch: Any
    loss: Tensor  # what `training_step` returned
    features: Tensor  # the head's input
    logits: Tensor  # the head's output


class OptimiserRecord:
    """For each parameter group, `reach` is how far a constant gradient of 1 would have moved plain or momentum SGD."""

    def __init__(self, optimizer: Optimizer, lr_factor: float, *, is_wrapped: bool = False) -> None:
        self.groups, self.steps = optimizer.param_groups, 0
        self.lr = float(self.groups[0].get("lr") or 0.0) * lr_factor
        is_exact = type(optimizer) is SGD and not is_wrapped
        self.is_sgd = is_exact and not any(group["dampening"] or group["maximize"] for group in self.groups)
        self.momentum = float(self.groups[0]["momentum"]) if self.is_sgd else 0.0
        self.reach: dict[int, float] = {}  # by the group's position
        self._inertia: dict[int, float] = {}

    def count_step(self) -> None:
        """Call this while the groups hold the rates that the step used."""
        self.steps += 1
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
    tracks_gradients: bool = False
    gradient_sum: Tensor | None = None  # where the mean gradient cannot be read off the update
    recompute_gradients: Callable[[], Tensor | None] | None = None
    adding: Callable[[], AbstractContextManager[Any]] = nullcontext  # marks changes that commute with each other
    frozen: list[Tensor] = field(default_factory=list)  # parameters and buffers that this training must leave alone

    def freeze(self, tensors: Sequence[Tensor]) -> None:
        self.frozen += tensors
        for tensor in tensors:
            tensor.requires_grad_(False)

    def only_optimiser(self) -> OptimiserRecord:
        if len(self.optimisers) != 1:
            raise UserError(f"This needs a module with one optimiser, and this one has {len(self.optimisers)}.")
        return self.optimisers[0]
