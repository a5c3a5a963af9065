"""The W&B run that ends a sweep: it holds the sweep's tables and plots."""

import io
import shlex
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from fl_common.console import WARNING
from fl_common.errors import UserError
from fl_common.isolation import patched
from fl_common.plain_values import digest_of
from fl_lightning.commands.sweep_plan import Planned
from fl_lightning.core.publication import Publication
from fl_lightning.executors.local.hardware import is_follower
from fl_lightning.experiment.private_data import publication_of
from fl_lightning.experiment.wandb_runs import COMPARISON, wandb_logger, wandb_mode
from fl_lightning.report.compare import compare
from fl_lightning.report.paper_table import PaperTable
from fl_lightning.report.table import grid_of
from fl_lightning.run.tracking import Tracker, log


def log_comparison(runs: Sequence[Planned], out: Path, metric: str | None, mode: str | None) -> None:
    settings = runs[0].settings
    if any(wandb_mode(run.settings.wandb) == "disabled" for run in runs) or is_follower():
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                tables = compare([run.folder for run in runs], folder, metric=metric, mode=mode)
        except UserError as error:
            print(f"{WARNING}The sweep's tables were not logged to W&B. {error}", file=sys.stderr)
        else:
            paper = PaperTable.of(tables, None)
            grids = {"table": paper.rows} | {f"cases/{own.case.title}": grid_of(own) for own in tables}
            name = f"{out.resolve().name}: comparison"
            logger = wandb_logger(settings.wandb, settings.wandb_project, out, name=name, job_type=COMPARISON)
            strictest = next((own for run in runs if (own := publication_of(run.settings)).private_method), None)
            # The same results are the same run, however often the sweep is started.
            tracker = Tracker([logger], digest_of([str(out.resolve()), grids]), strictest or Publication())
            with patched(log, info=lambda *_: None):
                tracker.open({"caption": paper.caption, "warnings": paper.warnings})
                for key, (headings, *rows) in grids.items():
                    tracker.log_table(key, list(map(str, headings)), [list(map(str, row)) for row in rows])
                tracker.log_plots(sorted(Path(folder).glob("*.png")), 0)
                tracker.close(succeeded=True)
            sys.modules["wandb"].teardown()  # its service would not survive the forks of a later sweep
    _say_how_to_upload(out)


def _say_how_to_upload(out: Path) -> None:
    depths = sorted({len(run.relative_to(out).parts) - 2 for run in out.rglob("wandb/offline-run-*")})
    if patterns := [f"{shlex.quote(str(out))}/{'*/' * depth}wandb/offline-run-*" for depth in depths]:
        print(f"W&B ran offline. To upload the whole sweep: wandb sync {' '.join(patterns)}")
