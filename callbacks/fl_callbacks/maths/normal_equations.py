"""Least squares from X'X and X'Y, in float64: the right weights, or a refusal.

X'X squares the condition of the features, and they are rounded themselves. So the rank is judged with every feature at
length 1, and each solution is found a second time, from sums that are disturbed as rounding may have disturbed them.
"""

import math
from dataclasses import dataclass, fields

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_common.errors import UserError

EPS32, EPS64 = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps
TOLERANCE = 1e-3  # the error that rounding may cause in the scores, as a share of their size (root mean square)
WEIGHT_TOLERANCE = 1e-2  # the same for the weights, of features at length 1
ROUNDINGS = 4  # by how many a feature may be off
NO_PART = 1e-6  # a feature's share in a dependency, below which it is taken to have none
SIGNAL = 1e-3  # a drop in the squared error that is too large to come from rounding
DEPENDENT = (
    "The features are so nearly dependent that rounding would decide the head's scores. That is usual for columns of "
    "very different scales or with a large offset, and for layers that take such columns. Standardise the inputs, or"
)
WITHDRAWN = (
    "Without the withdrawn samples, the features are so faint or so nearly dependent that the rounding of those "
    "samples would decide the head's scores. Fit the remaining clients anew, or"
)


@dataclass(frozen=True)
class Removed:
    """Samples that were subtracted. The inexact ones may have been rounded otherwise than when they were added."""

    gram: Tensor
    inexact_gram: Tensor
    inexact_samples: int
    gram_error: Tensor  # what one such rounding, drawn at random, leaves behind
    cross_error: Tensor

    @classmethod
    def exactly(cls, gram: Tensor, cross: Tensor) -> "Removed":
        return cls(gram, torch.zeros_like(gram), 0, torch.zeros_like(gram), torch.zeros_like(cross))

    @classmethod
    def inexactly(cls, gram: Tensor, features: Tensor, targets: Tensor, eps: float) -> "Removed":
        # A small feature may be what is left of large terms, as in GELU's tail. It then has their rounding error.
        sizes = features.square().mean(1, keepdim=True).sqrt() * (features != 0)
        error = eps * sizes * _noise_like(features)
        mixed = features.T @ error
        return cls(gram, gram, len(features), mixed + mixed.T + error.T @ error, error.T @ targets)

    def __add__(self, other: "Removed") -> "Removed":
        return Removed(*(getattr(self, part.name) + getattr(other, part.name) for part in fields(self)))

    def left_along(self, directions: Tensor, eps: float) -> Tensor:
        """For each column: (s + d)^2 - s^2, where the samples have the length s and their rounding has d. In the term
        2 s d, the samples' errors have random signs."""
        length = (directions * (self.inexact_gram @ directions)).sum(0).clamp(min=0).sqrt()
        rounding = ROUNDINGS * eps * (self.inexact_gram.diagonal() @ directions.square()).sqrt()
        return rounding * (2 * length / math.sqrt(max(self.inexact_samples, 1)) + rounding)


def solve(
    gram: Tensor, cross: Tensor, *, ridge: float, eps: float, cure: str, removed: Removed | None = None
) -> Tensor:
    """pinv(X) Y, or with `ridge`, which is a share of the mean eigenvalue, the ridge solution.

    `eps` is the precision of the features and of the head. `cure` ends a refusal, and names the caller's argument.
    """
    refusal = UserError(f"{WITHDRAWN if removed else DEPENDENT} {cure}")
    _require_finite(gram)
    removed = removed or Removed.exactly(torch.zeros_like(gram), cross)
    all_samples = gram + removed.gram
    lengths = all_samples.diagonal().clamp(min=0).sqrt()
    if ridge:
        penalty = ridge * float(gram.diagonal().mean())
        weight = _with_penalty(gram, cross, penalty)
        again = _with_penalty(_disturbed(gram, lengths) + removed.gram_error, cross + removed.cross_error, penalty)
    else:
        weight, again = _without_penalty(gram, cross, lengths, removed, eps, refusal)
        # On the samples at hand, a direction that is mere rounding shows in no score. On others it would.
        if (lengths[:, None] * (again - weight)).norm() > WEIGHT_TOLERANCE * (lengths[:, None] * weight).norm():
            raise refusal
    if not _is_accurate(weight, again, all_samples, lengths, eps):
        raise refusal
    return weight


def solve_centred(
    within: Tensor, means: Tensor, penalty: float, total: Tensor, lengths: Tensor, eps: float, cure: str
) -> Tensor:
    """For covariances, which have lost digits: `lengths` are those of the features with their means."""
    _require_finite(within)
    weight, again = (_with_penalty(own, means, penalty) for own in (within, _disturbed(within, lengths)))
    if not _is_accurate(weight, again, total, lengths, eps):
        raise UserError(f"{DEPENDENT} {cure}")
    return weight


def _require_finite(gram: Tensor) -> None:
    if not gram.isfinite().all():
        raise UserError("The head cannot be fitted, since the features hold NaN or infinity.")


def _noise_like(values: Tensor) -> Tensor:
    return torch.randn(values.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).to(values)


def _disturbed(gram: Tensor, lengths: Tensor) -> Tensor:
    noise = _noise_like(gram)
    return gram + EPS64 * (noise + noise.T) * lengths.outer(lengths)


def _is_accurate(weight: Tensor, again: Tensor, gram: Tensor, lengths: Tensor, eps: float) -> bool:
    """Whether the scores bear both the sums' rounding, which gave `again`, and that of the head and its inputs."""

    def size_of_scores(weight: Tensor) -> float:
        return float((weight * (gram @ weight)).sum().abs().sqrt())

    in_the_head = eps / 2 * float((lengths[:, None] * weight).norm())
    # A head in half precision cannot be as exact, whatever its weights.
    return size_of_scores(again - weight) + in_the_head <= max(TOLERANCE, 16 * eps) * size_of_scores(weight)


