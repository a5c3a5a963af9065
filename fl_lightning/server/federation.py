"""What the server works with in every round."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fl_lightning.core.executor import Executor, ServerWork
from fl_lightning.core.global_model import GlobalModel
from fl_lightning.core.plan import Plan
from fl_lightning.server.keys import Secrets
from fl_lightning.server.schedule import Schedule
from fl_lightning.server.store import Store

log = logging.getLogger("fl_lightning")


@dataclass(frozen=True)
class Federation:
    plan: Plan
    model: GlobalModel
    executor: Executor
    own_work: ServerWork
    store: Store
    secrets: Secrets
    out: Path | None
    base_lr: float  # the module's own, before any scheduler
    has_scheduler: bool
    label_counts: np.ndarray | None  # clients by classes, for plots and metrics; only a simulation has them
    schedule: Schedule = field(default_factory=Schedule)
    _noticed: set[str] = field(default_factory=set)

    def notice(self, texts: Iterable[str]) -> None:
        """Tell the user each text once in a run."""
        for text in texts:
            if text not in self._noticed:
                self._noticed.add(text)
                log.warning(text)
