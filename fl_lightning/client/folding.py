"""A faster copy of a model for feature extraction."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fl_callbacks._helpers.probe import Probe
from fl_lightning.client import stand_in
from fl_lightning.trimming import TrimmedConv2d, use_channels_last


@torch.no_grad()
def for_inference(probe: Probe, example: Any) -> Probe:
    """BatchNorm folded into the convolutions, channels last; or a plain copy, if that would change the features."""

    def copied() -> Probe:
        module: Any = copy.deepcopy(probe.module).eval().requires_grad_(False)
        stand_in.attach(module)
        return probe.on(module)

    fast = copied()
    expected = fast.features(example)
    for convolution, norm in _pairs(fast, example):
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        norm.forward = _unchanged
    use_channels_last(fast.module)
    try:
        if torch.allclose(fast.features(example), expected, rtol=1e-3, atol=1e-4 * float(expected.abs().max())):
            return fast
    except RuntimeError:
        pass  # the model calls view() on its feature maps
    return copied()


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
