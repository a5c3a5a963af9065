"""Removing the taps of convolutions that only ever meet padding."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim
from torch.overrides import TorchFunctionMode

from fl_common.capture import leaves_of
from fl_common.isolation import evaluating, own_randomness
from fl_common.torch_internals import ConvertsItsState, padding_of

CONVOLUTIONS: dict[type, Any] = {nn.Conv1d: F.conv1d, nn.Conv2d: F.conv2d, nn.Conv3d: F.conv3d}
# Optimisers that treat each weight by itself, and so take the same steps on a part of a kernel.
ELEMENTWISE = (
    optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam, optim.Adagrad, optim.Adadelta,
    optim.RMSprop, optim.Rprop, optim.ASGD,
)  # fmt: skip
SAME_AFTER_TRIMMING = ("device", "dtype", "is_cuda", "is_cpu", "requires_grad")
_TWO_BY_TWO = [
    torch.kron(matrix := torch.tensor(rows, dtype=torch.float32), matrix)
    for rows in ([[1, 0], [1, 1], [0, 1]], [[1, -1, 0], [0, 1, 0], [0, -1, 1]], [[0, 1, 1], [1, 1, 0]])
]


def use_channels_last(model: nn.Module) -> None:
    """Max pooling is ten times as fast in this layout on a CPU. Trimmed kernels keep the layout that suits them."""
    for layer in model.modules():
        if type(layer) is nn.Conv2d:
            layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)


def trim_convolutions(model: nn.Module, *example: Any) -> int:
    """Shrink, in place, the convolution kernels that are larger than their input. Return the number of weights dropped.

    The dropped weights only ever meet padding, so outputs and gradients stay the same up to rounding. `state_dict`
    keeps the full kernels, but weight decay no longer reaches the dropped weights. Call it before making an optimiser.
    A kernel that `forward` also reads in another way stays whole. Any other code, such as a hook, finds only the kept
    weights in `layer.weight`.

    Args:
        model: The model to change.
        example: The arguments with which to call the model, to find the size of each layer's input.
    """

    def run(watch: AbstractContextManager[Any]) -> None:
        with evaluating(model), watch:
            model(*example)

    return trim_for(model, run)


class _WeightUses(TorchFunctionMode):
    """Counts the operations that read each parameter's values or shape."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[int] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = func.__self__.__name__ if getattr(func, "__name__", "") == "__get__" else None
        if attribute not in SAME_AFTER_TRIMMING:
            self.counts.update(id(own) for own in leaves_of([args, kwargs]) if isinstance(own, nn.Parameter))
        return func(*args, **(kwargs or {}))


def trim_for(model: nn.Module, run: Callable[[AbstractContextManager[Any]], None]) -> int:
    """By the inputs that its layers get in `run`, which uses the model within the context that it is given.

    A kernel that anything but its convolution reads there, such as a penalty on its norm, stays whole.
    """
    uses = _WeightUses()
    sizes: dict[Any, list[tuple[int, ...]]] = defaultdict(list)  # of each call
    owners = [id(parameter) for layer in model.modules() for parameter in layer.parameters(recurse=False)]

    def record(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        sizes[layer].append(tuple(inputs[0].shape[-len(layer.kernel_size) :]))

    with ExitStack() as stack, torch.no_grad(), own_randomness(0):
        for layer in model.modules():
            is_ordinary = type(layer) in CONVOLUTIONS and layer.padding_mode == "zeros"
            if is_ordinary and owners.count(id(getattr(layer, "weight", None))) == 1:
                stack.enter_context(layer.register_forward_pre_hook(record))
        run(uses)
    return sum(
        _trim(layer, seen[0])
        for layer, seen in sizes.items()
        if len(set(seen)) == 1 and uses.counts[id(layer.weight)] == len(seen)
    )


def trimmed_layers(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, _Trimmed)}


def has_dropped_weights(model: nn.Module) -> bool:
    return any(vars(layer)["_full"] is not None for layer in trimmed_layers(model).values())


