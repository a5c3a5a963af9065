"""The mathematics of AFL (He et al.): least squares in closed form, exact under any split. All in float64."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RIDGE = 0.01  # as a share of the mean eigenvalue
IGNORED_LABEL = -100
MOST_CONFIDENCE = 0.999
SCALES = torch.logspace(-1, 3, 81, dtype=torch.float64)


def moments(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """X'X and X'Y for one-hot Y, without the samples that cross-entropy ignores."""
    counted = labels != IGNORED_LABEL
    x, labels = features.double()[counted], labels[counted]
    return x.T @ x, x.T @ F.one_hot(labels, classes).double()


def solve(gram: Tensor, cross: Tensor, *, shift: float = 0.0) -> Tensor:
    """pinv(X) Y from X'X and X'Y. `shift` was subtracted from the diagonal, and so adds to its rounding error."""
    values, vectors = torch.linalg.eigh(gram)
    kept = values > len(gram) * torch.finfo(gram.dtype).eps * (values[-1] + shift)
    return vectors[:, kept] @ (vectors[:, kept].T @ cross / values[kept, None])


def solve_for_training(gram: Tensor, cross: Tensor, ridge: float = RIDGE) -> Tensor:
    """A head to train on from: the exact one has huge weights on faint features, and SGD diverges from it."""
    return solve(gram + ridge * gram.diagonal().mean() * torch.eye(len(gram)).to(gram), cross)


@dataclass(frozen=True)
class Solution:
    """A ridge solution `weight` with its matrix `covariance` = X'X + `gamma` I."""

    covariance: Tensor
    weight: Tensor
    gamma: float

    @classmethod
    def from_moments(cls, gram: Tensor, cross: Tensor, gamma: float = 1.0) -> "Solution":
        covariance = gram + gamma * torch.eye(len(gram)).to(gram)
        return cls(covariance, torch.linalg.solve(covariance, cross), gamma)

    def unregularised(self) -> Tensor:
        """The weights with all regularisation removed again: pinv(X) Y on the pooled data."""
        gram = self.covariance - self.gamma * torch.eye(len(self.covariance)).to(self.covariance)
        return solve(gram, self.covariance @ self.weight, shift=self.gamma)


def local_solution(features: Tensor, labels: Tensor, classes: int, gamma: float = 1.0) -> Solution:
    return Solution.from_moments(*moments(features, labels, classes), gamma)


def merge(first: Solution, second: Solution) -> Solution:
    """The absolute-aggregation law: the solution on both sets of data, in any order or grouping."""
    covariance = first.covariance + second.covariance
    cross = first.covariance @ first.weight + second.covariance @ second.weight
    return Solution(covariance, torch.linalg.solve(covariance, cross), first.gamma + second.gamma)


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
def write_head(head: nn.Linear, weight: Tensor) -> None:
    head.weight.copy_(weight.T.to(head.weight.dtype))
    if head.bias is not None:
        head.bias.zero_()
