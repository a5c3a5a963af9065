"""Every use of a private name of torch. tests/test_internals.py fails when one goes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.optim import Optimizer

BatchNorm, NormLayer = _BatchNorm, _NormBase
add_each, copy_each, norm_of_each = torch._foreach_add_, torch._foreach_copy_, torch._foreach_norm


def is_persistent(layer: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in layer._non_persistent_buffers_set


def count_hooks(layer: nn.Module) -> int:
    return sum(map(len, (layer._forward_pre_hooks, layer._forward_hooks, layer._backward_hooks)))


def gradient_hooks(parameter: Tensor) -> tuple[Any, Any]:
    """The live dicts of `register_hook` and `register_post_accumulate_grad_hook`; None before the first use."""
    return parameter._backward_hooks, parameter._post_accumulate_grad_hooks


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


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
