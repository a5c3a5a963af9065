"""SGD, Adam and AdamW as arithmetic on fixed tensors, so that a captured step holds the update too."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from fl_common.capture import NotCapturable
from fl_common.update_fusion import descend

NO_PART_OF_THE_RULE = ("params", "lr", "foreach", "fused", "capturable")


def rule_of(optimizer: Optimizer) -> Any:
    """All that decides its update, but the learning rates."""
    return type(optimizer), [
        (list(map(id, group["params"])), {name: group[name] for name in group if name not in NO_PART_OF_THE_RULE})
        for group in optimizer.param_groups
    ]


class FunctionalOptimiser:
    def __init__(self, optimizer: Optimizer) -> None:
        if type(optimizer) not in (SGD, Adam, AdamW):
            raise NotCapturable(f"its optimiser is {type(optimizer).__name__}, and not SGD, Adam or AdamW")
        self.rule, self._is_sgd = rule_of(optimizer), type(optimizer) is SGD
        self._groups = [dict(group) for group in optimizer.param_groups]
        for option in ("dampening", "maximize", "amsgrad", "differentiable"):
            if any(group.get(option) for group in self._groups):
                raise NotCapturable(f"its optimiser has the option {option}")
        self.parameters = [own for group in self._groups for own in group["params"] if own.requires_grad]
        self._group_of = {own: index for index, group in enumerate(self._groups) for own in group["params"]}
        # For each group: the step size, and for Adam the root of its second bias correction and the plain rate.
        count = 1 if self._is_sgd else 3
        self._rates = [[self.parameters[0].new_zeros(()) for _ in range(count)] for _ in self._groups]
        self._moments = {own: [torch.zeros_like(own) for _ in range(self._moments_of(own))] for own in self.parameters}

    def _moments_of(self, parameter: Tensor) -> int:
        return int(bool(self._groups[self._group_of[parameter]]["momentum"])) if self._is_sgd else 2

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensors in (*self._rates, *self._moments.values()) for tensor in tensors]

    def reset(self) -> None:
        for moments in self._moments.values():
            for moment in moments:
                moment.zero_()

    def set_rates(self, rates: Sequence[float], step: int) -> None:
        """`step` counts from 1."""
        if self._is_sgd and step > 1:
            return
        for group, tensors, lr in zip(self._groups, self._rates, rates, strict=True):
            values = [lr]
            if not self._is_sgd:
                first, second = (1 - float(beta) ** step for beta in group["betas"])
                values = [lr / first, math.sqrt(second), lr]
            for tensor, value in zip(tensors, values, strict=True):
                tensor.fill_(value)

    def update(self, parameter: Tensor, gradient: Tensor) -> None:
        index = self._group_of[parameter]
        group, rates, moments = self._groups[index], self._rates[index], self._moments[parameter]
        if group["weight_decay"] and group.get("decoupled_weight_decay"):
            parameter.mul_(1 - rates[2] * group["weight_decay"])
        elif group["weight_decay"]:
            gradient = gradient + group["weight_decay"] * parameter
        if not self._is_sgd:
            (mean, square), (first, second) = moments, map(float, group["betas"])
            mean.lerp_(gradient, 1 - first)
            square.mul_(second).addcmul_(gradient, gradient, value=1 - second)
            gradient = mean / (square.sqrt() / rates[1] + group["eps"])
        elif moments:
            velocity = moments[0].mul_(group["momentum"]).add_(gradient)
            gradient = gradient + group["momentum"] * velocity if group["nesterov"] else velocity
        descend(parameter, gradient, rates[0])
