"""Every use of a private name of torch. tests/common/test_internals.py fails when one goes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.optim import Optimizer
from torch.utils.data import DataLoader

BatchNorm, NormLayer = _BatchNorm, _NormBase


def add_each(tensors: list[Tensor], others: list[Any], alpha: float = 1) -> None:
    if tensors:
        torch._foreach_add_(tensors, others, alpha=alpha)


def copy_each(tensors: list[Tensor], others: list[Tensor]) -> None:
    if tensors:
        torch._foreach_copy_(tensors, others)


def norm_of_all(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors, 2)).double().norm() if tensors else torch.zeros(())


def count_writes(tensor: Tensor) -> int:
    """In place, to it or to a view of it."""
    return tensor._version


def is_persistent(layer: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in layer._non_persistent_buffers_set


def own_tensors(layer: nn.Module) -> list[list[tuple[str, Tensor]]]:
    """Its parameters and its buffers. `named_parameters` is too slow to call for every layer and client."""
    holders: list[Any] = [layer._parameters, layer._buffers]
    return [[(name, tensor) for name, tensor in own.items() if tensor is not None] for own in holders]


def count_hooks(layer: nn.Module) -> int:
    return sum(map(len, (layer._forward_pre_hooks, layer._forward_hooks, layer._backward_hooks)))


def gradient_hooks(parameter: Tensor) -> tuple[Any, Any]:
    """The live dicts of `register_hook` and `register_post_accumulate_grad_hook`; None before the first use."""
    return parameter._backward_hooks, parameter._post_accumulate_grad_hooks


def has_forward_pre_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_pre_hooks)


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def iterates_its_own_way(loader: DataLoader[Any]) -> bool:
    return (
        type(loader).__iter__ is not DataLoader.__iter__ or type(loader)._get_iterator is not DataLoader._get_iterator
    )


def copy_on_write(tensor: Tensor) -> Tensor | None:
    """A copy that takes no memory until either is written to; None if torch does not own the tensor's memory."""
    try:
        return torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return None


def still_share_memory(tensor: Tensor, copy: Tensor) -> bool:
    """`data_ptr` would count as a write."""
    return torch._C._data_address(tensor) == torch._C._data_address(copy)  # type: ignore[attr-defined]


def padding_of(convolution: Any) -> list[int]:
    """After and before, for each axis."""
    return list(convolution._reversed_padding_repeated_twice[::-1])


class ConvertsItsState:
    """For a layer whose `state_dict` differs from its tensors."""

    def after_saving(self, state: dict[str, Any], prefix: str) -> None:
        raise NotImplementedError

    def before_loading(self, state: dict[str, Any], prefix: str) -> None:
        raise NotImplementedError

    def _save_to_state_dict(self: Any, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)
        self.after_saving(destination, prefix)

    def _load_from_state_dict(self: Any, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        self.before_loading(state, prefix)
        nn.Module._load_from_state_dict(self, state, prefix, *arguments)


@contextmanager
def default_process_group(group: Any) -> Iterator[None]:
    """With None, `torch.distributed.is_initialized()` is false in the block."""
    world = dist.distributed_c10d._world
    earlier, world.default_pg = world.default_pg, group
    try:
        yield
    finally:
        world.default_pg = earlier


def traced(function: Callable[..., Any], tensors: Sequence[Tensor]) -> Any:
    """The operators that the function runs on these tensors, the backward pass's too, as a GraphModule."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function)(*tensors)


def compiled_by_inductor(graph: Any, tensors: Sequence[Tensor]) -> Callable[..., Any]:
    """It draws torch's own random numbers, and starts no process or thread that a later fork would lose."""
    import torch._inductor

    for node in graph.graph.nodes:
        node.meta.clear()  # the compiler works out shapes by itself, and refuses those of another trace
    options = {"cpp_wrapper": True, "fallback_random": True, "compile_threads": 1}
    return torch._inductor.compile(graph, list(tensors), options)  # type: ignore[no-any-return]
