"""What a site has to tell the user. It goes up with the upload, so that the run says each thing once."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fl_common.isolation import diverting_wandb, patched
from fl_common.steps import LIGHTNING_PACKAGES


@contextmanager
def gathering_notices() -> Iterator[list[str]]:
    """Lightning's warnings are among them; other warnings are shown as always."""
    notices: list[str] = []
    show = warnings.showwarning

    def note_warning(message: Any, category: Any, filename: str, *rest: Any, **options: Any) -> None:
        if set(Path(filename).parts[-6:]) & set(LIGHTNING_PACKAGES):
            notices.append(f"Lightning warns: {message}")
        else:
            show(message, category, filename, *rest, **options)

    def drop(*_: Any, **__: Any) -> None:
        """It would reach the run's record from rank 0's clients alone, and whether or not the run is private."""
        notices.append("On clients, anything passed to wandb.log is dropped. Log numbers with self.log.")

    with diverting_wandb(drop), patched(warnings, showwarning=note_warning):
        yield notices
