"""A callback that draws the loss around the trained model and along its training path."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from fl_callbacks.maths import landscape
from fl_callbacks.maths.landscape import Plane, Point
from fl_common.errors import UserError, check_count, check_range
from fl_common.files import load_tree, read_json, save_tree, write_json
from fl_common.flat import Layout
from fl_common.isolation import own_randomness
from fl_common.landscape_plots import draw_paths, draw_surface
from fl_common.plotting import log_figure
from fl_common.workers import Worker, runner_of

Measure = Callable[[Plane, Sequence[Point], int], list[float]]
SNAPSHOTS = 10
SMALLEST_GRID = (5, 64)  # resolution, samples
DRAWING_SECONDS = 1.5


def load_path(folder: Path) -> Tensor:
    """The snapshots in a folder as rows of weights. All but the first are stored as half-precision offsets."""
    start, *offsets = (load_tree(file) for file in sorted(folder.glob("*.safetensors")))
    return torch.stack([start, *(start + offset for offset in offsets)])


def measure_grid(measure: Measure, plane: Plane, a: list[float], b: list[float], samples: int) -> dict[str, Any]:
    losses = measure(plane, landscape.grid(a, b), samples)
    return {
        "a": a,
        "b": b,
        "loss": [losses[row : row + len(a)] for row in range(0, len(losses), len(a))],
        "samples": samples,
    }


class LossLandscape(Callback):
    """When training ends, draws the loss around the model and along its training path, and measures sharpness.

    It measures `training_step` in eval mode, so it needs automatic optimisation. The first plot spans two random
    directions whose filters have the norms of the model's (Li et al., 2018). The second spans the two main directions
    of about ten snapshots. That path is a projection, and all points use the final BatchNorm statistics, so its
    contours are not the losses that training saw.

    The plots go to figures/ and to the loggers, and their grids to landscape/. Weights, buffers and random state are
    restored afterwards.

    Args:
        resolution: The points on each side of a grid.
        samples: The training samples on which the loss is measured.
        span: How far the first grid reaches from the model.
        path: Whether to keep snapshots and draw the second plot.
        time_share: Shrink the grids until they take at most this share of the training time, down to about 5 points a
            side and 64 samples. Sharpness always uses all `samples`.
        dirpath: The folder for the results. By default it is the trainer's log folder.
        seed: Seeds the random directions.

    Attributes:
        sharpness: After training, the mean rise of the loss at eight points on a circle of radius 0.1 in the first
            plane.
    """

    def __init__(
        self,
        resolution: int = 11,
        samples: int = 256,
        *,
        span: float = 0.5,
        path: bool = True,
        time_share: float | None = None,
        dirpath: str | Path | None = None,
        seed: int = 0,
    ) -> None:
        check_count("resolution", resolution, 3)
        check_count("samples", samples)
        check_range("span", span, exclusive=True)
        self.resolution, self.samples, self.span, self.path = resolution, samples, span, path
        self.time_share, self.dirpath, self.seed = time_share, dirpath, seed
        self.sharpness: float | None = None
        self._epochs_done = 0
        self._earlier_seconds = 0.0
        self._began: float | None = None
        self._folder: Path | None = None
        self._measure: Measure | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Built now, so that what cannot work is refused before training and not after it.
        self._measure = _shared_among_ranks(trainer, pl_module)
        # Every rank asks for log_dir, which is a collective.
        folder = Path(self.dirpath or trainer.log_dir or trainer.default_root_dir)
        _check_replaces_only_its_own(folder)
        earlier, self._folder, self._began = self._folder, folder, time.perf_counter()
        self._epochs_done = trainer.current_epoch
        if not (self.path and trainer.is_global_zero):
            return
        snapshots = folder / "landscape" / "path"
        if self._epochs_done and earlier and earlier.resolve() != folder.resolve():  # a resumed run in a new log folder
            for file in (earlier / "landscape" / "path").glob("*.safetensors"):
                save_tree(snapshots / file.name, load_tree(file))
        for file in snapshots.glob("*.safetensors"):
            if not self._epochs_done or int(file.stem) > self._epochs_done:
                file.unlink()
        if not any(snapshots.glob("*.safetensors")):
            self._snapshot(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        done = self._epochs_done = trainer.current_epoch + 1
        total = trainer.max_epochs or -1
        # Denser at first, where the weights move most.
        due = {round(total * (k / SNAPSHOTS) ** 2) for k in range(1, SNAPSHOTS + 1)} if total > 0 else set()
        if self.path and trainer.is_global_zero and (done in due or (total <= 0 and done.bit_count() == 1)):
            self._snapshot(pl_module)

    def _snapshot(self, module: LightningModule) -> None:
        assert self._folder is not None
        folder = self._folder / "landscape" / "path"
        file, weights = folder / f"{self._epochs_done:06d}.safetensors", Layout.trainable(module).read().cpu()
        earlier = sorted(set(folder.glob("*.safetensors")) - {file})
        if earlier and (start := load_tree(earlier[0])).shape == weights.shape:
            save_tree(file, (weights - start).half())
            return
        for stale in earlier:  # layers have been frozen or thawed, so the path begins again
            stale.unlink()
        save_tree(file, weights)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._folder is not None
        measure, self._measure = self._measure, None
        assert measure is not None
        with own_randomness(self.seed, pl_module.device):
            plane = landscape.random_plane(Layout.trainable(pl_module), self.seed)
            training_seconds = self._seconds()
            self.sharpness = landscape.sharpness(measure(plane, landscape.sharpness_points(), self.samples))
            resolution, samples = trainer.strategy.broadcast(self._affordable(training_seconds))
            axis = torch.linspace(-self.span, self.span, resolution).tolist()
            surface = measure_grid(measure, plane, axis, axis, samples) | {"sharpness": self.sharpness}
            path = self._path_surface(trainer, pl_module, measure, resolution, samples) if self.path else None
            if trainer.is_global_zero:
                self._publish(trainer, self._folder, surface, path)

    def _seconds(self) -> float:
        return self._earlier_seconds + (0.0 if self._began is None else time.perf_counter() - self._began)

    def _affordable(self, training_seconds: float) -> tuple[int, int]:
        resolution, samples = self.resolution, self.samples
        if self.time_share is None:
            return resolution, samples
        spent = self._seconds() - training_seconds
        seconds_a_sample = spent / (len(landscape.sharpness_points()) * samples)
        # A fifth is kept back for the snapshots and for small batches, which cost more a sample.
        budget = 0.8 * self.time_share * training_seconds - spent - DRAWING_SECONDS
        while (1 + self.path) * resolution**2 * samples * seconds_a_sample > budget:
            if samples > SMALLEST_GRID[1] and (samples > 2 * SMALLEST_GRID[1] or resolution <= 9):
                samples //= 2
            elif resolution > SMALLEST_GRID[0]:
                resolution -= 2
            else:
                break
        return resolution, samples

    def _path_surface(
        self, trainer: Trainer, module: LightningModule, measure: Measure, resolution: int, samples: int
    ) -> dict[str, Any] | None:
        assert self._folder is not None
        found = None
        if trainer.is_global_zero:
            self._snapshot(module)
            snapshots = load_path(self._folder / "landscape" / "path")
            found = landscape.principal_plane([snapshots]) if len(snapshots) > 2 else None
        if (found := trainer.strategy.broadcast(found)) is None:
            return None
        plane, coordinates, explained = found
        surface = measure_grid(measure, plane, *landscape.path_axes(coordinates, resolution), samples)
        return surface | {"explained": explained, "path": coordinates[0].tolist()}

    def _publish(self, trainer: Trainer, folder: Path, surface: dict[str, Any], path: dict[str, Any] | None) -> None:
        write_json(folder / "landscape" / "surface.json", surface)
        pictures = [folder / "figures" / "landscape.png"]
        draw_surface(pictures[0], surface)
        if path:
            write_json(folder / "landscape" / "path.json", path)
            pictures.append(folder / "figures" / "landscape_path.png")
            draw_paths(pictures[1], path, {"this run": path["path"]})
        for picture in pictures:
            log_figure(trainer.loggers, picture, trainer.global_step)
        for logger in trainer.loggers:
            logger.log_metrics({"landscape/sharpness": surface["sharpness"]}, trainer.global_step)

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self._seconds(), "folder": self._folder and str(self._folder), "sharpness": self.sharpness}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._earlier_seconds, self._began, self.sharpness = state_dict["seconds"], None, state_dict["sharpness"]
        self._folder = Path(state_dict["folder"]) if state_dict["folder"] else None


def _check_replaces_only_its_own(folder: Path) -> None:
    """Each picture is written after its grid, so one without a grid is the user's."""
    for grid, picture in (("surface.json", "landscape.png"), ("path.json", "landscape_path.png")):
        if (folder / "landscape" / grid).exists():
            read_json(folder / "landscape" / grid)  # which refuses a file of another program
        elif (taken := folder / "figures" / picture).exists():
            raise UserError(f"LossLandscape would replace {taken}, which it did not draw. Give it another dirpath.")


def _losses_at(worker: Worker, plane: Plane, points: Sequence[Point], samples: int) -> list[float]:
    own = points[worker.rank :: worker.world_size]
    with worker.training_batches(samples) as batches:
        return landscape.losses_on(worker.module, plane, own, batches, worker.autocast)


def _shared_among_ranks(trainer: Trainer, module: LightningModule) -> Measure:
    if not module.automatic_optimization:
        raise UserError(
            "LossLandscape needs automatic optimisation. It calls training_step to measure the loss, which under "
            "manual optimisation would train the model."
        )
    run_on_workers = runner_of(trainer, module, "LossLandscape")

    def measure(plane: Plane, points: Sequence[Point], samples: int) -> list[float]:
        by_rank = run_on_workers(_losses_at, plane, list(points), samples)
        return [by_rank[index % len(by_rank)][index // len(by_rank)] for index in range(len(points))]

    return measure
