"""One look for all figures, and their way to a file and to loggers."""

import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fl_common.files import atomic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
DASHES = ("-", "--", ":", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 3)))
LEGEND_ROOM = 0.4  # inches that a figure's own height allows for its legend
_STYLE: Any = {
    "text.parse_math": False,  # a $ in a name stays a $
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}


def line_style(index: int) -> dict[str, Any]:
    """Forty lines that can be told apart."""
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index // len(COLOURS) % len(DASHES)]}


@contextmanager
def drawing(path: Path, width: float, height: float, *, pdf: bool = False) -> Iterator["Figure"]:
    """Yield a figure that is saved as a PNG afterwards. It bypasses pyplot, so no window or global state is touched."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler

    with matplotlib.rc_context({**_STYLE, "axes.prop_cycle": cycler(color=COLOURS)}):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        _fit_legend(figure)
        with atomic(path) as partial:
            figure.savefig(partial, format="png", dpi=150)
        if pdf:
            with atomic(path.with_suffix(".pdf")) as partial:
                figure.savefig(partial, format="pdf", metadata={"CreationDate": None})


def _fit_legend(figure: Any) -> None:
    """Matplotlib cuts off a legend that is too wide, and squeezes the axes for one that is tall."""
    if len(figure.legends) != 1:
        return
    (legend,), (width, height) = figure.legends, figure.get_size_inches()

    def inches(artist: Any) -> Any:
        return artist.get_window_extent().size / figure.dpi

    if inches(legend)[0] > width - 0.2 or len(legend.texts) > len(COLOURS):
        handles, labels = legend.legend_handles, [textwrap.fill(text.get_text(), 50) for text in legend.texts]
        legend.remove()
        for columns in range(min(len(labels), 4), 0, -1):
            figure.legends.clear()
            legend = figure.legend(handles, labels, loc="outside lower center", ncols=columns, handlelength=3)
            if inches(legend)[0] <= width - 0.2:
                break
        own_width, own_height = inches(legend)
        figure.set_size_inches(max(width, own_width + 0.2), height + max(0, own_height - LEGEND_ROOM))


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
