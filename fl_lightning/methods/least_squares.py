"""The sums from which AFL and Refit solve for a head, on their way from the clients to the server."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_callbacks.maths import analytic
from fl_lightning.authoring import Message, UserError

Classifier = Literal["least_squares", "lda"]
CLASSIFIERS = ("least_squares", "lda")
MOMENTS = ("gram", "cross")  # their entries differ in size as the squares of the features do


def client_sums(
    batches: Iterable[tuple[Tensor, Tensor]], head: nn.Linear, *, with_counts: bool = False
) -> dict[str, Any]:
    """X'X and X'Y of the head's inputs, which are the last columns of the features; and each class's count."""
    size = head.in_features
    gram, cross, counts = torch.zeros(()), torch.zeros(()), torch.zeros(())
    for features, labels in batches:
        own = analytic.moments(features[:, -size:], labels, head.out_features)
        gram, cross = own[0] + gram, own[1] + cross
        if with_counts:
            counts = F.one_hot(labels[labels != analytic.IGNORED_LABEL], head.out_features).double().sum(0) + counts
    sums = {"gram": triangle_of(gram), "cross": cross}
    return sums | {"counts": counts} if with_counts else sums


def require_bias(head: nn.Linear, method: str) -> None:
    if head.bias is None:
        raise UserError(
            f"An LDA head needs a bias, and this model's head has none. Set {method}.classifier to least_squares."
        )


def pooled_moments(summed: Message) -> tuple[Tensor, Tensor]:
    return from_triangle(summed["gram"], len(summed["cross"])), summed["cross"]


def triangle_of(gram: Tensor) -> Tensor:
    """X'X is symmetric, so half of it goes up."""
    return gram[*torch.triu_indices(len(gram), len(gram))]


def from_triangle(triangle: Tensor, size: int) -> Tensor:
    rows, columns = torch.triu_indices(size, size)
    gram = triangle.new_zeros(size, size)
    gram[rows, columns] = gram[columns, rows] = triangle
    return gram
