"""A step as one function over fixed tensors: compiled on a CPU, and replayed as a CUDA graph on a GPU."""

import pickle
import random
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fl_common.attributes import Attributes
from fl_common.channels_last import ChannelsLast, is_channels_last
from fl_common.isolation import Values, own_randomness
from fl_common.steps import copy_of, map_tensors
from fl_common.torch_internals import compiled_by_inductor, copy_each, gradient_hooks, traced
from fl_common.update_fusion import take_out_matrix_updates

Step = Callable[[Any], list[Tensor]]  # from a batch; it changes the fixed tensors in place
WARM_UP_STEPS = 3  # before a CUDA graph is recorded, so that cuDNN and cuBLAS have made their plans
# Of the self-check. Adam turns a gradient that is all rounding into a whole step, and bf16 has three digits.
TOLERANCE, LOOSE_TOLERANCE = 0.01, 0.1
READS_VALUES = ("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__", "__index__")


class NotCapturable(Exception):
    """Its text says why, as a clause about the step."""


def leaves_of(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping | list | tuple):
        return [
            leaf for member in (batch.values() if isinstance(batch, Mapping) else batch) for leaf in leaves_of(member)
        ]
    return [batch]


def form_of(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return [(name, form_of(member)) for name, member in batch.items()]
    if isinstance(batch, list | tuple):
        return list(map(form_of, batch))
    return (batch.shape, batch.dtype) if type(batch) is Tensor and batch.layout == torch.strided else None


class CapturedStep:
    """Runs batches of the form of the first example without Python. Making it leaves every tensor as it was.

    `step` must read nothing that changes but its batch, the module's parameters and buffers, and `others`.
    """

    def __init__(self, step: Step, module: nn.Module, others: Sequence[Tensor], examples: Sequence[Any]) -> None:
        """There are two `examples`, of one form."""
        if None in leaves_of(form := form_of(examples[0])):
            raise NotCapturable("its batches hold more than dense tensors")
        if any(gradient_hooks(parameter)[1] for parameter in module.parameters()):
            raise NotCapturable("a parameter has a hook from register_post_accumulate_grad_hook")
        self._form, self._batch = form, leaves_of(copy_of(examples[0]))
        fixed = [*module.parameters(), *module.buffers(), *others]
        before = Values(tensor for tensor in fixed if tensor.requires_grad or not isinstance(tensor, nn.Parameter))
        try:
            with own_randomness(0, fixed[0].device):
                first, second = _traces(step, module, fixed, examples)
                _check_alike(first, second)
                self._replay = _replaying(second, [*(tensor.detach() for tensor in fixed), *self._batch])
                self(examples[0])  # some operators fail only now, such as an LSTM's on a CPU
        except NotCapturable:
            raise
        except Exception as error:  # of the user's step under tracing, or of a compiler
            reason = next(filter(None, str(error).strip().splitlines()), "")
            if "_local_scalar_dense" in reason:
                raise NotCapturable("one of its operators reads a tensor's value, as one_hot does on a CPU") from error
            reason = textwrap.shorten(reason, 200)
            raise NotCapturable(f"torch could not capture it ({type(error).__name__}: {reason})") from error
        finally:
            before.restore()

    def fits(self, batch: Any) -> bool:
        return bool(form_of(batch) == self._form)

    def __call__(self, batch: Any) -> list[Tensor]:
        """The next call overwrites what this one returns."""
        with torch.no_grad():
            copy_each(self._batch, leaves_of(batch))
            return self._replay()


class _OnlyWhatATraceRepeats(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in READS_VALUES:
            raise NotCapturable(f"it reads a tensor's value in Python, by {name.strip('_')}")
        if name == "__set__" and func.__self__.__name__ == "data" and not _is_the_same_memory(*args):
            raise NotCapturable("it assigns to a tensor's .data. Write into the tensor instead, as with copy_")
        return func(*args, **(kwargs or {}))


def _is_the_same_memory(tensor: Tensor, other: Tensor) -> bool:
    """As after `weight.data *= mask`."""
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) == (other.data_ptr(), other.shape, other.stride())


def _traces(step: Step, module: nn.Module, fixed: Sequence[Tensor], examples: Sequence[Any]) -> list[Any]:
    """In the channels-last layout, unless the step can tell the difference, or has chosen that layout itself."""
    if not any(map(is_channels_last, [*fixed, *leaves_of(examples[0])])):
        layout = ChannelsLast()
        with suppress(RuntimeError):  # as of an operator that does not take this layout
            graphs = [_trace(step, module, fixed, example, layout) for example in examples]
            if all(map(layout.kept_the_meaning_of, graphs)):
                return graphs
    return [_trace(step, module, fixed, example, nullcontext()) for example in examples]


def _trace(
    step: Step, module: nn.Module, fixed: Sequence[Tensor], example: Any, layout: AbstractContextManager[Any]
) -> Any:
    batch, attributes, drawn = copy_of(example), Attributes(module), _pythons_random_state()

    def with_all_as_arguments(*_: Tensor) -> list[Tensor]:
        with _OnlyWhatATraceRepeats(), layout:
            return step(map_tensors(batch, lambda tensor: tensor))  # new containers, since a step may pop its labels

    try:
        graph = traced(with_all_as_arguments, [*fixed, *leaves_of(batch)])
        if not attributes.holds_the_same_objects() or any(attributes.changed_values()):
            settings, others = attributes.changes()
            in_place = [f"{path}/{name}".strip("/") for _, path, name in attributes.changed_values()[0]]
            names = [*(name for _, name in settings), *others, *in_place, "a counter or a torchmetrics Metric"]
            raise NotCapturable(f"it changes the module's attributes, such as {names[0]}")
    finally:
        attributes.restore()
    if _pythons_random_state() != drawn:
        raise NotCapturable("it draws random numbers from Python or NumPy")
    return graph


def _pythons_random_state() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _check_alike(first: Any, second: Any) -> None:
    """Two steps on different batches and weights must have run the same operators with the same constants."""
    if first.code != second.code:
        raise NotCapturable("it does not run the same operators each time")
    for node in second.graph.nodes:
        if node.op == "get_attr" and not isinstance(getattr(second, node.target), Tensor):
            raise NotCapturable("it passes an operator an object of its own, such as a torch.Generator")
        if node.op == "get_attr" and not torch.equal(getattr(first, node.target), getattr(second, node.target)):
            raise NotCapturable("it makes tensors from values that Python holds")
        if torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ()) and not _picks_by_position(node):
            raise NotCapturable(f"a shape in it depends on the data, by {node.target}")


