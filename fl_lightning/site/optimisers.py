"""How methods and the round's learning rate reach the module's own optimisers."""

from collections.abc import Callable
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from fl_common.errors import UserError
from fl_lightning.core.progress import OptimiserRecord
from fl_lightning.site.local_training import LocalTraining


def innermost(optimizer: Optimizer) -> list[Optimizer]:
    """The optimisers that really step. A wrapper, such as Opacus's, finishes the gradients before it calls them."""
    held = [item for value in vars(optimizer).values() for item in (value if isinstance(value, list) else [value])]
    inner = dict.fromkeys(item for item in held if isinstance(item, Optimizer))
    return [found for item in inner for found in innermost(item)] or [optimizer] * bool(optimizer.param_groups)


class Stepper:
    """Stands in for an optimiser's `step`: corrects the gradients first, and steps at the round's rate. The module and
    its schedulers never see the round's factor, so they may set the rate whenever they like."""

    def __init__(
        self, training: LocalTraining, optimizer: Optimizer, step: Callable[..., Any], *, is_wrapped: bool = False
    ) -> None:
        self.training, self._step, self._factor = training, step, training.lr_factor
        self._optimizer, self._rates, self._has_gradients = optimizer, list[Any](), False
        if self._factor != 1 and any(group.get("lr") is None for group in self._groups):
            raise UserError(f"lr_schedule multiplies the learning rate, but this {type(optimizer).__name__} has none.")
        record = OptimiserRecord(optimizer, self._factor, is_wrapped=is_wrapped, is_continued=bool(training.kept))
        self.record = record
        progress = training.progress
        progress.optimisers.append(record)
        shows_in_update = record.is_sgd and all(group["lr"] * self._factor for group in self._groups)
        if progress.tracks_gradients and (not shows_in_update or training.kept or len(progress.optimisers) > 1):
            progress.gradient_sum = torch.zeros_like(training.working.start.weights)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups

    def __call__(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        if closure is None:
            self._correct()
        else:
            options["closure"] = partial(self._corrected, closure)
        self._scale_rates()
        result = self._step(**options)
        if self._has_gradients:  # a training_step that returns None moves nothing
            self.record.count_step()
        self._restore_rates()
        self._add_up_gradients()
        return result

    def _corrected(self, closure: Callable[[], Any]) -> Any:
        self._restore_rates()
        loss = closure()
        self._correct()
        self._scale_rates()
        return loss

    def _correct(self) -> None:
        self._has_gradients = any(parameter.grad is not None for group in self._groups for parameter in group["params"])
        if self._has_gradients:
            self.training.correct_gradients(self.record)

    def _scale_rates(self) -> None:
        if self._factor != 1:
            self._rates = [group["lr"] for group in self._groups]
            for group in self._groups:
                group["lr"] = group["lr"] * self._factor

    def _restore_rates(self) -> None:
        for group, rate in zip(self._groups, self._rates, strict=False):
            group["lr"] = rate

    def _add_up_gradients(self) -> None:
        if (summed := self.training.progress.gradient_sum) is not None:
            layout, own = self.training.working.tensors.weights, set(self.record.parameters())
            for parameter, total in zip(layout.tensors, layout.views(summed), strict=True):
                if parameter.grad is not None and parameter in own:
                    total += parameter.grad


def as_method(stepper: Stepper, optimizer: Optimizer) -> Callable[..., Any]:
    """Schedulers look for their mark on `step`, and wrap it as a bound method."""

    @wraps(optimizer.step)
    def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return stepper(*args, **kwargs)

    return MethodType(step, optimizer)
