"""Rows and plots on their way to Lightning loggers. In W&B the round is the x-axis, and each round stands once."""

import logging
import math
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from fl_common.isolation import patched
from fl_common.lightning_internals import is_offline, set_wandb_run, wandb_arguments, wandb_run_of
from fl_common.plotting import is_wandb, log_figure
from fl_lightning.core.publication import MACHINE, Publication

log = logging.getLogger("fl_lightning")
UPLOAD_SECONDS = 60  # that a finished run waits for W&B


def has_wandb_key() -> bool:
    import wandb

    try:
        return wandb.login(prompt=False, verify=False)
    except wandb.errors.Error as error:
        log.warning(f"W&B does not take its key: {error}")
        return False


class Tracker:
    def __init__(self, loggers: Sequence[Any], wandb_id: str | None, publication: Publication) -> None:
        self._publication = publication
        self.wandb = next((logger for logger in loggers if is_wandb(logger)), None)
        self.loggers = list(loggers)
        self.wandb_id = wandb_id
        self._run: Any = None
        self._owns_run = False
        self._uploaded = -1  # the last round that W&B already has
        self._so_far: dict[str, float] = {"comm/total_bytes": 0}

    def start_wandb(self) -> None:
        if self.wandb and self._run is None:
            with patched(sys, argv=sys.argv[:1]):  # W&B records the command line, which may hold any method's secret
                self._open_wandb(self.wandb)

    def open(self, config: Mapping[str, Any]) -> None:
        self.start_wandb()
        if self.wandb:
            self._run.config.update(dict(config), allow_val_change=True)
        for logger in self.loggers:
            if logger is not self.wandb:
                logger.log_hyperparams(dict(config))

    def _open_wandb(self, logger: WandbLogger) -> None:
        import wandb

        arguments: Any = wandb_arguments(logger)
        self._owns_run = wandb_run_of(logger) is None and wandb.run is None
        if self._owns_run:
            asked = arguments.get("mode") or ("offline" if is_offline(logger) else os.environ.get("WANDB_MODE"))
            mode = asked if asked not in (None, "online") else "online" if has_wandb_key() else "offline"
            arguments |= {
                "mode": mode,
                "id": arguments.get("id") or self.wandb_id,
                "resume": "allow" if mode == "online" else None,
            }
            arguments.pop("anonymous", None)
            arguments["settings"] = self._settings(arguments.get("settings") or {})
            # W&B's background service keeps the working folder of its first run.
            arguments["dir"] = Path(arguments.get("dir") or ".").absolute()
            try:
                set_wandb_run(logger, wandb.init(**arguments))
            except (wandb.errors.Error, TimeoutError) as error:
                log.warning(f"W&B cannot be reached ({type(error).__name__}), so the run is logged offline.")
                wandb.teardown()
                set_wandb_run(logger, wandb.init(**arguments | {"mode": "offline", "resume": None}))
        run = self._run = logger.experiment
        self.wandb_id = run.id
        run.define_metric("round")
        run.define_metric("*", step_metric="round")
        if self._owns_run and not (run.offline or run.disabled):
            log.info(f"The run is on W&B at {run.url}")
        if run.resumed:
            self._uploaded = int(run.summary.get("round", -1))
        elif run.offline and self._owns_run:
            # Offline, W&B cannot append. The whole history is logged again, so the earlier part would double it.
            folder = Path(run.dir).parent
            for earlier in folder.parent.glob(f"offline-run-*-{run.id}"):
                if earlier != folder:
                    shutil.rmtree(earlier)

    def _settings(self, given: Any) -> dict[str, Any]:
        import wandb

        given = given.model_dump(exclude_unset=True) if isinstance(given, wandb.Settings) else given
        settings: dict[str, Any] = {"finish_timeout": UPLOAD_SECONDS, "finish_timeout_raises": True}
        settings |= {name: given[name] for name in given if name in wandb.Settings.model_fields}
        if not self._publication.allows("fact", MACHINE):
            settings |= {"x_disable_meta": True, "x_disable_stats": True, "console": "off"}
        return settings

    def catch_up(self, history: Sequence[Mapping[str, float]], preparation_bytes: float) -> None:
        """Take in what came before: W&B gets the rows that it lacks, and other loggers have theirs."""
        self._so_far["comm/total_bytes"] += preparation_bytes
        for row in history:
            self._log_to_wandb(self._with_totals(row))

    def log_row(self, row: Mapping[str, float]) -> None:
        self._log_to_wandb(row := self._with_totals(row))
        for logger in self.loggers:
            if logger is not self.wandb:
                logger.log_metrics(row, int(row["round"]))

    def _with_totals(self, row: Mapping[str, float]) -> dict[str, float]:
        so_far = self._so_far
        so_far["comm/total_bytes"] += row["comm/bytes_up"] + row["comm/bytes_down"]
        if "test/accuracy" in row:
            so_far["test/best_accuracy"] = max(row["test/accuracy"], so_far.get("test/best_accuracy", 0))
        return _known(row) | so_far

    def _log_to_wandb(self, row: Mapping[str, float]) -> None:
        if self.wandb and row["round"] > self._uploaded:
            self._run.log(dict(row))

    def log_plots(self, pictures: Sequence[Path], round_number: int) -> None:
        for picture in pictures:
            log_figure(self.loggers, picture, round_number)

    def log_table(self, key: str, columns: list[str], rows: list[list[Any]]) -> None:
        if self.wandb:
            self.wandb.log_table(key, columns, rows)

    def close(self, succeeded: bool) -> None:
        for logger in self.loggers:
            if logger is not self.wandb:
                logger.finalize("success" if succeeded else "failed")
        if self.wandb and self._run is not None and self._owns_run:
            self._finish_wandb(self.wandb, succeeded)

    def _finish_wandb(self, logger: WandbLogger, succeeded: bool) -> None:
        run, how_to_upload = self._run, f"To upload the run: wandb sync {Path(self._run.dir).parent}"
        if run.offline:
            log.info(f"W&B ran offline. {how_to_upload}")
        elif not run.disabled:
            log.info(f"Uploading the rest of the run to {run.url}")
        try:
            run.finish(0 if succeeded else 1)
        except TimeoutError:
            log.warning(f"W&B has not taken the whole run in time. {how_to_upload}")
        set_wandb_run(logger, None)


def _known(row: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in row.items() if not math.isnan(value)}
