"""Pictures of loss landscapes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fl_callbacks._helpers.figures import COLOURS, drawing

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


def _contours(figure: Any, axes: Any, surface: Mapping[str, Any], colours: Any, lines: str) -> Any:
    from matplotlib.colors import LogNorm, Normalize

    x, y, loss = _smoothed(surface)
    low, high = loss.min(), max(loss.max(), loss.min() + 1e-6)
    logarithmic = low > 0 and high > 3 * low
    levels = (np.geomspace if logarithmic else np.linspace)(low, high, 17)
    norm = (LogNorm if logarithmic else Normalize)(low, high)
    filled = axes.contourf(x, y, loss, levels, cmap=colours, norm=norm)
    axes.contour(x, y, loss, levels[1:-1], colors=lines, linewidths=0.4, alpha=0.6)
    figure.colorbar(filled, ax=axes, label="training loss", ticks=levels[::4], format="%.3g").minorticks_off()
    return norm


def draw_surface(path: Path, surface: Mapping[str, Any]) -> None:
    with drawing(path, 9.6, 4.0) as figure:
        flat = figure.add_subplot(1, 2, 1, aspect="equal", xlabel="direction 1", ylabel="direction 2")
        norm = _contours(figure, flat, surface, "viridis", "white")
        flat.plot(0, 0, "w+", markersize=9)
        solid: Any = figure.add_subplot(1, 2, 2, projection="3d")
        solid.plot_surface(*_smoothed(surface), cmap="viridis", norm=norm, rcount=40, ccount=40, linewidth=0)
        solid.set(xlabel="direction 1", ylabel="direction 2", zlabel="training loss")
        solid.locator_params(nbins=4)
        solid.set_box_aspect(None, zoom=0.88)
        figure.suptitle(f"Loss around the final model (filter-normalised); sharpness {surface['sharpness']:.3g}")


def draw_paths(path: Path, surface: Mapping[str, Any], paths: Mapping[str, Sequence[Sequence[float]]]) -> None:
    from matplotlib.colors import LinearSegmentedColormap

    with drawing(path, 6.4, 4.6) as figure:
        first, second = surface["explained"]
        axes = figure.add_subplot(xlabel=f"main direction 1 ({first:.0%})", ylabel=f"main direction 2 ({second:.0%})")
        _contours(figure, axes, surface, LinearSegmentedColormap.from_list("pale", ["white", "#A8A8A8"]), "grey")
        lines = []
        for index, points in enumerate(paths.values()):
            a, b = np.array(points).T
            colour = COLOURS[index % len(COLOURS)]
            lines += axes.plot(a, b, "o-", color=colour, markersize=3.5, linewidth=1.4 if index else 3)
            axes.plot(a[-1], b[-1], "*", color=colour, markersize=14, markeredgecolor="white")
        if len(paths) > 1:
            figure.legend(lines, list(paths), loc="outside lower center", ncols=min(len(paths), 4))
        axes.set_title("Training path (the star is the end)")
