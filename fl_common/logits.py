"""Knowing a module's logits by watching what its step hands to cross-entropy."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fl_common.steps import mapping_output, tensors_in

NO_LABEL = -100  # torch's default ignore_index


def logits_of(output: Any) -> Tensor | None:
    """The tensor that a `forward` returned, alone, first of several, or under "logits"."""
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    return output if isinstance(output, Tensor) else None


@dataclass
class Prediction:
    logits: Tensor  # with the classes on axis 1
    labels: Tensor
    label_position: int  # among the batch's tensors
    ignore_index: int = NO_LABEL


class CrossEntropyWatch(TorchFunctionMode):
    """Collects the calls of `cross_entropy` and `nll_loss` whose target is one of the batch's tensors. A contrastive
    loss or a pseudo-label makes its own target, and says nothing about accuracy."""

    def __init__(self, batch: Any) -> None:
        super().__init__()
        self._in_batch = tensors_in(batch)
        # Each tensor that stems from one of the batch's and has its size, kept so that its id stays its own.
        self._origins = {id(tensor): (position, tensor) for position, tensor in enumerate(self._in_batch)}
        self.predictions: list[Prediction] = []
        self.scored_a_part = False  # whether a call had a target that is none of the batch's tensors

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss):
            logits, target = args[:2]
            position = self._position_of(target) if logits.ndim > 1 and logits.shape[1] > 1 else None
            self.scored_a_part |= position is None
            if position is not None and not any(logits is earlier.logits for earlier in self.predictions):
                self.predictions.append(Prediction(logits, target, position, kwargs.get("ignore_index", NO_LABEL)))
        result = func(*args, **kwargs)
        origin = self._origins.get(id(args[0])) if args and isinstance(result, Tensor) else None
        if origin and result.numel() == origin[1].numel() and not (result.is_floating_point() and result.ndim > 2):
            self._origins[id(result)] = origin[0], result
        return result

    def _position_of(self, target: Tensor) -> int | None:
        if target.is_floating_point() or id(target) not in self._origins:
            return None
        position = self._origins[id(target)][0]
        is_unchanged = (self._in_batch[position].flatten().to(target.device) == target.flatten()).all()
        return position if is_unchanged else None


@dataclass(frozen=True)
class LogitSource:
    """Where a classifier's logits are."""

    layer: str | None  # the layer that returns them; None if only cross-entropy sees them
    label_position: int
    ignore_index: int = NO_LABEL
    in_training_step: bool = True  # false if that step augments its inputs, so that `forward` must be called

    @contextmanager
    def watching(self, module: nn.Module, batch: Any) -> Iterator["Sighting"]:
        sighting = Sighting(self, tensors_in(batch), CrossEntropyWatch(batch))
        with ExitStack() as stack:
            stack.enter_context(sighting.watch)
            if self.layer is not None:
                stack.enter_context(mapping_output(module.get_submodule(self.layer), sighting.note))
            yield sighting


@dataclass
class Sighting:
    """What one step showed of the logits."""

    source: LogitSource
    batch_tensors: list[Tensor]
    watch: CrossEntropyWatch
    outputs: list[Tensor | None] = field(default_factory=list)

    def note(self, output: Any) -> Any:
        self.outputs.append(logits_of(output))
        return output

    def prediction(self) -> Prediction | None:
        """None if the step showed no logits, or several that could be meant."""
        position = self.source.label_position
        if len(self.outputs) == 1 and position < len(self.batch_tensors):
            logits, labels = self.outputs[0], self.batch_tensors[position].flatten()
            if logits is not None and logits.shape[:-1] == labels.shape and not self._may_be_masked(labels):
                return Prediction(logits, labels.long(), position, self.source.ignore_index)
        found = [prediction for prediction in self.watch.predictions if prediction.label_position == position]
        return found[0] if len(found) == 1 else None

    def _may_be_masked(self, labels: Tensor) -> bool:
        """The nodes of one graph are split by masks, and an accuracy over all would count the training nodes."""
        masks = (tensor for tensor in self.batch_tensors if tensor.dtype == torch.bool and tensor is not labels)
        return self.watch.scored_a_part and any(mask.shape == labels.shape for mask in masks)


def count_hits(prediction: Prediction) -> Tensor:
    """For each class, the samples that are right and all its samples."""
    guesses, labels = prediction.logits.argmax(1).flatten().cpu(), prediction.labels.flatten().cpu()
    counted = (labels >= 0) & (labels != prediction.ignore_index)
    total = labels[counted].bincount(minlength=prediction.logits.shape[1])
    return torch.stack([labels[counted & (guesses == labels)].bincount(minlength=len(total)), total], 1)