def _trim(layer: Any, size: tuple[int, ...]) -> int:
    window, positions = [slice(None), slice(None)], 1
    pads: list[int] = []
    padding = padding_of(layer)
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
    is_two_by_two = (size, layer.kernel_size, layer.stride, layer.dilation, pads) == (
        (2, 2),
        (3, 3),
        (1, 1),
        (1, 1),
        [1] * 4,
    )
    form = "linear" if is_linear else "two by two" if is_two_by_two and layer.groups == 1 else "convolution"
    if kept.shape == full.shape and form == "convolution":
        return 0
    kept = kept.clone(memory_format=torch.contiguous_format)
    if form == "two by two":
        kept = kept.permute(2, 3, 0, 1).contiguous().permute(2, 3, 0, 1)  # each tap's matrix in one piece
    layer.weight = nn.Parameter(kept, layer.weight.requires_grad)
    vars(layer).update(_size=size, _window=tuple(window), _pads=pads, _form=form)
    vars(layer)["_full"] = None if kept.shape == full.shape else full.cpu()
    layer.__class__ = {nn.Conv1d: TrimmedConv1d, nn.Conv2d: TrimmedConv2d, nn.Conv3d: TrimmedConv3d}[type(layer)]
    return int(full.numel() - kept.numel())


def _two_by_two(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A padded 3 x 3 convolution of 2 x 2 maps in 9 matrix products, where the direct form has 36.

    Along one axis y0 = w1 x0 + w2 x1 and y1 = w0 x0 + w1 x1, which three products give: with m = w1 (x0 + x1),
    y0 = m + (w2 - w1) x1 and y1 = m + (w0 - w1) x0.
    """
    of_inputs, of_taps, of_products = (matrix.to(weight.dtype) for matrix in _TWO_BY_TWO)
    taps = (of_taps @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(9, *weight.shape[:2])
    sums = (of_inputs @ inputs.permute(2, 3, 0, 1).reshape(4, -1)).view(9, *inputs.shape[:2])
    outputs = (of_products @ (taps @ sums.mT).view(9, -1)).view(2, 2, len(weight), -1).permute(3, 2, 0, 1)
    layout = torch.contiguous_format if inputs.is_contiguous() else torch.channels_last
    return (outputs if bias is None else outputs + bias[:, None, None]).contiguous(memory_format=layout)


class _Trimmed(ConvertsItsState):
    """`weight` is the live window of the kernel; `_full` keeps any rest, for saving and for inputs of other sizes."""

    def forward(self: Any, inputs: Tensor) -> Any:
        axes = len(self._size)
        if inputs.shape[-axes:] != self._size:
            return self._convolve(inputs, self._whole_kernel(), self.bias)
        if self._form == "two by two":
            pays = inputs.ndim == 4 and inputs.is_cpu and not torch.is_autocast_enabled("cpu")
            return (_two_by_two if pays else self._convolve)(inputs, self.weight, self.bias)
        inputs = F.pad(inputs, self._pads) if any(self._pads) else inputs
        if self._form == "linear":  # one output position, for which a matrix product is much faster
            return F.linear(inputs.flatten(-axes - 1), self.weight.flatten(1), self.bias)[(..., *[None] * axes)]
        return self._convolve(inputs, self.weight, self.bias, padding=0)

    def _convolve(self: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, padding: Any = None) -> Any:
        convolve = CONVOLUTIONS[type(self).__bases__[1]]
        padding = self.padding if padding is None else padding
        return convolve(inputs, weight, bias, self.stride, padding, self.dilation, self.groups)

    def _whole_kernel(self: Any) -> Any:
        if self._full is None:
            return self.weight.contiguous()
        kernel = self._full.to(self.weight, copy=True)
        kernel[self._window] = self.weight
        return kernel

    def after_saving(self: Any, state: dict[str, Any], prefix: str) -> None:
        state[f"{prefix}weight"] = self._whole_kernel().detach()

    def before_loading(self: Any, state: dict[str, Any], prefix: str) -> None:
        kernel = state.get(f"{prefix}weight")
        if self._full is not None and kernel is not None and kernel.shape == self._full.shape:
            self._full, state[f"{prefix}weight"] = kernel.detach().to("cpu", copy=True), kernel[self._window]


class TrimmedConv1d(_Trimmed, nn.Conv1d):  # type: ignore[misc]
    pass


class TrimmedConv2d(_Trimmed, nn.Conv2d):  # type: ignore[misc]
    pass


class TrimmedConv3d(_Trimmed, nn.Conv3d):  # type: ignore[misc]
    pass