def _picks_by_position(node: Any) -> bool:
    """And not by a mask."""
    if node.target != torch.ops.aten.index.Tensor:
        return False
    return all(index.meta["val"].dtype not in (torch.bool, torch.uint8) for index in node.args[1] if index is not None)


def _replaying(graph: Any, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
    finish = take_out_matrix_updates(graph, tensors)
    with torch.no_grad():
        if tensors[0].is_cuda:
            return _as_cuda_graph(lambda: finish(graph(*tensors)), tensors[0].device)
        compiled = compiled_by_inductor(graph, tensors)
        return lambda: finish(compiled(*tensors))


def _as_cuda_graph(run: Callable[[], list[Tensor]], device: torch.device) -> Callable[[], list[Tensor]]:
    stream, recording = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            run()
    torch.cuda.current_stream(device).wait_stream(stream)
    # NCCL's watchdog thread may call CUDA meanwhile.
    with torch.cuda.graph(recording, stream=stream, capture_error_mode="thread_local"):
        outputs = run()

    def replay() -> list[Tensor]:
        recording.replay()
        return outputs

    return replay


def check_agreement(eager: Mapping[str, Tensor], captured: Mapping[str, Tensor], tolerance: float) -> None:
    """Each entry, such as the change of all the weights, may be off by that share of its norm."""
    if lacking := sorted(eager.keys() ^ captured.keys()):
        raise NotCapturable(f"captured, it gives other results: only one of the two steps changes {lacking[0]}")
    for name, expected in eager.items():
        error, size = float((captured[name] - expected).double().norm()), float(expected.double().norm())
        if not error <= tolerance * size + 1e-9:
            raise NotCapturable(f"captured, it gives other results: {name} is off by {error / (size or 1):.1%}")
