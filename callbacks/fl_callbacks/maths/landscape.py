"""The mathematics of loss landscapes (Li et al., 2018): planes in weight space and the loss on them."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fl_common.attributes import Attributes
from fl_common.errors import UserError
from fl_common.flat import Layout
from fl_common.isolation import Values, evaluating, own_randomness, unobserved
from fl_common.steps import copy_of, step_loss

SHARPNESS_RADIUS = 0.1
Point = tuple[float, float]


@dataclass(frozen=True)
class Plane:
    """The weights origin + a * u + b * v, as flat vectors of the trainable parameters."""

    origin: Tensor
    u: Tensor
    v: Tensor

    def at(self, a: float, b: float) -> Tensor:
        return self.origin.add(self.u, alpha=a).add_(self.v, alpha=b)


def random_plane(layout: Layout, seed: int) -> Plane:
    """Two Gaussian directions with each filter scaled to the norm of the model's; biases and gains stay fixed."""
    generator = torch.Generator().manual_seed(seed)
    origin = layout.read().cpu()

    def direction() -> Tensor:
        flat = torch.randn(len(origin), generator=generator).to(origin)
        for part, weight in zip(layout.views(flat), layout.views(origin), strict=True):
            if part.ndim < 2:
                part.zero_()
            else:
                filters = part.flatten(1)
                filters *= weight.flatten(1).norm(dim=1, keepdim=True) / filters.norm(dim=1, keepdim=True)
        return flat

    return Plane(origin, direction(), direction())


def principal_plane(paths: Sequence[Tensor]) -> tuple[Plane, list[Tensor], list[float]]:
    """The plane of the two main directions of paths (snapshots by weights), through the mean of their ends.

    Also returns each path's coordinates, and the share of the paths' squared length that each direction holds.
    """
    origin = torch.stack([path[-1] for path in paths]).mean(0)
    offsets = torch.cat(list(paths)).sub_(origin)
    values, vectors = torch.linalg.eigh((offsets @ offsets.T).double())
    mix = vectors[:, [-1, -2]].T.to(offsets)
    mix = mix * torch.where(mix[:, :1] > 0, -1, 1)  # paths start at the lower left
    directions = torch.nn.functional.normalize(mix @ offsets, dim=1)
    coordinates = (offsets @ directions.T).split([len(path) for path in paths])
    shares = (values[[-1, -2]] / values.sum().clamp(min=1e-30)).tolist()
    return Plane(origin, *directions), list(coordinates), shares


def path_axes(coordinates: Sequence[Tensor], resolution: int) -> tuple[list[float], list[float]]:
    points = torch.cat(list(coordinates))
    low, high = points.min(0).values, points.max(0).values
    margin = 0.2 * (high - low).clamp(min=1e-6)
    a, b = (torch.linspace(low[i] - margin[i], high[i] + margin[i], resolution).tolist() for i in (0, 1))
    return a, b


def grid(a: Sequence[float], b: Sequence[float]) -> list[Point]:
    return [(x, y) for y in b for x in a]


def sharpness_points() -> list[Point]:
    """The centre, then eight points on a circle around it."""
    angles = [k * math.pi / 4 for k in range(8)]
    return [(0.0, 0.0), *((SHARPNESS_RADIUS * math.cos(t), SHARPNESS_RADIUS * math.sin(t)) for t in angles)]


def sharpness(losses: Sequence[float]) -> float:
    """The mean rise of the loss from the centre to the circle of `sharpness_points`."""
    return sum(losses[1:]) / len(losses[1:]) - losses[0]


@torch.no_grad()
def losses_on(
    module: nn.Module,
    plane: Plane,
    points: Sequence[Point],
    batches: Sequence[Any],
    autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> list[float]:
    """The mean of `training_step` over the batches, in eval mode, at each point. The module is left as it was."""
    layout = Layout.trainable(module)
    device = layout.tensors[0].device
    plane = Plane(plane.origin.to(device), plane.u.to(device), plane.v.to(device))
    means = []
    with evaluating(module), unobserved(module):
        attributes, values = Attributes(module), Values([*module.parameters(), *module.buffers()])
        for point in points:
            try:
                layout.write(plane.at(*point))
                # Autocast keeps its copies of the weights until it is left, so each point enters it anew.
                with own_randomness(0, device), autocast():
                    losses = [step_loss(module, copy_of(batch)) for batch in batches]
            finally:
                attributes.restore()
                values.restore()
            if all(loss is None for loss in losses):
                raise UserError("A loss landscape needs training_step to return its loss.")
            means.append(float(torch.stack([loss for loss in losses if loss is not None]).cpu().double().mean()))
    return means
