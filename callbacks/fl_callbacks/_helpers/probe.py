"""Reading labels, logits, features and the loss out of an unmodified module."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_callbacks._helpers.errors import UserError, suggestion
from fl_callbacks._helpers.isolation import evaluating, unobserved

LABEL_KEYS = ("label", "labels", "y", "target", "targets")


def targets_of(batch: Any) -> Tensor | None:
    found = None
    if isinstance(batch, Mapping):
        found = next((batch[key] for key in LABEL_KEYS if key in batch), None)
    elif isinstance(batch, Sequence) and len(batch) > 1:
        found = batch[1]
    return found if isinstance(found, Tensor) else None


def are_labels(targets: Tensor | None) -> bool:
    return targets is not None and targets.ndim == 1 and not targets.is_floating_point()


def labels_of(batch: Any) -> Tensor:
    targets = targets_of(batch)
    if targets is None or not are_labels(targets):
        raise UserError(
            "This needs one integer class label a sample. Give (input, label) pairs, "
            f"or dicts with one of the keys {', '.join(LABEL_KEYS)}."
        )
    return targets.long()


def loss_of(output: Any) -> Tensor | None:
    """The loss in what a Lightning step returned."""
    loss = output.get("loss") if isinstance(output, Mapping) else output
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None


def logits_of(output: Any) -> Tensor | None:
    logits = output.get("logits") if isinstance(output, Mapping) else output
    return logits if isinstance(logits, Tensor) else None


def run_step(module: nn.Module, batch: Any, name: str = "training_step", index: int = 0) -> Any:
    step = getattr(module, name)
    return step(batch, index) if _takes_index(getattr(step, "__func__", None)) else step(batch)


@lru_cache
def _takes_index(method: Any) -> bool:
    return method is None or len(inspect.signature(method).parameters) > 2 or "*" in str(inspect.signature(method))


def overrides(module: nn.Module, hook: str) -> bool:
    return getattr(type(module), hook, None) not in (
        None,
        getattr(LightningModule, hook),
        getattr(nn.Module, hook, None),
    )


@dataclass
class HeadActivity:
    """What last went into the head and came out of it."""

    features: Tensor = None  # type: ignore[assignment]
    logits: Tensor = None  # type: ignore[assignment]


@contextmanager
def watching(head: nn.Module) -> Iterator[HeadActivity]:
    seen = HeadActivity()

    def record(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        seen.features, seen.logits = inputs[0], output

    with head.register_forward_hook(record):
        yield seen


class _HeadReached(BaseException):
    """Ends a pass at the head, past any `except Exception` in the module."""


class Probe:
    """Runs a module on a batch: through `forward` where that takes the inputs, else through `training_step`.

    The head is the last `Linear` that runs, unless `head` names another.
    """

    def __init__(self, module: nn.Module, example: Any, head: str | None = None) -> None:
        self.module = module
        self.uses_forward = overrides(module, "forward") and isinstance(example, Sequence) and len(example) == 2
        linears = {layer: name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}
        ran: list[str] = []
        handles = [layer.register_forward_hook(lambda layer, *_: ran.append(linears[layer])) for layer in linears]
        try:
            with torch.no_grad(), evaluating(module):
                try:
                    self.run(example)
                except Exception:
                    if not (self.uses_forward and overrides(module, "training_step")):
                        raise
                    self.uses_forward = False  # the step prepares its inputs before it calls forward
                    self.run(example)
        finally:
            for handle in handles:
                handle.remove()
        if head is not None and head not in ran:
            raise UserError(f"head={head!r} is not a Linear layer that the model runs.{suggestion(head, ran)}")
        self.head_name = head if head is not None else ran[-1] if ran else None

    @property
    def head(self) -> nn.Linear:
        if self.head_name is None:
            raise UserError(f"This needs a Linear head, and {type(self.module).__name__} runs no Linear layer.")
        head = self.module.get_submodule(self.head_name)
        assert isinstance(head, nn.Linear)
        return head

    def on(self, twin: nn.Module) -> "Probe":
        """The same probe on a copy of the module."""
        probe = object.__new__(Probe)
        probe.__dict__.update(self.__dict__, module=twin)
        return probe

    def run(self, batch: Any) -> Any:
        if self.uses_forward:
            return self.module(batch[0])
        with unobserved(self.module):
            return run_step(self.module, batch)

    def activity(self, batch: Any) -> HeadActivity:
        with watching(self.head) as seen:
            self.run(batch)
        return seen

    def logits(self, batch: Any) -> Tensor | None:
        logits = logits_of(self.run(batch)) if self.uses_forward else None
        return self.activity(batch).logits if logits is None and self.head_name is not None else logits

    def features(self, batch: Any) -> Tensor:
        """The head's input. The pass stops there, so the batch's labels need not be the module's classes."""

        def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            raise _HeadReached(inputs[0])

        try:
            with self.head.register_forward_pre_hook(stop):
                self.run(batch)
        except _HeadReached as reached:
            features: Tensor = reached.args[0]
            if features.ndim == 2:
                return features
        raise UserError(f"The head {self.head_name!r} must get one feature vector a sample. Name another with head=.")
