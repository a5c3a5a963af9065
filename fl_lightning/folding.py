"""A faster copy of a model for feature extraction."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fl_common.errors import UserError
from fl_common.probe import Probe
from fl_lightning.core.working_model import copy_of_module
from fl_lightning.trimming import TrimmedConv2d, use_channels_last


@torch.no_grad()
def for_inference(probe: Probe, example: Any, copied: Callable[[], Probe] | None = None) -> Probe:
    """A copy with BatchNorm folded into the convolutions, channels last; or the model itself, if it has no
    convolutions, cannot be copied, or would give other features."""
    if not any(isinstance(layer, nn.Conv2d) for layer in probe.module.modules()):
        return probe
    with ExitStack() as stack, suppress(UserError):
        # cuDNN's default, TF32, rounds too coarsely for the comparison.
        stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
        fast = copied() if copied else probe.on(copy_of_module(probe.module).eval())
        if _fold(fast, example):
            return fast
    return probe


def _fold(fast: Probe, example: Any) -> bool:
    expected = fast.features(example)
    for convolution, norm in _pairs(fast, example):
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        norm.forward = _unchanged
    use_channels_last(fast.module)
    try:
        return torch.allclose(fast.features(example), expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max()))
    except RuntimeError:
        return False  # the model calls view() on its feature maps


def _unchanged(inputs: Tensor) -> Tensor:
    return inputs


def _pairs(probe: Probe, example: Any) -> list[tuple[Any, Any]]:
    """Each convolution whose output goes straight into a BatchNorm."""
    latest: list[Any] = [None, None]
    pairs = []

    def after_convolution(layer: nn.Module, _: Any, output: Tensor) -> None:
        latest[:] = layer, output

    def before_norm(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0] is latest[1]:
            pairs.append((latest[0], layer))

    with ExitStack() as stack:
        for layer in probe.module.modules():
            if type(layer) in (nn.Conv2d, TrimmedConv2d):
                stack.enter_context(layer.register_forward_hook(after_convolution))
            elif type(layer) is nn.BatchNorm2d and layer.track_running_stats:
                stack.enter_context(layer.register_forward_pre_hook(before_norm))
        probe.features(example)
    return pairs
