"""Tracing a step with its images in the channels-last layout, in which convolutions and pooling are faster."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fl_common.torch_internals import count_writes

# What these return depends on the layout: a view or a copy, an error, or other random numbers.
DEPEND_ON_THE_LAYOUT = ("view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous", "dropout")


class ChannelsLast(TorchFunctionMode):
    """Every 2D convolution in the block takes its input channels-last. The module's own tensors stay as they are."""

    def __init__(self) -> None:
        super().__init__()
        self._writes: list[tuple[Tensor, int]] = []  # of each tensor that was copied, and of its copy

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(first := args[0], Tensor) and first.ndim == 4:
            if func is torch.conv2d:
                args = (first.contiguous(memory_format=torch.channels_last), *args[1:])
            elif getattr(func, "__name__", "") in DEPEND_ON_THE_LAYOUT and is_channels_last(first):
                args = (copy := first.contiguous(), *args[1:])
                self._writes += [(first, count_writes(first)), (copy, count_writes(copy))]
        return func(*args, **(kwargs or {}))

    def kept_the_meaning_of(self, graph: Any) -> bool:
        """Not if a copy stood for a view through which the step writes, or noise was drawn in another order."""
        if any(count_writes(tensor) != writes for tensor, writes in self._writes):
            return False
        draws = [node for node in graph.graph.nodes if torch.Tag.nondeterministic_seeded in _tags_of(node)]
        drawn = [node.meta.get("val") for node in draws]
        return not any(isinstance(noise, Tensor) and not noise.is_contiguous() for noise in drawn)


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()


def _tags_of(node: Any) -> Any:
    return getattr(node.target, "tags", ())
