"""The mathematics of AFL (He et al.): least squares in closed form, exact under any split. All in float64."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_callbacks.maths.normal_equations import EPS32, EPS64, Removed, solve, solve_centred
from fl_common.errors import UserError

RIDGE = 0.01  # as a share of the mean eigenvalue
IGNORED_LABEL = -100
BLOCK_ROWS = 1024
MOST_CONFIDENCE = 0.999
ABSENT_CLASS = -1e4  # its bias: far below any logit, and finite, as a model's weights must be
SCALES = torch.logspace(-1, 3, 81, dtype=torch.float64)


def _rows(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """X and one-hot Y, without the samples that cross-entropy ignores."""
    counted = labels != IGNORED_LABEL
    return features.double()[counted], F.one_hot(labels[counted], classes).double()


def moments(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """X'X and X'Y. Many rows are summed by halves, since the rounding of one long sum would pass for a feature."""
    if len(features) <= BLOCK_ROWS:
        x, y = _rows(features, labels, classes)
        return x.T @ x, x.T @ y
    first, second = (moments(x, y, classes) for x, y in zip(features.chunk(2), labels.chunk(2), strict=True))
    return first[0] + second[0], first[1] + second[1]


def checksum(batches: Iterable[tuple[Tensor, Tensor]]) -> int:
    """Of a client's features and labels, however they are batched. It fits an int64."""
    digest = hashlib.sha256()
    for features, labels in batches:
        digest.update(torch.cat([features.detach().double(), labels[:, None]], 1).cpu().numpy().tobytes())
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


def precision_of(values: Tensor) -> float:
    return torch.finfo(values.dtype).eps if values.is_floating_point() else EPS64


def least_squares(gram: Tensor, cross: Tensor, head: nn.Linear, ridge: float, cure: str) -> Tensor:
    """Weights for `head`. To train on from them, give a ridge: SGD diverges from huge weights on faint features."""
    return solve(gram, cross, ridge=ridge, eps=precision_of(head.weight), cure=cure)


def discriminant(
    gram: Tensor, cross: Tensor, counts: Tensor, head: nn.Linear, ridge: float, cure: str
) -> tuple[Tensor, Tensor]:
    """The weights and biases of linear discriminant analysis, whose scores are logits.

    `ridge` is a share of the mean variance within classes. A class without samples is never predicted.
    """
    samples = counts.sum()
    means, centre = cross / counts.clamp(min=1), cross.sum(1) / samples
    within, total = (gram - cross @ means.T) / samples, gram / samples - centre.outer(centre)
    # What all classes share changes no probability, but in the logits it would drown their differences in float32.
    offsets = torch.where(counts > 0, means - centre[:, None], 0)
    spread = max(float(within.diagonal().mean()), 1e-9 * float(total.diagonal().mean()))  # one sample a class has none
    lengths = (gram.diagonal() / samples).sqrt()
    weight = solve_centred(within, offsets, ridge * spread, total, lengths, precision_of(head.weight), cure)
    bias = (counts / samples).log() - (weight * offsets).sum(0) / 2 - centre @ weight
    return weight, torch.where(counts > 0, bias, ABSENT_CLASS)


@dataclass(frozen=True)
class Solution:
    """The sums X'X and X'Y of some clients, for their features X and one-hot labels Y.

    The sums are kept without a ridge, since adding one would round small features away.
    """

    gram: Tensor
    cross: Tensor
    eps: float = EPS32  # the precision of the features
    ridge: float = 0.0  # of the head, as a share of the mean eigenvalue
    checksums: tuple[int, ...] = ()  # of the clients, which show whether one leaves with the very features it brought
    batch_size: int | None = None  # in which a run computed the features
    prepares_batches: bool = False  # whether its clients had a collate function, or a DataModule's transfer hooks
    gamma: float = 1.0
    removed: Removed | None = None

    @property
    def covariance(self) -> Tensor:
        """The paper's matrix X'X + gamma I."""
        return self.gram + self.gamma * torch.eye(len(self.gram)).to(self.gram)

    @property
    def weight(self) -> Tensor:
        """The paper's form of the solution: the head's weights under the ridge gamma."""
        return torch.linalg.solve(self.covariance, self.cross)  # type: ignore[no-any-return]

    def unregularised(self) -> Tensor:
        """Return pinv(X) Y, the least-squares weights on the pooled data."""
        return self.solved(ridge=0.0, cure="use a ridge, as in solution.solved(ridge=0.01).")

    def solved(self, ridge: float, cure: str = "raise the ridge.") -> Tensor:
        """Return the weights under a `ridge`, which is a share of the mean eigenvalue.

        If rounding would decide them, it raises a `UserError` whose message ends in `cure`.
        """
        return solve(self.gram, self.cross, ridge=ridge, eps=self.eps, cure=cure, removed=self.removed)


def local_solution(features: Tensor, labels: Tensor, classes: int, gamma: float = 1.0) -> Solution:
    """Return the `Solution` of one client.

    Args:
        features: The features, of shape (samples, features).
        labels: The class of each sample.
        classes: The number of classes.
        gamma: The paper's ridge, which affects only `weight` and `covariance`.
    """
    checksums = (checksum([(features, labels)]),)
    return Solution(*moments(features, labels, classes), precision_of(features), checksums=checksums, gamma=gamma)


def merge(first: Solution, second: Solution) -> Solution:
    """Return the `Solution` of two solutions' pooled data. The order and grouping of merges do not matter.

    Args:
        first: One solution.
        second: The other.
    """
    return Solution(
        first.gram + second.gram,
        first.cross + second.cross,
        max(first.eps, second.eps),
        max(first.ridge, second.ridge),
        first.checksums + second.checksums,
        first.batch_size or second.batch_size,
        first.prepares_batches or second.prepares_batches,
        first.gamma + second.gamma,
        _together(first.removed, second.removed),
    )


def _together(first: Removed | None, second: Removed | None) -> Removed | None:
    return first + second if first and second else first or second


def without(solution: Solution, features: Tensor, labels: Tensor) -> Solution:
    """The inverse of `merge`: the solution as if these samples had never been there."""
    classes, checksums = solution.cross.shape[1], list(solution.checksums)
    own, eps = local_solution(features, labels, classes), max(solution.eps, precision_of(features))
    if own.checksums[0] in checksums:
        checksums.remove(own.checksums[0])
        leaving = Removed.exactly(own.gram, own.cross)
    else:
        leaving = Removed.inexactly(own.gram, *_rows(features, labels, classes), eps)
    gram, cross = solution.gram - own.gram, solution.cross - own.cross
    removed = solution.removed + leaving if solution.removed else leaving
    rounding = eps * float(removed.gram.trace()) + len(gram) * EPS64 * float(solution.gram.trace())
    if not gram.isfinite().all() or torch.linalg.eigvalsh(gram)[0] < -100 * rounding:
        raise UserError(
            "These samples cannot be removed, since the solution does not hold them all. Give the samples that the "
            "client joined with, and the same backbone."
        )
    return replace(solution, gram=gram, cross=cross, eps=eps, checksums=tuple(checksums), removed=removed)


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
    rounded = weight.T.to(head.weight.dtype)
    if not rounded.isfinite().all():
        raise UserError(f"The features are so small that the head's weights overflow {rounded.dtype}. Scale them up.")
    head.weight.copy_(rounded)
    if bias is not None:
        head.bias.copy_(bias)
    elif head.bias is not None:
        head.bias.zero_()
