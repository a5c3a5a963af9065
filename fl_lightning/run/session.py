"""Rank 0's run from start to end: rounds, checkpoints, logs and callbacks."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from fl_callbacks._helpers.errors import UserError, check_range
from fl_callbacks._helpers.isolation import derive_seed, seed_all
from fl_lightning.client.embedding import bar_interval
from fl_lightning.core.method import restore_state, saved_state
from fl_lightning.data import partition
from fl_lightning.run import figures as run_figures
from fl_lightning.run import folder as run_folder
from fl_lightning.run.callbacks import RoundTrainer
from fl_lightning.run.folder import RunFolder
from fl_lightning.run.tracking import Tracker
from fl_lightning.runtime.interrupts import Interrupts
from fl_lightning.server.round import TIME_PARTS, Federation

log = logging.getLogger("fl_lightning")


@dataclass(frozen=True)
class Options:
    """The trainer's settings that concern rank 0 alone."""

    lr_schedule: Callable[[int], float] | None
    eval_every: int
    callbacks: Sequence[Callback]
    loggers: list[Any]
    enable_progress_bar: bool
    config: Mapping[str, Any]
    identity: Mapping[str, Any]

    def factor(self, round_number: int) -> float:
        factor = 1.0 if self.lr_schedule is None else self.lr_schedule(round_number)
        check_range(f"lr_schedule({round_number})", factor)
        return float(factor)


