"""Every use of a private name of torchmetrics. tests/common/test_internals.py fails when one goes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import _bincount


@contextmanager
def restoring_metric(metric: Metric) -> Iterator[None]:
    """Updates in the block are forgotten afterwards, and do not wait for other ranks."""
    state, count, syncs = metric._copy_state_dict(), metric._update_count, metric.dist_sync_on_step
    metric.dist_sync_on_step = False
    try:
        yield
    finally:
        vars(metric).update(state, _update_count=count, _computed=None, dist_sync_on_step=syncs)


def last_batch_value(metric: Metric) -> Tensor | None:
    """What calling the metric last returned, if that is one number."""
    value = metric._forward_cache
    return value if isinstance(value, Tensor) and value.numel() == 1 else None


def forget_computed_value(metric: Metric) -> None:
    metric._computed = None


@contextmanager
def counting_without_a_mesh() -> Iterator[None]:
    """In deterministic mode a confusion matrix is counted in a table of batch x classes^2 entries, which is 2 GB for
    1,000 classes. Integer counts are the same in any order, so `torch.bincount` will do."""
    users = [
        vars(module)
        for name, module in list(sys.modules.items())
        if name.startswith("torchmetrics.") and vars(module).get("_bincount") is _bincount
    ]
    for names in users:
        names["_bincount"] = _plain_bincount
    try:
        yield
    finally:
        for names in users:
            names["_bincount"] = _bincount


def _plain_bincount(x: Tensor, minlength: int | None = None) -> Tensor:
    return torch.bincount(x, minlength=len(x.unique()) if minlength is None else minlength)
