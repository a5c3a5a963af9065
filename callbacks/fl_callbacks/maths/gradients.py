"""Corrections to gradients that a backward pass has left."""

from collections.abc import Sequence

import torch
from torch import Tensor


def dense_gradient(parameter: Tensor) -> Tensor | None:
    """A sparse embedding's gradient is made dense first, since a correction reaches all its rows."""
    if parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
    return parameter.grad


@torch.no_grad()
def add_proximal_gradient(parameters: Sequence[Tensor], anchors: Sequence[Tensor], mu: float) -> None:
    """Add mu * (w - anchor) to every gradient that exists."""
    if mu:
        for parameter, anchor in zip(parameters, anchors, strict=True):
            if (gradient := dense_gradient(parameter)) is not None:
                gradient.add_(parameter - anchor, alpha=mu)