class Session:
    def __init__(
        self, federation: Federation, options: Options, folder: RunFolder | None, saved: Mapping[str, Any] | None
    ) -> None:
        self.federation, self.options, self.folder, self.saved = federation, options, folder, saved
        self.tracker = Tracker(options.loggers, saved and saved["wandb_id"])  # type: ignore[arg-type]
        self.view = RoundTrainer(federation, options.callbacks, options.loggers, options.eval_every)
        self.interrupts = Interrupts()
        self.finished_round = 0
        self._preparation_seconds = 0.0  # counted in the next row
        self._unsaved = False  # whether the state is that of a finished round that the checkpoint lacks

    def run(self) -> dict[str, Any]:
        with self.interrupts.installed(), self.view.attached():
            try:
                self._begin()
                self._rounds()
                summary = self._finish()
            except BaseException as error:
                self._abandon(error)
                raise
        self.tracker.close(succeeded=True)
        return summary

    def _call(self, *hooks: str) -> None:
        for hook in hooks if self.view.callbacks else ():
            seed_all(derive_seed(self.federation.plan.seed, self.federation.round, hook), self.federation.device)
            self.view.call(hook)

    def _begin(self) -> None:
        federation = self.federation
        self.view.call("setup", "fit")
        federation.factor = self.options.factor(1)
        federation.each("setup")
        if self.saved:
            self._restore(self.saved)
        if self.folder:
            self.folder.write_config(self.options.config)
            self.folder.write_metrics(federation.history)
            shards = federation.plan.clients
            if all(shard.source is shards[0].source for shard in shards):
                partition.save([shard.indices for shard in shards], self.folder.path / "partition.json")
        self.tracker.open(self.options.config, federation.history)
        self._call("on_fit_start")
        began = time.perf_counter()
        federation.share_model(constants=True)
        if not self.saved:
            with federation.timed("server"):
                federation.each("start")
            federation.share_model(constants=True)
        if federation.round < federation.plan.rounds:
            federation.skip_frozen_backbone()
        self._call("on_train_start")
        self._preparation_seconds = time.perf_counter() - began
        if not self.saved:
            with self.interrupts.deferred():
                if federation.row or not federation.plan.rounds:  # a method has something to show before round 1
                    began = time.perf_counter()
                    if federation.plan.test:
                        federation.evaluate()
                    self._record(began)
                self._unsaved = True
                self._save()

    def _rounds(self) -> None:
        federation, rounds = self.federation, self.federation.plan.rounds
        hidden = not self.options.enable_progress_bar or federation.round >= rounds
        bar = tqdm(
            desc=self.options.config.get("name") or self.options.config["method"],
            total=rounds,
            initial=federation.round,
            unit="round",
            disable=hidden,
            mininterval=bar_interval(),
        )
        with bar, logging_redirect_tqdm([log] if log.handlers else []):
            while federation.round < rounds and not self.view.should_stop:
                self._round()
                if accuracy := [
                    row["test/accuracy"]
                    for row in federation.history[-self.options.eval_every :]
                    if "test/accuracy" in row
                ]:
                    bar.set_postfix_str(f"accuracy {accuracy[-1]:.2%}", refresh=False)
                bar.update()
        with self.interrupts.deferred():
            self._save()

    def _round(self) -> None:
        federation, view, began = self.federation, self.view, time.perf_counter()
        number = federation.round = self.finished_round + 1
        federation.factor = self.options.factor(number)
        view.current_epoch = number - 1
        if self.folder:
            self.folder.withdraw_results()
        self._call("on_train_epoch_start")
        federation.train_clients()
        with self.interrupts.deferred():
            self._unsaved = False
            federation.aggregate()
            view.global_step = number
            evaluates = federation.plan.test and (
                number % self.options.eval_every == 0 or number == federation.plan.rounds
            )
            if evaluates:
                self._call("on_validation_start", "on_validation_epoch_start")
                federation.evaluate()
            if view.callbacks:
                view.publish(federation.row)
            self._call(*(("on_validation_epoch_end", "on_validation_end") if evaluates else ()), "on_train_epoch_end")
            self._record(began)
            view.should_stop = view.should_stop or federation.should_stop
            self.finished_round, self._unsaved = number, True
            # ModelCheckpoint has deleted its last best file, which an older checkpoint would still name.
            if self.folder and (self.folder.save_is_due or view.wrote_model):
                self._save()

    def _record(self, began: float) -> None:
        row = self.federation.close_row(time.perf_counter() - began + self._preparation_seconds)
        self._preparation_seconds = 0.0
        if self.folder:
            self.folder.write_metrics(self.federation.history)
        self.tracker.log_row(row)

    def _save(self) -> None:
        federation = self.federation
        if not (self.folder and self._unsaved):
            return
        self._unsaved = self.view.wrote_model = False
        state = {
            "round": self.finished_round,
            "identity": self.options.identity,
            "factors": [self.options.factor(number) for number in range(1, self.finished_round + 1)],
            "model": federation.module.state_dict(),
            "methods": {method.name: saved_state(method) for method in federation.methods},
            "callbacks": {callback.state_key: callback.state_dict() for callback in self.view.callbacks},
            "stopped": bool(self.view.should_stop),
            "history": federation.history,
            "survey_bytes": federation.survey_bytes,
            "uploads": federation.uploads,
            "wandb_id": self.tracker.wandb_id,
        }
        self.folder.save(state, federation.store)

    def _restore(self, saved: Mapping[str, Any]) -> None:
        federation, view = self.federation, self.view
        federation.module.load_state_dict(saved["model"])
        for method in federation.methods:
            restore_state(method, move_data_to_device(saved["methods"][method.name], federation.device))
        for callback in view.callbacks:
            if state := saved["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)
        self.finished_round = federation.round = view.current_epoch = view.global_step = saved["round"]
        federation.history, view.should_stop = saved["history"], saved["stopped"]
        federation.survey_bytes.update(saved["survey_bytes"])
        federation.uploads = saved["uploads"]
        view.publish(federation.history[-1] if federation.history else {})
        log.info(f"Resuming after round {self.finished_round}.")

    def _finish(self) -> dict[str, Any]:
        federation = self.federation
        federation.each("finish")
        history = federation.history
        if self.folder:
            figures = self.folder.path / "figures"
            run_figures.draw_curves(figures / "curves.png", history, self.options.config["method"])
            if federation.label_counts is not None:
                run_figures.draw_partition(figures / "partition.png", federation.label_counts)
            # LossLandscape logs its own.
            self.tracker.log_figures(
                sorted(set(figures.glob("*.png")) - set(figures.glob("landscape*"))), federation.round
            )
        began = time.perf_counter()
        self._call("on_train_end", "on_fit_end")
        self.view.call("teardown", "fit")
        federation.share_model(constants=True)
        seconds = {part: math.fsum(row[f"time/{part}_seconds"] for row in history) for part in ("round", *TIME_PARTS)}
        last = next((row for row in reversed(history) if "test/loss" in row), {})
        summary = {
            "rounds": federation.round,
            "test_accuracy": last.get("test/accuracy"),
            "test_loss": last["test/loss"] if math.isfinite(last.get("test/loss", math.nan)) else None,
            "weights_sha256": run_folder.weights_hash(federation.module),
            "partition_fingerprint": self.options.identity["the partition"],
            "test_fingerprint": self.options.identity["the test data"],
            "upload_bytes": federation.uploads,
            "seconds": {
                "rounds": seconds.pop("round"),
                **seconds,
                "saving": self.folder.saving_seconds if self.folder else 0.0,
                "final_callbacks": time.perf_counter() - began,
            },
            "versions": run_folder.library_versions(),
        }
        if self.folder:
            self.folder.write_results(federation.module, summary)
        return summary

    def _abandon(self, error: BaseException) -> None:
        try:
            with self.interrupts.deferred():
                self._save()
        except UserError as failure:
            log.warning(str(failure))
        finally:
            with suppress(Exception):
                self.view.call("on_exception", error)
            self.tracker.close(succeeded=False)
        if self.folder and self.folder.state_file.exists() and not isinstance(error, UserError):
            error.add_note(f"The checkpoint in {self.folder.path} stands; fit(..., resume=True) goes on from it.")
