"""Seeding, and contexts that leave a model and the random generators as they found them."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torchmetrics import Metric

CPU = torch.device("cpu")


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=7).digest())


def seed_all(seed: int, device: torch.device = CPU) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every backend, which is slow
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


@contextmanager
def own_randomness(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed Python, NumPy and torch for the block, and put their states back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        try:
            seed_all(seed, device)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def norm_layers(module: nn.Module) -> list[nn.Module]:
    """The layers that keep running statistics."""
    return [layer for layer in module.modules() if isinstance(layer, _NormBase) and layer.track_running_stats]


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode for the block; each layer then gets its own mode back."""
    training = [layer for layer in module.modules() if layer.training]
    for layer in training:
        layer.training = False
    try:
        yield
    finally:
        for layer in training:
            layer.training = True


@contextmanager
def unobserved(module: nn.Module) -> Iterator[None]:
    """Let the module's steps run without logging anything or adding to its metrics."""
    own_log = module.__dict__.get("log")
    metrics = [
        (metric, metric._copy_state_dict(), metric._update_count, metric.dist_sync_on_step)
        for metric in module.modules()
        if isinstance(metric, Metric)
    ]
    module.__dict__["log"] = lambda *args, **kwargs: None
    for metric, *_ in metrics:
        metric.dist_sync_on_step = False
    try:
        yield
    finally:
        del module.__dict__["log"]
        if own_log is not None:
            module.__dict__["log"] = own_log
        for metric, state, count, syncs in metrics:
            metric.__dict__.update(state, _update_count=count, _computed=None, dist_sync_on_step=syncs)


@contextmanager
def restoring_weights(module: nn.Module) -> Iterator[None]:
    """Put back every parameter and buffer after the block."""
    saved = [(tensor, tensor.detach().clone()) for tensor in (*module.parameters(), *module.buffers())]
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, value in saved:
                tensor.copy_(value)
