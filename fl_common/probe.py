"""Reading features and logits out of an unmodified module."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fl_common.attributes import restoring_attributes
from fl_common.errors import UserError, suggestion
from fl_common.isolation import Values, evaluating, own_randomness, unobserved
from fl_common.logits import LogitSource, logits_of
from fl_common.steps import copy_of, map_tensors, step_loss
from fl_common.trials import Trials

LIKELY_HEADS = 8  # of the last Linear layers to run; each costs a trial step
MIXING_TRIALS = 16  # mixup may skip a batch, or leave a sample in its place


@dataclass
class HeadActivity:
    """What last went into the head and came out of it."""

    features: Tensor = None  # type: ignore[assignment]
    logits: Tensor = None  # type: ignore[assignment]


@contextmanager
def watching(head: nn.Module, *, with_gradients: bool = False) -> Iterator[HeadActivity]:
    """With `with_gradients`, passes that nothing can be learnt from are passed over, such as a teacher's."""
    seen = HeadActivity()

    def record(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if torch.is_grad_enabled() or not with_gradients:
            seen.features, seen.logits = inputs[0], output

    with head.register_forward_hook(record):
        yield seen


def _computes_with_its_weight(head: nn.Linear) -> bool:
    values = Values([*head.parameters(), *head.buffers()])
    with own_randomness(0), evaluating(head):
        weight = torch.randn(head.weight.shape) * torch.linspace(0.1, 2, head.out_features)[:, None]
        inputs = torch.randn(8, head.in_features).to(head.weight)
        head.weight.copy_(weight)
        outputs = head(inputs) - head(torch.zeros_like(inputs))
        agreement = torch.cosine_similarity(outputs.flatten(), (inputs @ head.weight.T).flatten(), dim=0)
    values.restore()
    return bool(agreement > 0.99)  # a temperature does no harm


def _first_twice(tensor: Tensor) -> Tensor:
    return tensor[[0, 0]] if tensor.shape[:1] == (2,) else tensor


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
        self.failure = f"{type(trials.failure).__name__}: {trials.failure}"  # of the step, if it does not run
        self.step_is_random = bool(trials.step and trials.step.is_random)
        self.uses_forward = trials.forward_stands_for_the_step()
        trial = trials.forward if self.uses_forward else trials.step
        layers = dict(module.named_modules())
        linears = [name for name in (trial.outputs if trial else ()) if isinstance(layers[name], nn.Linear)]
        if head is not None and head not in layers:
            raise UserError(f"head={head!r} is not a layer of the model.{suggestion(head, layers)}")
        if head is not None and isinstance(layers[head], nn.Linear) and head not in linears:
            raise UserError(f"head={head!r} is not a Linear layer that the model runs.{suggestion(head, linears)}")
        candidates = [name for name in linears[::-1] if head in (None, name)]
        self.named_head, self.head_name = head, candidates[0] if candidates else None
        self.head_gives_logits = False
        for name in candidates[:LIKELY_HEADS]:
            if self.logit_source and trials.gives_the_logits(name, self.logit_source):
                self.head_name, self.head_gives_logits = name, True
                break
        # Under PEFT, that Linear is one part of a wrapper.
        wrappers = [name for name, layer in layers.items() if hasattr(layer, "base_layer")]
        whole = next((name for name in wrappers if str(self.head_name).startswith(f"{name}.")), self.head_name)
        is_last = whole is not None and (self.head_gives_logits or trials.gives_the_output(whole))
        self.last_layer_name = whole if is_last and head is None else head

    @property
    def last_layer(self) -> nn.Module | None:
        """The layer that the user has named, or else a Linear one whose output is the model's."""
        return None if self.last_layer_name is None else self.module.get_submodule(self.last_layer_name)

    def findings(self) -> dict[str, Any]:
        """All that the trials have shown, as JSON can hold it."""
        found = {name: value for name, value in vars(self).items() if name != "module"}
        return found | {"logit_source": self.logit_source and asdict(self.logit_source)}

    @classmethod
    def restored(cls, module: nn.Module, findings: Mapping[str, Any]) -> "Probe":
        probe, source = cls.__new__(cls), findings["logit_source"]
        vars(probe).update(findings, module=module, logit_source=source and LogitSource(**source))
        return probe

    @property
    def head(self) -> nn.Linear:
        if self.head_name is None:
            raise UserError(f"The method or callback needs a Linear head, but {self.why_no_head()}.")
        head = self.module.get_submodule(self.head_name)
        assert isinstance(head, nn.Linear)
        return head

    def why_no_head(self) -> str:
        name = type(self.module).__name__
        if self.named_head is not None:
            return f"head={self.named_head!r} is not a Linear layer"
        if self.step_runs or self.uses_forward:
            return f"{name} runs no Linear layer"
        return f"{name}'s step fails outside training ({self.failure})"

    def require_classifier(self, user: str) -> None:
        """Refuse a module whose logits are not the output of the head."""
        if self.head_gives_logits:
            return
        name = type(self.module).__name__
        if self.head_name is None:
            reason = self.why_no_head()
        elif self.logit_source is None:
            reason = f"{name}'s training_step does not compare any logits with the batch's labels"
        else:
            reason = (
                f"{name}'s logits are not just the output of {self.head_name!r}. Only a softmax or a temperature may "
                "follow that layer, and its input must have the shape (samples, features)"
            )
        raise UserError(f"{user} needs a classifier whose logits come from one Linear layer, but {reason}.")

    @torch.no_grad()
    def require_plain_head(self, user: str) -> None:
        """Refuse a head that would not compute with the weights that are written into it."""
        head = self.head
        uses = sum(weight is head.weight for _, weight in self.module.named_parameters(remove_duplicate=False))
        aliases = sum(layer is head for _, layer in self.module.named_modules(remove_duplicate=False))
        if uses > aliases:
            raise UserError(
                f"{user} replaces the weights of {self.head_name!r}, but another layer shares them. Give the head "
                "separate weights."
            )
        if not (uses and _computes_with_its_weight(head)):
            raise UserError(
                f"{user} writes the weights of {self.head_name!r}, but that layer derives its weights from other "
                "tensors, as under weight normalisation or pruning. End the model in an unmodified nn.Linear."
            )

    @torch.no_grad()
    def require_unmixed_features(self, user: str, example: Any) -> None:
        """Refuse a step that mixes its samples at random even in eval mode, if the features can be had no other way."""
        if self.uses_forward or not self.step_is_random:
            return
        twice = map_tensors(example, _first_twice)
        device = self.head.weight.device
        for seed in range(MIXING_TRIALS):
            firsts = []
            for batch in (example, twice):
                with own_randomness(seed, device), restoring_attributes(self.module), evaluating(self.module):
                    firsts.append(self.features(batch)[0])
            if not torch.allclose(firsts[0], firsts[1], rtol=1e-3, atol=1e-5):
                raise UserError(
                    f"{user} needs the features of each single sample, but {type(self.module).__name__}'s "
                    "training_step mixes samples, as mixup does. Mix them only `if self.training`."
                )

    @torch.no_grad()
    def features_stand_alone(self, example: Any) -> bool:
        """Whether, in eval mode, a sample's features are the same beside another, and the pass leaves no trace."""
        firsts, buffers = [], [buffer for buffer in self.module.buffers() if buffer.layout == torch.strided]
        before, copies = Values(buffers), [buffer.clone() for buffer in buffers]
        for batch in (example, map_tensors(example, _first_twice)):
            with own_randomness(0, self.head.weight.device), restoring_attributes(self.module), evaluating(self.module):
                firsts.append(self.features(copy_of(batch))[0].double())
        is_unchanged = all(map(torch.equal, buffers, copies))
        before.restore()
        return is_unchanged and bool((firsts[0] - firsts[1]).norm() <= 1e-3 * firsts[0].norm())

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
        raise UserError(
            f"The head {self.head_name!r} must get one feature vector per sample. Name another layer with head=."
        )
