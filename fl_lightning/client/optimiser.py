"""A client's optimiser and schedulers, as its module's `configure_optimizers` describes them."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fl_callbacks._helpers.errors import UserError


def _parse(module: LightningModule) -> tuple[Optimizer, list[SimpleNamespace]]:
    def listed(value: Any) -> list[Any]:
        return [] if value is None else list(value) if isinstance(value, Sequence) else [value]

    found = listed(module.configure_optimizers())
    schedulers: list[Any] = []
    if len(found) == 2 and isinstance(found[0], Sequence):
        found, schedulers = list(found[0]), listed(found[1])
    if len(found) != 1:
        raise UserError(
            f"{type(module).__name__}.configure_optimizers returns {len(found)} optimisers; a client needs one. "
            "For several rates, use parameter groups."
        )
    optimizer = found[0]
    if isinstance(optimizer, Mapping):
        schedulers, optimizer = listed(optimizer.get("lr_scheduler")), optimizer["optimizer"]
    defaults = {"interval": "epoch", "frequency": 1, "monitor": None}
    return optimizer, [
        SimpleNamespace(**{**defaults, **(entry if isinstance(entry, Mapping) else {"scheduler": entry})})
        for entry in schedulers
    ]


class ClientOptimiser:
    """Made afresh for each visit. `factor` is the round's multiplier of every rate.

    For each parameter group, `reach` is how far a constant gradient of 1 would have moved plain or momentum SGD.
    """

    def __init__(self, module: LightningModule, factor: float = 1.0, *, fuse: bool = False) -> None:
        self.optimizer, self.schedulers = _parse(module)
        self.groups, self.factor = self.optimizer.param_groups, factor
        self.lr = float(self.groups[0].get("lr", 0.0)) * factor
        self.is_sgd = type(self.optimizer) is SGD and not any(
            group["dampening"] or group["maximize"] for group in self.groups
        )
        self.momentum = float(self.groups[0]["momentum"]) if self.is_sgd else 0.0
        self.reach = [0.0] * len(self.groups)
        self._inertia = [0.0] * len(self.groups)
        hooked = self.optimizer._optimizer_step_pre_hooks or self.optimizer._optimizer_step_post_hooks
        extras = any(group.get("momentum") or group.get("weight_decay") for group in self.groups)
        self._is_bare_sgd = fuse and self.is_sgd and not (extras or hooked or self.schedulers)
        if fuse and (self.is_sgd or type(self.optimizer) in (Adam, AdamW)):
            self._fuse()

    def _fuse(self) -> None:
        for group in self.groups:
            if group["fused"] is None and group["foreach"] is None and not group["differentiable"]:
                group["fused"] = True
                # The fused kernel fails if a parameter gets its first gradient later than the others.
                for parameter in group["params"] if self.is_sgd and group["momentum"] else ():
                    if parameter.requires_grad:
                        self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def take_step(self, closure: Callable[[], Any]) -> None:
        if not self._is_bare_sgd:
            self.optimizer.step(closure)
            return
        # Optimizer.step's bookkeeping is a tenth of a small network's step.
        closure()
        with torch.no_grad():
            for group in self.groups:
                if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                    torch._foreach_add_(parameters, [parameter.grad for parameter in parameters], alpha=-group["lr"])

    def describe(self) -> str:
        groups = [{key: value for key, value in sorted(group.items()) if key in _COMPARED} for group in self.groups]
        return f"{type(self.optimizer).__name__}{groups}" + "".join(
            f" {type(e.scheduler).__name__}" for e in self.schedulers
        )

    def step(self, take: Callable[[], Any]) -> None:
        """Call `take`, which steps the optimiser, at the round's rates; schedulers never see the factor."""
        rates = [group.get("lr", 0.0) for group in self.groups]
        for group, rate in zip(self.groups, rates, strict=True):
            group["lr"] = rate * self.factor
        take()
        for index, (group, rate) in enumerate(zip(self.groups, rates, strict=True)):
            if self.is_sgd:
                inertia = self._inertia[index] = group["momentum"] * self._inertia[index] + 1
                self.reach[index] += float(group["lr"]) * (
                    group["momentum"] * inertia + 1 if group["nesterov"] else inertia
                )
            group["lr"] = rate

    def advance(self, module: LightningModule, interval: str, count: int, monitored: Callable[[str], float]) -> None:
        for entry in self.schedulers:
            if entry.interval == interval and count % entry.frequency == 0:
                on_plateau = isinstance(entry.scheduler, ReduceLROnPlateau)
                module.lr_scheduler_step(entry.scheduler, monitored(entry.monitor) if on_plateau else None)


_COMPARED = ("lr", "momentum", "dampening", "nesterov", "weight_decay", "betas", "eps")
