"""The sums from which AFL and Refit solve for a head, on their way from the clients to the server."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fl_callbacks.maths import analytic
from fl_lightning.core.messages import Message


def client_sums(batches: Iterable[tuple[Tensor, Tensor]], head: nn.Linear) -> dict[str, Any]:
    """X'X and X'Y of the head's inputs, which are the last columns of the features."""
    size = head.in_features
    gram, cross = torch.zeros(()), torch.zeros(())
    for features, labels in batches:
        own = analytic.moments(features[:, -size:], labels, head.out_features)
        gram, cross = own[0] + gram, own[1] + cross
    # X'X is symmetric, so half of it goes up.
    return {"gram": gram[*torch.triu_indices(size, size)], "cross": cross}


def pooled_moments(summed: Message) -> tuple[Tensor, Tensor]:
    triangle, cross = summed["gram"], summed["cross"]
    rows, columns = torch.triu_indices(len(cross), len(cross))
    gram = triangle.new_zeros(len(cross), len(cross))
    gram[rows, columns] = gram[columns, rows] = triangle
    return gram, cross
