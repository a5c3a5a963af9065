"""Reading features and logits out of an unmodified module."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fl_callbacks._helpers.errors import UserError, suggestion
from fl_callbacks._helpers.isolation import unobserved
from fl_callbacks._helpers.logits import logits_of
from fl_callbacks._helpers.steps import copy_of, step_loss
from fl_callbacks._helpers.trials import Trials

LIKELY_HEADS = 8  # of the last Linear layers to run; each costs a trial step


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
    """Runs a module on a batch: through `forward` where that is what its step does, else through `training_step`.

    The head is the `Linear` that gives the logits, or else the last that runs, unless `head` names another.
    """

    def __init__(self, module: nn.Module, example: Any, head: str | None = None) -> None:
        trials = Trials(module, example)
        self.module, self.logit_source = module, trials.find_logits()
        self.step_runs, self.step_needs_gradients = trials.step is not None, trials.needs_gradients
        self.failure, self.step_is_random = trials.failure, bool(trials.step and trials.step.is_random)
        self.uses_forward = trials.forward_stands_for_the_step()
        trial = trials.forward if self.uses_forward else trials.step
        layers = dict(module.named_modules())
        linears = [name for name in (trial.outputs if trial else ()) if isinstance(layers[name], nn.Linear)]
        if head is not None and head not in linears:
            raise UserError(f"head={head!r} is not a Linear layer that the model runs.{suggestion(head, linears)}")
        candidates = [head] if head is not None else linears[::-1]
        self.head_name = candidates[0] if candidates else None
        self.head_gives_logits = False
        for name in candidates[:LIKELY_HEADS]:
            if self.logit_source and trials.gives_the_logits(name, self.logit_source):
                self.head_name, self.head_gives_logits = name, True
                break

    @property
    def head(self) -> nn.Linear:
        if self.head_name is None:
            raise UserError(f"This needs a Linear head, and {self.why_no_head()}.")
        head = self.module.get_submodule(self.head_name)
        assert isinstance(head, nn.Linear)
        return head

    def why_no_head(self) -> str:
        name = type(self.module).__name__
        if self.step_runs or self.uses_forward:
            return f"{name} runs no Linear layer"
        return f"{name}'s step fails outside training ({type(self.failure).__name__}: {self.failure})"

    def require_classifier(self, user: str) -> None:
        """Refuse a module whose logits are not the output of the head."""
        if self.head_gives_logits:
            return
        name = type(self.module).__name__
        if self.head_name is None:
            reason = self.why_no_head()
        elif self.logit_source is None:
            reason = f"{name}'s training_step scores no logits against the batch's labels"
        else:
            reason = f"{name}'s logits are not just the output of {self.head_name!r}"
        raise UserError(f"{user} needs a classifier whose logits come from one Linear layer, and {reason}.")

    def on(self, twin: nn.Module) -> "Probe":
        """The same probe on a copy of the module."""
        probe = copy.copy(self)
        probe.module = twin
        return probe

    def run(self, batch: Any) -> Any:
        if self.uses_forward:
            return self.module(batch[0])
        with unobserved(self.module):
            return step_loss(self.module, copy_of(batch))

    def activity(self, batch: Any) -> HeadActivity:
        with watching(self.head) as seen:
            self.run(batch)
        return seen

    def logits(self, batch: Any) -> Tensor | None:
        source = self.logit_source
        if source is None:
            return None
        if self.uses_forward and source.layer == "":
            return logits_of(self.run(batch))
        batch = copy_of(batch)
        with unobserved(self.module), source.watching(self.module, batch) as sighting:
            step_loss(self.module, batch)
        prediction = sighting.prediction()
        return prediction.logits if prediction else None

    def features(self, batch: Any) -> Tensor:
        """The head's input. The pass stops there, so the batch's labels need not be the module's classes."""

        def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            raise _HeadReached(inputs[0])

        try:
            with self.head.register_forward_pre_hook(stop):
                self.run(batch)
        except _HeadReached as ended:
            features: Tensor = ended.args[0]
            if features.ndim == 2:
                return features
        raise UserError(f"The head {self.head_name!r} must get one feature vector a sample. Name another with head=.")
