"""AFL's head from one noisy release of X'X and X'Y."""

import math

import torch
from torch import Tensor

from fl_lightning.authoring import Message, Secret
from fl_lightning.methods.least_squares import pooled_moments

# Fixed on held-out CIFAR-100 training images, and the same for all data.
GRAM_SHARE = 0.3  # of the budget; X'Y gets the rest
CENTRING = 0.9  # features after a ReLU spend much of their length on their common level, which tells little
RIDGE = 0.5  # as a multiple of the largest eigenvalue that the noise alone is expected to have


def _centred(rows: Tensor) -> Tensor:
    """A symmetric, invertible map of each row by itself."""
    return rows - CENTRING * rows.mean(1, keepdim=True)


def of_length_one(batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """A sample that is not finite counts as zero. Otherwise it would have its whole client left out."""
    features, labels = _centred(batch[0].double()), batch[1]
    rows = features / features.norm(dim=1, keepdim=True)
    return torch.where(rows.isfinite().all(1, keepdim=True), rows, 0), labels


def deviations(noise: float) -> dict[str, float]:
    """A sample moves each sum by at most 1, so together these are one Gaussian release with this multiplier."""
    return {"gram": noise / math.sqrt(GRAM_SHARE), "cross": noise / math.sqrt(1 - GRAM_SHARE)}


def released(sums: Message, noise: float, secret: Secret) -> tuple[Tensor, Tensor]:
    gram, cross = (
        exact + (deviation * secret.normal(exact.numel(), name)).view_as(exact).to(exact)
        for (name, deviation), exact in zip(deviations(noise).items(), pooled_moments(sums), strict=True)
    )
    return (gram + gram.T) / 2, cross


def solve(sums: Message, noise: float, secret: Secret) -> Tensor:
    """Scaling a sample does not change its highest score, so the head serves the features as they are."""
    gram, cross = released(sums, noise, secret)
    values, vectors = torch.linalg.eigh(gram)
    ridge = RIDGE * deviations(noise)["gram"] * math.sqrt(2 * len(gram))
    weight = vectors @ (vectors.T @ cross / (values.clamp(min=0) + ridge)[:, None])
    return _centred(weight.T).T
