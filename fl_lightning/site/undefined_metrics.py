"""torchmetrics gives 0 for an AUC without both classes, and warns. A mean over clients needs NaN in its place."""

import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torchmetrics import Metric

from fl_common.isolation import patched
from fl_common.torchmetrics_internals import forget_computed_value

UNDEFINED = "No (positive|negative) samples"


@contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    noted: list[str] = []
    show = warnings.showwarning

    def note(message: Any, *rest: Any, **options: Any) -> None:
        if re.match(UNDEFINED, str(message)):
            noted.append(str(message))
        else:
            show(message, *rest, **options)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", UNDEFINED)
        warnings.showwarning = note  # type: ignore[assignment]
        yield noted


def defined_or_nan(metric: Metric, compute: Callable[[], Any]) -> Any:
    with _noting_warnings() as noted:
        value = compute()
    if not noted:
        return value
    forget_computed_value(metric)  # or the next call would give it without a warning
    return apply_to_collection(value, Tensor, lambda own: own * math.nan)


@contextmanager
def undefined_as_nan(module: nn.Module) -> Iterator[tuple[list[str], Callable[[], None]]]:
    """For the module's Metric objects.

    Yields the warnings of metrics that are called as functions, and a function that takes in Metrics made since.
    """
    with ExitStack() as stack:
        watched: dict[int, Metric] = {}

        def watch_new_metrics() -> None:
            for layer in module.modules():
                if isinstance(layer, Metric) and id(layer) not in watched:
                    watched[id(layer)] = layer
                    stack.enter_context(patched(layer, compute=partial(defined_or_nan, layer, layer.compute)))

        watch_new_metrics()
        yield stack.enter_context(_noting_warnings()), watch_new_metrics
