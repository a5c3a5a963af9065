"""Every use of a private name of torchmetrics. tests/test_internals.py fails when one goes."""

from collections.abc import Iterator
from contextlib import contextmanager

from torchmetrics import Metric


@contextmanager
def restoring_metric(metric: Metric) -> Iterator[None]:
    """Updates in the block are forgotten afterwards, and do not wait for other ranks."""
    state, count, syncs = metric._copy_state_dict(), metric._update_count, metric.dist_sync_on_step
    metric.dist_sync_on_step = False
    try:
        yield
    finally:
        vars(metric).update(state, _update_count=count, _computed=None, dist_sync_on_step=syncs)