def _with_penalty(gram: Tensor, cross: Tensor, penalty: float) -> Tensor:
    if penalty <= 0:  # every feature is dead
        return torch.zeros_like(cross)
    penalised = gram + penalty * torch.eye(len(gram)).to(gram)
    scales = penalised.diagonal().abs().sqrt()[:, None]
    return torch.linalg.solve_ex(penalised / scales / scales.T, cross / scales).result / scales  # type: ignore[no-any-return]


def _without_penalty(
    gram: Tensor, cross: Tensor, lengths: Tensor, removed: Removed, eps: float, refusal: UserError
) -> tuple[Tensor, Tensor]:
    """The solution of least norm, and the same from disturbed sums."""
    # Its columns give the features that are not always zero, each at length 1.
    scaling = torch.eye(len(gram)).to(gram)[:, lengths > 0] / lengths[lengths > 0]
    shares, signals = gram.diagonal() @ scaling.square(), (scaling.T @ cross).norm(dim=1)
    is_gone = shares <= 8 * EPS64 + removed.left_along(scaling, eps)  # only removed samples had the feature
    if _shows_signal(signals, shares, shares.abs() <= 8 * EPS64, 1e-11)[is_gone].any():
        raise refusal
    scaling = scaling[:, ~is_gone]
    if not scaling.numel():
        return torch.zeros_like(cross), torch.zeros_like(cross)

    values, vectors = _eigenvalues_and_vectors(scaling.T @ gram @ scaling)
    directions = scaling @ vectors
    largest = float(values[-1] + torch.linalg.matrix_norm(scaling.T @ removed.gram @ scaling))
    floor = 8 * EPS64 * largest + (ROUNDINGS * EPS32) ** 2 * (gram.diagonal() @ directions.square())
    left_over = removed.left_along(directions, eps)
    # X'X has no negative eigenvalues, so any that there are show how much the removed samples left behind.
    excess = 3 * ((-values - floor) / (left_over + floor)).max()
    dropped = int((values <= floor + left_over * excess.clamp(min=1)).sum())
    weight = _of_least_norm(values, vectors, dropped, scaling, cross)

    signals, is_faint = (directions.T @ cross).norm(dim=1), values.abs() <= floor
    # In float32 and below, what is as faint as the floor is the features' own rounding, whatever it seems to predict.
    faint_limit = math.inf if eps > EPS64 else 1e3 * EPS64 * largest * (1 + float((lengths[:, None] * weight).norm()))
    if _shows_signal(signals, values, is_faint, faint_limit)[:dropped].any():
        raise refusal

    roundings = _roundings_seen(values[:dropped], directions[:, :dropped], floor[:dropped], removed)
    other_gram = _disturbed(gram, lengths) + roundings * removed.gram_error
    values, vectors = _eigenvalues_and_vectors(scaling.T @ other_gram @ scaling)
    return weight, _of_least_norm(values, vectors, dropped, scaling, cross + roundings * removed.cross_error)


def _eigenvalues_and_vectors(gram: Tensor) -> tuple[Tensor, Tensor]:
    """In rising order. Rayleigh quotients give the small eigenvalues more exactly than `eigh` does."""
    vectors = torch.linalg.eigh(gram).eigenvectors
    values, order = (vectors * (gram @ vectors)).sum(0).sort()
    return values, vectors[:, order]


def _roundings_seen(values: Tensor, directions: Tensor, floor: Tensor, removed: Removed) -> float:
    """By how many roundings the removed samples were off, from eigenvalues that would be zero if they were not."""
    if not len(values):
        return 1.0
    from_one = float(torch.linalg.matrix_norm(directions.T @ removed.gram_error @ directions, 2))
    if from_one <= 10 * floor.max():  # the removed samples do not reach into these directions
        return 1.0
    margin = 2 + 30 / len(values) ** 2  # a few eigenvalues may be small by chance
    seen = float(values.abs().max()) / from_one
    return max(seen, min(1.0, margin * seen))


def _shows_signal(signals: Tensor, values: Tensor, is_faint: Tensor, faint_limit: float) -> Tensor:
    """X'Y is linear in the features, so it still shows a direction that the rounding of X'X hides."""
    return torch.where(is_faint, signals > faint_limit, signals.square() > SIGNAL * values.abs())


def _of_least_norm(values: Tensor, vectors: Tensor, dropped: int, scaling: Tensor, cross: Tensor) -> Tensor:
    """From the eigenvalues, in rising order, of the scaled features. The norm is that of the unscaled weights."""
    kept = vectors[:, dropped:]
    weight = kept @ (kept.T @ (scaling.T @ cross) / values[dropped:, None])
    if 0 < dropped < len(values):
        dependencies = _dependencies(kept)
        amounts = torch.linalg.lstsq(scaling @ dependencies, -scaling @ weight, driver="gels").solution
        move = dependencies @ amounts
        weight = weight + move - kept @ (kept.T @ move)
    return scaling @ weight


def _dependencies(kept: Tensor) -> Tensor:
    """A basis of all that is orthogonal to `kept`, in which each column gives one feature in terms of the others.

    Its zeros are made exact. Else a trace of a tiny feature would pass for a way to avoid that feature's large weight.
    """
    rank = kept.shape[1]
    order, lower, _ = torch.linalg.lu(kept)
    parts = torch.linalg.solve_triangular(lower[:rank], lower[rank:], upper=False, left=False)
    return order @ torch.cat([-F.hardshrink(parts, NO_PART).T, torch.eye(len(parts)).to(kept)])  # type: ignore[no-any-return]
