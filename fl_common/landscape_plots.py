"""Pictures of loss landscapes."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fl_common.plotting import COLOURS, drawing

SMOOTH_POINTS = 81


def _smoothed(surface: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The grid interpolated by a spline in the logarithm of the loss, so that contours have no corners."""
    from scipy.interpolate import RectBivariateSpline

    loss = np.array(surface["loss"], dtype=float)
    finite = loss[np.isfinite(loss)]
    low, high = (finite.min(), finite.max()) if len(finite) else (0.0, 1.0)
    offset = max(1e-3 * (high - low) - low, 0) + 1e-12
    values, degree = np.log(np.where(np.isfinite(loss), loss, high) + offset), min(3, len(loss) - 1)
    a, b = (np.linspace(surface[axis][0], surface[axis][-1], SMOOTH_POINTS) for axis in "ab")
    fine = RectBivariateSpline(surface["b"], surface["a"], values, kx=degree, ky=degree)(b, a)
    x, y = np.meshgrid(a, b)
    return x, y, np.clip(np.exp(fine) - offset, low, high)


def _contours(
    figure: Any, panels: Sequence[Any], surfaces: Sequence[Mapping[str, Any]], colours: Any, lines: str
) -> Any:
    """A surface in each panel, all on one colour scale."""
    from matplotlib.colors import LogNorm, Normalize

    grids = [_smoothed(surface) for surface in surfaces]
    low = min(loss.min() for _, _, loss in grids)
    high = max(low + 1e-6, *(loss.max() for _, _, loss in grids))
    logarithmic = low > 0 and high > 3 * low
    levels = (np.geomspace if logarithmic else np.linspace)(low, high, 17)
    norm = (LogNorm if logarithmic else Normalize)(low, high)
    for axes, grid in zip(panels, grids, strict=True):
        filled = axes.contourf(*grid, levels, cmap=colours, norm=norm)
        axes.contour(*grid, levels[1:-1], colors=lines, linewidths=0.4, alpha=0.6)
    figure.colorbar(filled, ax=panels, label="training loss", ticks=levels[::4], format="%.3g").minorticks_off()
    return norm


def _random_plane_axes(figure: Any, *position: int) -> Any:
    axes = figure.add_subplot(*position, aspect="equal", xlabel="direction 1", ylabel="direction 2")
    axes.plot(0, 0, "w+", markersize=9, zorder=3)
    return axes


def draw_surface(path: Path, surface: Mapping[str, Any]) -> None:
    with drawing(path, 9.6, 4.0) as figure:
        norm = _contours(figure, [_random_plane_axes(figure, 1, 2, 1)], [surface], "viridis", "white")
        solid: Any = figure.add_subplot(1, 2, 2, projection="3d")
        solid.plot_surface(*_smoothed(surface), cmap="viridis", norm=norm, rcount=40, ccount=40, linewidth=0)
        solid.set(xlabel="direction 1", ylabel="direction 2", zlabel="training loss")
        solid.locator_params(nbins=4)
        solid.set_box_aspect(None, zoom=0.88)
        figure.suptitle(f"Loss around the trained model (filter-normalised); sharpness {surface['sharpness']:.3g}")


def draw_side_by_side(path: Path, surfaces: Mapping[str, Mapping[str, Any]]) -> None:
    columns = min(len(surfaces), 3)
    rows = math.ceil(len(surfaces) / columns)
    with drawing(path, 3.8 * columns + 1, 3.9 * rows) as figure:
        panels = [_random_plane_axes(figure, rows, columns, index + 1) for index in range(len(surfaces))]
        _contours(figure, panels, list(surfaces.values()), "viridis", "white")
        for axes, (label, surface) in zip(panels, surfaces.items(), strict=True):
            details = f"sharpness {surface['sharpness']:.3g}; grid on {surface['samples']} samples"
            axes.set_title(f"{textwrap.fill(label, 36)}\n{details}")


def draw_paths(path: Path, surface: Mapping[str, Any], paths: Mapping[str, Sequence[Sequence[float]]]) -> None:
    from matplotlib.colors import LinearSegmentedColormap

    with drawing(path, 6.4, 4.6) as figure:
        first, second = surface["explained"]
        axes = figure.add_subplot(xlabel=f"main direction 1 ({first:.0%})", ylabel=f"main direction 2 ({second:.0%})")
        _contours(figure, [axes], [surface], LinearSegmentedColormap.from_list("pale", ["white", "#A8A8A8"]), "grey")
        lines = []
        for index, points in enumerate(paths.values()):
            a, b = np.array(points).T
            colour = COLOURS[index % len(COLOURS)]
            lines += axes.plot(a, b, "o-", color=colour, markersize=3.5, linewidth=1.4 if index else 3)
            axes.plot(a[-1], b[-1], "*", color=colour, markersize=14, markeredgecolor="white")
        if len(paths) > 1:
            figure.legend(lines, list(paths), loc="outside lower center", ncols=min(len(paths), 4))
        axes.set_title("Training path (the star is the end)")
