"""One look for all figures, and their way to a file and to loggers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fl_callbacks._helpers.files import atomic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_STYLE: Any = {
    "text.parse_math": False,  # a $ in a name stays a $
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator["Figure"]:
    """Yield a figure that is saved as a PNG afterwards. It bypasses pyplot, so no window or global state is touched."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler

    with matplotlib.rc_context({**_STYLE, "axes.prop_cycle": cycler(color=COLOURS)}):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        with atomic(path) as partial:
            figure.savefig(partial, format="png", dpi=150)


def is_wandb(logger: Any) -> bool:
    """By name, since `lightning` and `pytorch_lightning` each have the class."""
    return any(kind.__name__ == "WandbLogger" for kind in type(logger).__mro__)


def log_figure(loggers: Iterable[Any], path: Path, step: int) -> None:
    """Send a PNG to the loggers that take images: W&B and TensorBoard."""
    from PIL import Image

    key = f"figures/{path.stem}"
    for logger in loggers:
        if is_wandb(logger):
            logger.log_image(key, [str(path)])
        elif hasattr(getattr(logger, "experiment", None), "add_image"):
            with Image.open(path) as image:
                logger.experiment.add_image(key, np.array(image.convert("RGB")), step, dataformats="HWC")
