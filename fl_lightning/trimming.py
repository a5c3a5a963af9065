"""Removing the taps of convolutions that only ever meet padding."""

from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_callbacks.isolation import evaluating, own_randomness

CONVOLUTIONS: dict[type, Any] = {nn.Conv1d: F.conv1d, nn.Conv2d: F.conv2d, nn.Conv3d: F.conv3d}


def trim_convolutions(model: nn.Module, *example: Any) -> int:
    """Shrink, in place, the kernels that overhang their input when the model runs on `example`.

    Outputs and gradients stay the same up to rounding, and `state_dict` keeps the full kernels. The dropped taps no
    longer train, so weight decay leaves them as they are. Call it before making an optimiser. Returns the number of
    weights dropped.
    """
    sizes: dict[Any, set[tuple[int, ...]]] = defaultdict(set)
    owners = [id(parameter) for layer in model.modules() for parameter in layer.parameters(recurse=False)]

    def record(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        sizes[layer].add(tuple(inputs[0].shape[-len(layer.kernel_size) :]))

    with ExitStack() as stack, torch.no_grad(), evaluating(model), own_randomness(0):
        for layer in model.modules():
            is_plain = type(layer) in CONVOLUTIONS and layer.padding_mode == "zeros" and "weight" in layer._parameters
            if is_plain and owners.count(id(layer.weight)) == 1:
                stack.enter_context(layer.register_forward_pre_hook(record))
        model(*example)
    return sum(_trim(layer, *seen) for layer, seen in sizes.items() if len(seen) == 1)


def _trim(layer: Any, size: tuple[int, ...]) -> int:
    window, pads, positions = [slice(None), slice(None)], [], 1
    padding = layer._reversed_padding_repeated_twice[::-1]  # after and before, for each axis
    for axis, length in enumerate(size):
        taps, stride, dilation = layer.kernel_size[axis], layer.stride[axis], layer.dilation[axis]
        after, before = padding[2 * axis : 2 * axis + 2]
        outputs = (length + before + after - dilation * (taps - 1) - 1) // stride + 1
        live = [
            tap
            for tap in range(taps)
            if any(0 <= at * stride + tap * dilation - before < length for at in range(outputs))
        ]
        if not live:
            return 0
        window.append(slice(live[0], live[-1] + 1))
        before -= live[0] * dilation
        pads = [before, (outputs - 1) * stride + (live[-1] - live[0]) * dilation + 1 - length - before, *pads]
        positions *= outputs
    full = layer.weight.detach()
    kept = full[tuple(window)]
    is_linear = positions == 1 and layer.groups == 1 and set(layer.dilation) == {1}
    if kept.shape == full.shape and not is_linear:
        return 0
    layer.weight = nn.Parameter(kept.clone(memory_format=torch.contiguous_format), layer.weight.requires_grad)
    vars(layer).update(_size=size, _window=tuple(window), _pads=pads, _is_linear=is_linear, _full=full.cpu())
    layer.__class__ = {nn.Conv1d: TrimmedConv1d, nn.Conv2d: TrimmedConv2d, nn.Conv3d: TrimmedConv3d}[type(layer)]
    return int(full.numel() - kept.numel())


class _Trimmed:
    """`weight` is the live window of the kernel; `_full` keeps the rest for saving and for inputs of other sizes."""

    def forward(self: Any, inputs: Tensor) -> Any:
        axes = len(self._size)
        if inputs.shape[-axes:] != self._size:
            return self._conv_forward(inputs, self._whole_kernel(), self.bias)
        inputs = F.pad(inputs, self._pads) if any(self._pads) else inputs
        if self._is_linear:  # one output position, for which a matrix product is much faster
            return F.linear(inputs.flatten(-axes - 1), self.weight.flatten(1), self.bias)[(..., *[None] * axes)]
        return CONVOLUTIONS[type(self).__bases__[1]](
            inputs, self.weight, self.bias, self.stride, 0, self.dilation, self.groups
        )

    def _whole_kernel(self: Any) -> Any:
        kernel = self._full.to(self.weight, copy=True)
        kernel[self._window] = self.weight
        return kernel

    def _save_to_state_dict(self: Any, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self._whole_kernel().detach()

    def _load_from_state_dict(self: Any, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if (kernel := state.get(f"{prefix}weight")) is not None and kernel.shape == self._full.shape:
            self._full, state[f"{prefix}weight"] = kernel.detach().to("cpu", copy=True), kernel[self._window]
        nn.Module._load_from_state_dict(self, state, prefix, *arguments)


class TrimmedConv1d(_Trimmed, nn.Conv1d):  # type: ignore[misc]
    pass


class TrimmedConv2d(_Trimmed, nn.Conv2d):  # type: ignore[misc]
    pass


class TrimmedConv3d(_Trimmed, nn.Conv3d):  # type: ignore[misc]
    pass
