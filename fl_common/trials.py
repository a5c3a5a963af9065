"""Trial steps on one batch, which show whether a module is a classifier and where its logits are."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_common.attributes import Attributes
from fl_common.errors import UserError
from fl_common.isolation import (
    Values,
    evaluating,
    is_large_and_frozen,
    modes_of,
    noting_training_mode,
    own_randomness,
    random_state,
    restore_modes,
    unobserved,
)
from fl_common.logits import NO_LABEL, CrossEntropyWatch, LogitSource, Prediction, logits_of
from fl_common.steps import (
    are_labels,
    copy_of,
    map_tensors,
    mapping_output,
    overrides,
    step_loss,
    targets_of,
    tensors_in,
)

Replacements = Mapping[str, Callable[[Any], Any]]  # by layer: from its output to the one that the model gets


@dataclass
class Trial:
    """What one pass did."""

    result: Any  # the step's loss, or what `forward` returned
    outputs: dict[str, list[Any]]  # of each layer, in the order in which they last ended
    first_inputs: dict[str, Any]  # of each layer that has no others inside, in the order in which they began
    predictions: list[Prediction]
    is_random: bool

    def only_output(self, layer: str) -> Tensor | None:
        outputs = self.outputs.get(layer, [])
        return outputs[0] if len(outputs) == 1 and isinstance(outputs[0], Tensor) else None


class Trials:
    """Each pass starts from the module's state as it was, and its failure is an answer, not an error."""

    def __init__(self, module: nn.Module, example: Any) -> None:
        self.module, self.example = module, example
        self._attributes, self._values = Attributes(module), Values([*module.parameters(), *module.buffers()])
        self.device = next(module.parameters()).device
        self.failure: Exception | None = None
        takes_inputs = overrides(module, "forward") and isinstance(example, Sequence) and len(example) == 2
        self.forward = self.run(lambda batch: module(batch[0])) if takes_inputs else None
        self.needs_gradients = False
        self.step = self.run_step() if overrides(module, "training_step") else None
        if self.step is None and getattr(module, "automatic_optimization", False):
            self.needs_gradients = True  # as for a gradient penalty
            self.step = self.run_step()

    def run_step(self, batch: Any = None, replacements: Replacements | None = None) -> Trial | None:
        with torch.set_grad_enabled(self.needs_gradients):
            return self._run(partial(step_loss, self.module), batch, replacements or {})

    def run(self, function: Callable[[Any], Any], replacements: Replacements | None = None) -> Trial | None:
        with torch.no_grad():
            return self._run(function, None, replacements or {})

    def _run(
        self, function: Callable[[Any], Any], batch: Any, replacements: Replacements, *, training: bool = False
    ) -> Trial | None:
        batch = copy_of(self.example if batch is None else batch)
        outputs: dict[str, list[Any]] = defaultdict(list)
        first_inputs: dict[str, Any] = {}

        def note_input(layer: str, _: nn.Module, inputs: tuple[Any, ...]) -> None:
            first_inputs.setdefault(layer, inputs[0] if inputs else None)

        def note(layer: str, output: Any) -> Any:
            output = replacements[layer](output) if layer in replacements else output
            outputs[layer] = [*outputs.pop(layer, []), output]
            return output

        with ExitStack() as stack:
            stack.callback(self._values.restore)
            stack.callback(self._attributes.restore)
            stack.enter_context(own_randomness(0, self.device))
            if training:
                stack.callback(restore_modes, modes_of(self.module))
                self.module.train()
            else:
                stack.enter_context(evaluating(self.module))
            stack.enter_context(unobserved(self.module))
            switched = stack.enter_context(noting_training_mode(self.module, modes_of(self.module)))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for name, layer in self.module.named_modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    stack.enter_context(mapping_output(layer, partial(note, name)))
                    if not list(layer.children()):
                        stack.enter_context(layer.register_forward_pre_hook(partial(note_input, name)))
            before = random_state(self.device)
            try:
                with CrossEntropyWatch(batch) as watch:
                    result = function(batch)
            except Exception as error:
                self.failure = error
                return None
            if switched:
                self.failure = UserError(f"it sets `training` on {switched[0]}")
                return None
            return Trial(result, dict(outputs), first_inputs, watch.predictions, before != random_state(self.device))

    def find_logits(self) -> LogitSource | None:
        step = self.step or self._step_in_training_mode()
        if step is None:
            return None
        positions = {prediction.label_position for prediction in step.predictions}
        position = positions.pop() if len(positions) == 1 else self._label_position()  # the main one of several tasks
        found = step.predictions = [own for own in step.predictions if own.label_position == position]
        if position is None:
            return None
        ignore_index = found[0].ignore_index if found else NO_LABEL

        def source(layer: str | None, in_training_step: bool = True) -> LogitSource:
            return LogitSource(layer, position, ignore_index, in_training_step)

        if self.step is None or step.is_random:
            return self._past_augmentation(step, source(""))
        if self._follows_labels("", position) and self._is_the_only_way("", position):
            return source("")  # whatever the loss adds to them, such as a margin or a prior
        if len(found) == 1:
            layers = [layer for layer in step.outputs if step.only_output(layer) is found[0].logits]
            return source(layers[-1] if layers and found[0].logits.ndim == 2 else None)
        if self._follows_labels("", position):
            return source("")
        direct = self._direct_logits()
        if direct is not None and any(_alike(direct, prediction.logits) for prediction in found):
            return source("", in_training_step=False)
        for layer in reversed(step.outputs):  # a loss written by hand
            if self._follows_labels(layer, position) and self._is_the_only_way(layer, position):
                return source(layer)
        return None

    def _step_in_training_mode(self) -> Trial | None:
        """Some networks return their auxiliary outputs, which the step unpacks, only in training mode."""
        failure = self.failure
        with torch.no_grad():
            trial = self._run(partial(step_loss, self.module), None, {}, training=True)
        self.failure = failure
        return trial

    def _past_augmentation(self, step: Trial, source: LogitSource) -> LogitSource | None:
        """A step that draws random numbers does not show the model on the inputs as they are."""
        if not (step.predictions or self._follows_labels("", source.label_position)):
            return None
        output = step.only_output("") if (direct := self._direct_logits()) is None else direct
        by_forward = output is not None and all(output.shape == found.logits.shape for found in step.predictions)
        return replace(source, layer="" if by_forward else None, in_training_step=False)

    def forward_stands_for_the_step(self) -> bool:
        """Not where the step prepares its inputs first, or finds its logits in layers that `forward` leaves out."""
        forward, step = self.forward, self.step
        if forward is None or step is None:
            return forward is not None
        logits = logits_of(forward.result)
        if step.predictions and not any(
            logits is not None and logits.shape == p.logits.shape for p in step.predictions
        ):
            return False
        if step.is_random:
            layer = next(iter(forward.first_inputs), "")
            return _on_one_scale(forward.first_inputs.get(layer), step.first_inputs.get(layer))
        for layer, (output, *_) in forward.outputs.items():
            in_step = [other for other in step.outputs.get(layer, []) if isinstance(other, Tensor)]
            if isinstance(output, Tensor) and in_step and not any(_equal(output, other) for other in in_step):
                return False
        return True

    def _direct_logits(self) -> Tensor | None:
        logits = logits_of(self.forward.result) if self.forward and self.forward_stands_for_the_step() else None
        return logits if logits is not None and logits.ndim == 2 else None

    def _label_position(self) -> int | None:
        labels = targets_of(self.example)
        positions = (index for index, tensor in enumerate(tensors_in(self.example)) if tensor is labels)
        return next(positions, None) if are_labels(labels) else None

    def _loss_with(
        self, layer: str, favoured: int, labels: Sequence[int], position: int, flip: bool = False, scale: float = 1
    ) -> float:
        """The step's loss when the layer favours one class for all samples, under these labels, with the batch's other
        tensors in reverse if `flip`, and with all parameters times `scale`."""
        original = tensors_in(self.example)[position]

        def changed(tensor: Tensor) -> Tensor:
            if tensor is original:
                return tensor.new_tensor([labels[row % len(labels)] for row in range(len(tensor))]).view_as(tensor)
            return tensor.flip(0) if flip and tensor.ndim else tensor

        def favouring(output: Tensor) -> Tensor:
            scores = 0.9 * F.one_hot(torch.tensor(favoured), output.shape[1]) + 0.1 / output.shape[1]
            return 0 * output + scores.to(output)  # valid as logits and as probabilities

        for parameter in self._parameters_that_may_follow(layer) if scale != 1 else ():
            parameter.data.mul_(scale if parameter.is_floating_point() else 1)
        trial = self.run_step(map_tensors(self.example, changed), {layer: favouring})
        return float("nan") if trial is None or trial.result is None else float(trial.result.detach())

    def _parameters_that_may_follow(self, layer: str) -> list[nn.Parameter]:
        """All but a frozen base's whose layers have ended by then: to write into those would copy the base."""
        ended = list(self.step.outputs) if self.step else [layer]
        later = [self.module.get_submodule(name) for name in ended[ended.index(layer) + 1 :]]
        used_later = {parameter for owner in later for parameter in owner.parameters(recurse=False)}
        return [p for p in self.module.parameters() if p in used_later or not is_large_and_frozen(p)]

    def _two_classes(self, layer: str, position: int) -> tuple[int, int] | None:
        """None unless the layer gives one row of scores for each label."""
        output, labels = self.step.only_output(layer) if self.step else None, tensors_in(self.example)[position]
        if output is None or output.ndim != 2 or len(output) != labels.numel() or not output.is_floating_point():
            return None
        highest = max(1, int(labels.max()))  # on a GPU, a label out of range would end the process
        return (highest - 1, highest) if highest < output.shape[1] else None

    def _follows_labels(self, layer: str, position: int) -> bool:
        """Whether the loss is lowest where the layer's top score and the label agree."""
        classes = self._two_classes(layer, position)
        if classes is None:
            return False
        (aa, ab), (ba, bb) = self._losses_by_agreement(layer, classes, position, scale=1)
        if not (aa < ba and bb < ab and (gain := ab + ba - aa - bb) > 1e-3 * abs(ab + ba)):
            return False
        # A hidden layer can pass that by luck, through the weights after it. Logits have none after them.
        (aa, ab), (ba, bb) = self._losses_by_agreement(layer, classes, position, scale=1.1)
        return math.isclose(ab + ba - aa - bb, gain, rel_tol=0.01)

    def _losses_by_agreement(
        self, layer: str, classes: Sequence[int], position: int, scale: float
    ) -> list[list[float]]:
        """A row for each favoured class, and a column for each label."""
        return [[self._loss_with(layer, top, [label], position, scale=scale) for label in classes] for top in classes]

    def _is_the_only_way(self, layer: str, position: int) -> bool:
        """Whether no branch beside the layer carries a sample's input to its label."""
        classes = self._two_classes(layer, position)
        assert classes is not None
        straight, flipped = (self._loss_with(layer, classes[0], classes, position, flip) for flip in (False, True))
        return abs(straight - flipped) <= 1e-5 * abs(straight)

    def gives_the_output(self, layer: str) -> bool:
        """Whether what the model returns is this layer's output, as it is or after a sigmoid or a softmax."""
        trial = self.forward or self.step
        if trial is None or (output := trial.only_output(layer)) is None:
            return False
        if self.forward or "" in trial.outputs:
            result = logits_of(trial.outputs[""][-1])
        else:  # the step calls the layers itself
            last = next(reversed(trial.outputs))
            result = trial.only_output(last) if list(self.module.get_submodule(last).parameters()) else output
        forms = (output, output.sigmoid(), output.softmax(-1), output.log_softmax(-1))
        return result is not None and any(_equal(form.flatten(), result.flatten()) for form in forms)

    def gives_the_logits(self, head: str, source: LogitSource) -> bool:
        """Whether the logits are this Linear layer's output, up to a temperature and a softmax."""
        generator = torch.Generator().manual_seed(0)

        def noise_like(output: Tensor) -> Tensor:
            return 0 * output + torch.randn(output.shape, generator=generator).to(output)

        # Noise in every Linear layer, since a side branch may start at zero.
        noisy = {name: noise_like for name, layer in self.module.named_modules() if isinstance(layer, nn.Linear)}
        by_forward = self._direct_logits() is not None and source.layer == "" and not source.in_training_step
        trial = self.run(lambda batch: self.module(batch[0]), noisy) if by_forward else self.run_step(None, noisy)
        if trial is None or (output := trial.only_output(head)) is None:
            return False
        if source.layer is None:
            logits = trial.predictions[0].logits if trial.predictions else None
        else:
            logits = logits_of(trial.outputs[source.layer][0])
        return logits is not None and (_alike(output, logits) or _alike(output, logits.log()))


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(
        first.cpu().double(), second.cpu().double(), 1e-4, 1e-6, equal_nan=True
    )


def _on_one_scale(plain: Any, augmented: Any) -> bool:
    """Mixing, cropping and noise keep the inputs' mean and spread roughly; normalising them does not."""
    if not (isinstance(plain, Tensor) and isinstance(augmented, Tensor)) or plain.dtype != augmented.dtype:
        return plain is None
    (spread, mean), (new_spread, new_mean) = (torch.std_mean(x.detach().cpu().double()) for x in (plain, augmented))
    return bool(0.5 * spread <= new_spread <= 1.6 * spread and abs(new_mean - mean) <= 0.5 * spread)


def _alike(first: Tensor, second: Tensor) -> bool:
    """Equal up to a positive factor, and a constant in each row."""
    if first.shape != second.shape:
        return False
    centred = [(logits - logits.mean(1, keepdim=True)).detach().flatten().cpu().double() for logits in (first, second)]
    return bool(F.cosine_similarity(centred[0], centred[1], dim=0) > 1 - 1e-5) or torch.equal(*centred)
