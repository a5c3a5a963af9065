"""A private head by discriminant analysis, from three noisy releases that each make the next one more telling.

A sample moves a sum by at most 1 because its row is scaled to length 1, and noise is the same in all directions. So the
features' mean is released first and taken off, or it would use up most of that length. Their covariance comes second
and whitens them, so that faint directions stand out of the noise in the last release, the sums by class.
"""

import math
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_callbacks.maths.analytic import IGNORED_LABEL
from fl_lightning.authoring import Message, Secret
from fl_lightning.methods.least_squares import from_triangle, triangle_of

# Fixed on held-out CIFAR-100 training images, and the same for all data.
# Shares of the budget that add up to 1 make the releases together one Gaussian release (Dong et al., 2022).
SHARES = {"counts": 0.01, "sum": 0.02, "gram": 0.15, "class_sums": 0.82}
# Ridges, as multiples of the largest eigenvalue that the noise alone is expected to have.
WHITENING_RIDGE, HEAD_RIDGE = 0.3, 0.5
LEAST_RIDGE = 0.01  # as a share of the mean eigenvalue
LEAST_VARIANCE = 0.01  # of rows of length 1, which a noisy mean could seem to leave none of


def _of_length_one(rows: Tensor) -> Tensor:
    """A sample that is not finite counts as zero. Otherwise it would have its whole client left out."""
    rows = rows / rows.norm(dim=1, keepdim=True)
    return torch.where(rows.isfinite().all(1, keepdim=True), rows, 0)


def client_sums(batches: Iterable[tuple[Tensor, Tensor]], question: Message, classes: int) -> Message:
    """A client's answer to one of the three questions."""
    totals: Message = {}
    for features, labels in batches:
        counted = labels != IGNORED_LABEL
        rows, one_hot = _of_length_one(features[counted].double()), F.one_hot(labels[counted], classes).double()
        if "whitening" in question:
            sums = {"class_sums": _of_length_one((rows - question["mean"]) @ question["whitening"]).T @ one_hot}
        elif "mean" in question:
            centred = _of_length_one(rows - question["mean"])
            sums = {"gram": triangle_of(centred.T @ centred)}
        else:
            sums = {"sum": rows.sum(0), "counts": one_hot.sum(0)}
        totals = {name: value + totals.get(name, 0) for name, value in sums.items()}
    return totals


def deviation(name: str, noise: float) -> float:
    return noise / math.sqrt(SHARES[name])


def solve(ask: Callable[[Message], Message], noise: float, secret: Secret) -> Tensor:
    """`ask` gives the clients' summed answers to a question. The head has no bias, and takes features of any length."""

    def released(name: str, exact: Tensor) -> Tensor:
        return exact + deviation(name, noise) * secret.normal(exact.numel(), name).view_as(exact).to(exact)

    first = ask({})
    counts = _shrunk(released("counts", first["counts"]), deviation("counts", noise)).clamp(min=1)
    samples = counts.sum()
    mean = released("sum", first["sum"]) / samples
    variance = (1 - mean @ mean).clamp(min=LEAST_VARIANCE)  # summed over the features

    gram = released("gram", from_triangle(ask({"mean": mean})["gram"], len(mean)))
    values, axes = torch.linalg.eigh((gram + gram.T) / 2)
    values = values.clamp(min=0) + LEAST_RIDGE * samples / len(mean)
    noise_level = deviation("gram", noise) * math.sqrt(2 * len(mean))

    def variances(ridge: float) -> Tensor:
        return (values + ridge * noise_level) / samples * variance

    spreads = variances(WHITENING_RIDGE).sqrt()
    class_sums = released("class_sums", ask({"mean": mean, "whitening": axes / spreads})["class_sums"])
    usual_length = (values / values.sum() * variance / spreads**2).sum().sqrt()  # of a whitened row
    class_means = axes @ (class_sums / counts * usual_length * spreads[:, None])

    precision = axes / variances(HEAD_RIDGE) @ axes.T
    weight = precision @ class_means
    distances = (weight * class_means).sum(0)
    # The covariance is that of all samples. The scores shrink with the share of it that lies within classes, and so
    # must the prior.
    within_share = (1 - distances @ counts / samples / min(len(counts) - 1, len(mean))).clamp(min=0)
    bias = within_share * (counts / counts.mean()).log() - distances / 2 - mean @ weight
    # The bias is for rows of length 1. This vector's product with a row is the best linear estimate of its length.
    length = precision @ mean / (1 + mean @ precision @ mean)
    return weight + length[:, None] * bias


def _shrunk(counts: Tensor, noise_deviation: float) -> Tensor:
    """Towards their mean, as far as the noise explains their spread."""
    kept = (1 - noise_deviation**2 / counts.var()).clamp(min=0)
    return counts.mean() + kept * (counts - counts.mean())
