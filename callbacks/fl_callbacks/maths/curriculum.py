"""The mathematics of FedCL (Wang, Guo and Jia): the confidence-aware loss and the mixture of difficulty."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

VARIANCE_FLOOR = 1e-4


def lambert_w(x: Tensor) -> Tensor:
    """The principal branch of Lambert's function in float64; -1 at and below the branch point -1/e."""
    x = x.double()
    p = (2 * (math.e * x + 1)).clamp(min=0).sqrt()
    series = -1 + p * (1 + p * (-1 / 3 + p * 11 / 72))
    logarithm = torch.log1p(x.clamp(min=-0.25))
    w = torch.where(x < -0.25, series, logarithm * (1 - torch.log1p(logarithm) / (2 + logarithm)))
    for _ in range(3):  # Halley's method
        residual = w - x * torch.exp(-w)
        w = w - residual / (w + 1 - (w + 2) * residual / (2 * w + 2))
    # Halley's step divides by w + 1, which vanishes at the branch point; the series is exact enough there.
    return torch.where(p < 1e-3, series, w)


def default_lambda(classes: int) -> float:
    return 0.25 if classes >= 100 else 1.0


def _score_and_sigma(logits: Tensor, labels: Tensor, lam: float, tau: float | None) -> tuple[Tensor, Tensor]:
    excess = F.cross_entropy(logits, labels, reduction="none") - (math.log(logits.shape[1]) if tau is None else tau)
    fixed = excess.detach().cpu() if excess.is_mps else excess.detach()  # Apple's GPUs have no float64
    sigma = torch.exp(-lambert_w(fixed.double() / (2 * lam))).to(excess.dtype).to(excess.device)
    return excess * sigma, sigma


def difficulty(logits: Tensor, labels: Tensor, lam: float | None = None, tau: float | None = None) -> Tensor:
    """Each sample's score, (cross-entropy - tau) * sigma."""
    return _score_and_sigma(logits, labels, lam or default_lambda(logits.shape[1]), tau)[0]


def curriculum_loss(logits: Tensor, labels: Tensor, lam: float | None = None, tau: float | None = None) -> Tensor:
    """Return FedCL's loss: a cross-entropy that weights easy samples up to e times, and hard samples less than once.

    For a sample's cross-entropy l, it is (l - tau) * sigma + lam * ln(sigma)². The weight sigma is exp(-W(max(-2 / e,
    (l - tau) / lam) / 2)), where W is Lambert's function. No gradient flows through sigma.

    Args:
        logits: The logits, of shape (samples, classes).
        labels: The class of each sample.
        lam: A larger value keeps the weights nearer to 1. By default it is 1, or 0.25 from 100 classes on.
        tau: The cross-entropy below which a sample is easy. By default it is ln(classes).
    """
    lam = lam or default_lambda(logits.shape[1])
    score, sigma = _score_and_sigma(logits, labels, lam, tau)
    return (score + lam * sigma.log().square()).mean()


def fit_mixture(scores: Tensor, components: int = 3) -> Tensor:
    """A Gaussian mixture, as the rows weight, mean and variance, with the easiest component first."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    values = scores.detach().cpu().double()
    # With a component for each score, the means would give the scores away.
    components = max(1, min(components, len(values.unique()) // 2))
    if components == 1:
        variance = values.var(correction=0) + VARIANCE_FLOOR
        return torch.stack([torch.ones_like(variance), values.mean(), variance]).view(3, 1)
    model = GaussianMixture(components, covariance_type="diag", reg_covar=VARIANCE_FLOOR, init_params="k-means++")
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.set_params(random_state=0).fit(values.view(-1, 1).numpy())
    mixture = torch.stack(
        [torch.from_numpy(row).flatten() for row in (model.weights_, model.means_, model.covariances_)]
    )
    return mixture[:, mixture[1].argsort()]


def sample_mixture(mixture: Tensor, count: int) -> Tensor:
    weights, means, variances = mixture.cpu()
    component = torch.multinomial(weights, count, replacement=True)
    return means[component] + variances[component].sqrt() * torch.randn(count, dtype=mixture.dtype)
