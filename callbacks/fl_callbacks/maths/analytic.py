"""The mathematics of AFL (He et al.): least squares in closed form, exact under any split. All in float64."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_common.errors import UserError

RIDGE = 0.01  # as a share of the mean eigenvalue
ROUNDINGS = 4  # by how many a feature may differ between the pass that added it and the one that removes it
INDEPENDENT = 1e-10  # the least eigenvalue of features of length 1 that float32 rounding cannot explain
IGNORED_LABEL = -100
MOST_CONFIDENCE = 0.999
ABSENT_CLASS = -1e4  # its bias: far below any logit, and finite, as a model's weights must be
SCALES = torch.logspace(-1, 3, 81, dtype=torch.float64)


def moments(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """X'X and X'Y for one-hot Y, without the samples that cross-entropy ignores."""
    counted = labels != IGNORED_LABEL
    x, labels = features.double()[counted], labels[counted]
    return x.T @ x, x.T @ F.one_hot(labels, classes).double()


def solve(gram: Tensor, cross: Tensor, *, shift: float = 0.0, removed: "Removed | None" = None) -> Tensor:
    """pinv(X) Y from X'X and X'Y. `shift` was subtracted from the diagonal, and so adds to its rounding error.
    An eigenvalue that the `removed` samples may have left behind counts as zero too."""
    values, vectors = torch.linalg.eigh(gram)
    left_over = 0 if removed is None else removed.left_along(vectors)
    kept = values > len(gram) * torch.finfo(gram.dtype).eps * (values[-1] + shift) + left_over
    if not kept.all() and (exact := _solve_at_one_scale(gram, cross, shift, removed)) is not None:
        return exact
    return vectors[:, kept] @ (vectors[:, kept].T @ cross / values[kept, None])


def _solve_at_one_scale(gram: Tensor, cross: Tensor, shift: float, removed: "Removed | None") -> Tensor | None:
    """Beside a huge feature, a small one looks like rounding. None unless the features in use are independent."""
    identity, rounding = torch.eye(len(gram)).to(gram), len(gram) * torch.finfo(gram.dtype).eps * shift
    in_use = gram.diagonal() > rounding + (0 if removed is None else removed.left_along(identity))
    scaling = identity[:, in_use] * gram.diagonal()[in_use].rsqrt()
    values, vectors = torch.linalg.eigh(scaling.T @ gram @ scaling)
    directions = scaling @ vectors
    floor = INDEPENDENT + rounding * directions.square().sum(0)
    if not (values > floor + (0 if removed is None else removed.left_along(directions))).all():
        return None
    return directions @ (directions.T @ cross / values[:, None])


@dataclass(frozen=True)
class Removed:
    """Samples that were subtracted. Their features may have been rounded otherwise than when they were added."""

    gram: Tensor
    eps: float  # of their features
    samples: int

    def left_along(self, directions: Tensor) -> Tensor:
        """For each column: (s + d)^2 - s^2, where the samples have the length s and their rounding has d. In the term
        2 s d, the samples' errors have random signs."""
        length = (directions * (self.gram @ directions)).sum(0).clamp(min=0).sqrt()
        rounding = ROUNDINGS * self.eps * (self.gram.diagonal() @ directions.square()).sqrt()
        return rounding * (2 * length / math.sqrt(max(self.samples, 1)) + rounding)


def _together(first: Removed | None, second: Removed | None) -> Removed | None:
    if not (first and second):
        return first or second
    return Removed(first.gram + second.gram, max(first.eps, second.eps), first.samples + second.samples)


def solve_for_training(gram: Tensor, cross: Tensor, ridge: float = RIDGE) -> Tensor:
    """A head to train on from: the exact one has huge weights on faint features, and SGD diverges from it."""
    return solve(gram + ridge * gram.diagonal().mean() * torch.eye(len(gram)).to(gram), cross)


