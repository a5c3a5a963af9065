"""Rank 0's run from start to end: rounds, checkpoints, logs and callbacks."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Callback
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from fl_callbacks._helpers.errors import UserError, check_range
from fl_lightning.core.console import bar_interval
from fl_lightning.core.federation import TIME_PARTS, Federation
from fl_lightning.core.method import Method
from fl_lightning.data import partition
from fl_lightning.run import checkpoint, figures
from fl_lightning.run.callbacks import RoundTrainer
from fl_lightning.run.folder import RunFolder, library_versions, weights_hash
from fl_lightning.run.tracking import Tracker
from fl_lightning.runtime.executor import ProcessExecutor
from fl_lightning.runtime.interrupts import Interrupts
from fl_lightning.server.hooks import ServerHooks
from fl_lightning.server.metrics import close_row
from fl_lightning.server.round import evaluate, run_round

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
    identity: Mapping[str, Any]  # all that a resumed run must share with the saved one
    fingerprints: Mapping[str, str]  # the part of it that stands for data and code

    def lr_factor(self, round_number: int) -> float:
        factor = 1.0 if self.lr_schedule is None else self.lr_schedule(round_number)
        check_range(f"lr_schedule({round_number})", factor)
        return float(factor)


class RunLoop:
    def __init__(
        self,
        federation: Federation,
        executor: ProcessExecutor,
        methods: Sequence[Method],
        options: Options,
        folder: RunFolder | None,
        saved: Mapping[str, Any] | None,
    ) -> None:
        self.federation, self.executor, self.hooks = federation, executor, ServerHooks(federation, methods)
        self.options, self.folder, self.saved = options, folder, saved
        self.tracker = Tracker(options.loggers, saved["wandb_id"] if saved else None)
        self.trainer = RoundTrainer(federation, executor, options.callbacks, options.loggers, options.eval_every)
        self.interrupts = Interrupts()
        self.finished_round = 0
        self._preparation_seconds = 0.0  # counted in the next row
        self._unsaved = False  # whether the state is that of a finished round that the checkpoint lacks
        self._rest_of_round = ExitStack()

    def run(self) -> dict[str, Any]:
        with self.interrupts.installed(), self.trainer.attached():
            try:
                self._begin()
                self._rounds()
                summary = self._finish()
            except BaseException as error:
                self._abandon(error)
                raise
        self.tracker.close(succeeded=True)
        return summary

    def _begin(self) -> None:
        federation = self.federation
        self.trainer.call("setup", "fit")
        federation.lr_factor = self.options.lr_factor(1)
        self.hooks.call_each("setup")
        if self.saved:
            checkpoint.restore(self.saved, federation, self.hooks.methods, self.trainer)
            self.executor.publish(self.trainer.settings)
            self.finished_round = federation.round
            log.info(f"Resuming after round {self.finished_round}.")
        if self.folder:
            self.folder.write_config(self.options.config)
            self.folder.write_metrics(federation.history)
            shards = federation.plan.clients
            if all(shard.source is shards[0].source for shard in shards):
                partition.save([shard.indices for shard in shards], self.folder.path / "partition.json")
        self.tracker.open(self.options.config, federation.history)
        self.trainer.call("on_fit_start")
        began = time.perf_counter()
        if not self.saved:
            with federation.timed("server"):
                self.hooks.call_each("start")
        if federation.round < federation.plan.rounds:
            with federation.timed("clients"):
                self.executor.skip_frozen_backbone()
        self.trainer.call("on_train_start")
        self._preparation_seconds = time.perf_counter() - began
        if not self.saved:
            with self.interrupts.deferred():
                if federation.row or not federation.plan.rounds:  # a method has something to show before round 1
                    began = time.perf_counter()
                    if federation.plan.test:
                        evaluate(federation)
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
            while federation.round < rounds and not self.trainer.should_stop:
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
        federation, trainer, began = self.federation, self.trainer, time.perf_counter()
        number = federation.round = self.finished_round + 1
        federation.lr_factor = self.options.lr_factor(number)
        evaluates = bool(federation.plan.test) and (
            number % self.options.eval_every == 0 or number == federation.plan.rounds
        )
        if self.folder:
            self.folder.withdraw_results()
        trainer.begin_round(number, federation.lr_factor)
        trainer.call("on_train_epoch_start")
        trainer.call("on_train_batch_start", None, 0)
        with self._rest_of_round:
            run_round(federation, self.hooks, self, evaluates=evaluates)
            if trainer.callbacks:
                trainer.publish(federation.row)
            trainer.call("on_train_batch_end", None, None, 0)
            for hook in ("on_validation_epoch_end", "on_validation_end") if evaluates else ():
                trainer.call(hook)
            trainer.call("on_train_epoch_end")
            trainer.should_stop = trainer.should_stop or federation.should_stop
            self._record(began)
            self.finished_round, self._unsaved = number, True
            # ModelCheckpoint has deleted its last best file, which an older checkpoint would still name.
            if self.folder and (self.folder.save_is_due or trainer.wrote_model):
                self._save()

    def uploads_arrived(self) -> None:
        self._rest_of_round.enter_context(self.interrupts.deferred())
        self._unsaved, self.trainer.global_step = False, self.federation.round

    def evaluation_begins(self) -> None:
        self.trainer.call("on_validation_start")
        self.trainer.call("on_validation_epoch_start")

    def _record(self, began: float) -> None:
        federation = self.federation
        if federation.plan.test and (self.trainer.should_stop or federation.round == federation.plan.rounds):
            with federation.timed("evaluation"):
                federation.row |= self.executor.test_at_the_end(federation.round, federation.row)
        row = close_row(federation, time.perf_counter() - began + self._preparation_seconds)
        self._preparation_seconds = 0.0
        if self.folder:
            self.folder.write_metrics(federation.history)
        self.tracker.log_row(row)

    def _save(self) -> None:
        if not (self.folder and self._unsaved):
            return
        self._unsaved = self.trainer.wrote_model = False
        state = checkpoint.state_of(self.federation, self.hooks.methods, self.trainer) | {
            "round": self.finished_round,
            "identity": self.options.identity,
            "factors": [self.options.lr_factor(number) for number in range(1, self.finished_round + 1)],
            "wandb_id": self.tracker.wandb_id,
        }
        self.folder.save(state, self.federation.store)

    def _finish(self) -> dict[str, Any]:
        federation = self.federation
        self.hooks.call_each("finish")
        history = federation.history
        if self.folder:
            pictures = self.folder.path / "figures"
            figures.draw_curves(pictures / "curves.png", history, self.options.config["method"])
            if federation.plan.label_counts is not None:
                figures.draw_partition(pictures / "partition.png", federation.plan.label_counts)
            # LossLandscape logs its own.
            self.tracker.log_figures(
                sorted(set(pictures.glob("*.png")) - set(pictures.glob("landscape*"))), federation.round
            )
        began = time.perf_counter()
        self.trainer.call("on_train_end")
        self.trainer.call("on_fit_end")
        self.trainer.call("teardown", "fit")
        self.executor.publish()
        seconds = {part: math.fsum(row[f"time/{part}_seconds"] for row in history) for part in ("round", *TIME_PARTS)}
        last = next((row for row in reversed(history) if row.keys() & {"test/loss", "test/accuracy"}), {})
        summary = {
            "rounds": federation.round,
            "test_accuracy": last.get("test/accuracy"),
            "test_loss": last["test/loss"] if math.isfinite(last.get("test/loss", math.nan)) else None,
            "weights_sha256": weights_hash(federation.module),
            "partition_fingerprint": self.options.identity["the partition"],
            "test_fingerprint": self.options.identity["the test data"],
            "fingerprints": self.options.fingerprints,
            "upload_bytes": federation.reply_bytes,
            "seconds": {
                "rounds": seconds.pop("round"),
                **seconds,
                "saving": self.folder.saving_seconds if self.folder else 0.0,
                "final_callbacks": time.perf_counter() - began,
            },
            "versions": library_versions(),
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
                self.trainer.call("on_exception", error)
            self.tracker.close(succeeded=False)
        if self.folder and self.folder.state_file.exists() and not isinstance(error, UserError):
            error.add_note(f"The checkpoint in {self.folder.path} stands; fit(..., resume=True) goes on from it.")
