"""Seeding, and contexts that leave a model and the random generators as they found them."""

import hashlib
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torchmetrics import Metric

from fl_common.torch_internals import NormLayer, copy_on_write, still_share_memory
from fl_common.torchmetrics_internals import restoring_metric

CPU = torch.device("cpu")
LARGE_BYTES = 1 << 17


def derive_seed(*parts: object) -> int:
    """Return a seed that depends only on the `parts`, such as the run's seed, a round and a purpose."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=7).digest())


def seed_all(seed: int, device: torch.device = CPU) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every backend, which is slow
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


@contextmanager
def own_randomness(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed Python, NumPy and torch for the block, and restore their states afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        try:
            seed_all(seed, device)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def random_state(device: torch.device) -> Any:
    """Equal before and after a block if that drew no random numbers."""
    on_gpu = torch.cuda.get_rng_state(device).tolist() if device.type == "cuda" else None
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist(), on_gpu


def do_nothing(*_: Any, **__: Any) -> None:
    pass


@contextmanager
def patched(owner: object, **attributes: Any) -> Iterator[None]:
    """Set attributes on one object for the block, in front of its class's."""
    own = vars(owner)
    earlier = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - earlier.keys():  # the others keep their places, which a snapshot compares
            own.pop(name, None)
        own.update(earlier)


def norm_layers(module: nn.Module) -> list[nn.Module]:
    """The layers that keep running statistics."""
    return [layer for layer in module.modules() if isinstance(layer, NormLayer) and layer.track_running_stats]


def modes_of(module: nn.Module) -> dict[nn.Module, bool]:
    return {layer: layer.training for layer in module.modules()}


def restore_modes(modes: Mapping[nn.Module, bool]) -> None:
    """Through `train`, from the top down, since a layer may do more there than set its flag."""
    for layer, training in modes.items():
        if layer.training != training:
            layer.train(training)
            layer.training = training


def keeping_its_mode(layer: nn.Module, mode: bool = True) -> nn.Module:
    """Stands in for a layer's `train`."""
    return layer


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode for the block, even if a step begins with `self.train()`. Each layer then gets its own mode back."""
    modes = modes_of(module)
    with ExitStack() as stack:
        stack.callback(restore_modes, modes)
        module.eval()
        for layer in modes:
            stack.enter_context(patched(layer, train=partial(keeping_its_mode, layer)))
        yield


@contextmanager
def noting_training_mode(module: nn.Module, modes: Mapping[nn.Module, bool]) -> Iterator[list[str]]:
    """Yields the names of the layers that run in training mode within the block, though `modes` has them out of it."""
    switched: list[str] = []

    def note(name: str, layer: nn.Module, _: Any) -> None:
        if layer.training and not modes.get(layer, True):
            switched.append(name or type(layer).__name__)

    with ExitStack() as stack:
        for name, layer in module.named_modules():
            if not isinstance(layer, torch.jit.ScriptModule | Metric):
                stack.enter_context(layer.register_forward_pre_hook(partial(note, name)))
        yield switched


@contextmanager
def diverting_wandb(divert: Callable[..., None]) -> Iterator[None]:
    """What code gives straight to `wandb.log` in the block goes to `divert`, with W&B's own function before it."""
    wandb = sys.modules.get("wandb")
    with ExitStack() as stack:
        for owner in (wandb, getattr(wandb, "run", None)):
            if hasattr(owner, "log"):
                stack.enter_context(patched(owner, log=partial(divert, owner.log)))  # type: ignore[union-attr]
        yield


@contextmanager
def unobserved(module: nn.Module) -> Iterator[None]:
    """Let the module's steps run without logging anything or adding to its metrics."""
    with ExitStack() as stack:
        stack.enter_context(diverting_wandb(do_nothing))
        for layer in module.modules():
            if isinstance(layer, Metric):
                stack.enter_context(restoring_metric(layer))
            elif hasattr(type(layer), "log_dict"):
                stack.enter_context(patched(layer, log=do_nothing))
        yield


@contextmanager
def differentiable_in_eval_mode(module: nn.Module) -> Iterator[None]:
    """Eval mode, but for cuDNN's recurrent layers, which refuse a backward pass there: they lose their dropout."""
    with ExitStack() as stack:
        stack.enter_context(evaluating(module))
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase):
                stack.enter_context(patched(layer, training=True, dropout=0.0))
        yield


def is_large_and_frozen(tensor: torch.Tensor) -> bool:
    is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad and not nn.parameter.is_lazy(tensor)
    return is_frozen and tensor.nbytes >= LARGE_BYTES


def spare_copy(tensor: torch.Tensor) -> torch.Tensor:
    """That of a large frozen parameter takes no memory until one of the two is written to."""
    lazy = copy_on_write(tensor) if is_large_and_frozen(tensor) else None
    return tensor.detach().clone() if lazy is None else lazy


class Values:
    """A snapshot of the values of those of the tensors that are dense."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._saved = [(tensor, spare_copy(tensor)) for tensor in tensors if tensor.layout == torch.strided]

    def restore(self) -> None:
        for tensor, value in self._saved:
            if tensor.shape != value.shape:  # as an observer's, which takes its shape from its first batch
                tensor.data = value.clone()
            elif not still_share_memory(tensor, value):
                tensor.data.copy_(value)