def discriminant(gram: Tensor, cross: Tensor, counts: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The weights and biases of linear discriminant analysis, whose scores are logits.

    `ridge` is a share of the mean variance within classes. A class without samples is never predicted.
    """
    means = cross / counts.clamp(min=1)
    within = (gram - cross @ means.T) / counts.sum()
    spread = within.diagonal().mean().clamp(min=1e-12 * float(gram.diagonal().mean() / counts.sum()))
    weight = solve(within + ridge * spread * torch.eye(len(gram)).to(gram), means)
    bias = (counts / counts.sum()).log() - (weight * means).sum(0) / 2
    return weight, torch.where(counts > 0, bias, ABSENT_CLASS)


@dataclass(frozen=True)
class Solution:
    """A ridge solution `weight` with its matrix `covariance` = X'X + `gamma` I."""

    covariance: Tensor
    weight: Tensor
    gamma: float
    removed: Removed | None = None

    @classmethod
    def from_moments(cls, gram: Tensor, cross: Tensor, gamma: float = 1.0) -> "Solution":
        covariance = gram + gamma * torch.eye(len(gram)).to(gram)
        return cls(covariance, torch.linalg.solve(covariance, cross), gamma)

    def unregularised(self) -> Tensor:
        """The weights with all regularisation removed again: pinv(X) Y on the pooled data."""
        gram = self.covariance - self.gamma * torch.eye(len(self.covariance)).to(self.covariance)
        return solve(gram, self.covariance @ self.weight, shift=self.gamma, removed=self.removed)


def local_solution(features: Tensor, labels: Tensor, classes: int, gamma: float = 1.0) -> Solution:
    return Solution.from_moments(*moments(features, labels, classes), gamma)


def merge(first: Solution, second: Solution) -> Solution:
    """The absolute-aggregation law: the solution on both sets of data, in any order or grouping."""
    covariance = first.covariance + second.covariance
    cross = first.covariance @ first.weight + second.covariance @ second.weight
    removed = _together(first.removed, second.removed)
    return Solution(covariance, torch.linalg.solve(covariance, cross), first.gamma + second.gamma, removed)


def without(solution: Solution, features: Tensor, labels: Tensor) -> Solution:
    """The inverse of `merge`: the solution as if these samples had never been there."""
    gram, cross = moments(features, labels, solution.weight.shape[1])
    covariance, rest = solution.covariance - gram, solution.covariance @ solution.weight - cross
    removed = _together(solution.removed, Removed(gram, torch.finfo(features.dtype).eps, len(features)))
    assert removed is not None
    rounding = removed.eps * float(removed.gram.trace())
    rounding += len(gram) * torch.finfo(gram.dtype).eps * float(solution.covariance.trace())
    if torch.linalg.eigvalsh(covariance)[0] < solution.gamma - 100 * rounding:
        raise UserError("These samples cannot be removed: they are not all in the solution, with these features.")
    return Solution(covariance, torch.linalg.solve(covariance, rest), solution.gamma, removed)


def losses_by_scale(outputs: Tensor, labels: Tensor) -> Tensor:
    """The summed cross-entropy of least-squares outputs under each of `SCALES`."""
    return torch.stack(
        [F.cross_entropy(outputs.double() * scale, labels, reduction="sum") for scale in SCALES.tolist()]
    )


def best_scale(losses: Tensor) -> float:
    return float(SCALES[int(losses.argmin())])


def scale_from_moments(cross: Tensor, weight: Tensor, samples: int) -> float:
    """A factor that turns least-squares scores into logits, found without another look at the data.

    The scores estimate probabilities. The factor is the one under which the softmax gives them back for the mean
    sample, which errs towards too little confidence.
    """
    classes = cross.shape[1]
    right = min(float((weight * cross).sum()) / samples, MOST_CONFIDENCE)  # the mean score of the right class
    other = (1 - right) / max(classes - 1, 1)
    return math.log(right / other) / (right - other) if right > 1.001 * other else 1.0


@torch.no_grad()
def write_head(head: nn.Linear, weight: Tensor, bias: Tensor | None = None) -> None:
    head.weight.copy_(weight.T.to(head.weight.dtype))
    if bias is not None:
        head.bias.copy_(bias)
    elif head.bias is not None:
        head.bias.zero_()
