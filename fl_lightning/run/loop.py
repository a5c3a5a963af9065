"""Rank 0's run from start to end: rounds, checkpoints, logs and callbacks."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from fl_common.errors import UserError, check_range
from fl_common.files import write_json
from fl_common.isolation import do_nothing
from fl_lightning.core.federation import Federation
from fl_lightning.core.method import Method
from fl_lightning.data import partition
from fl_lightning.data.client_data import SPLITS
from fl_lightning.executors.local.executor import ProcessExecutor
from fl_lightning.executors.local.interrupts import Interrupts
from fl_lightning.run import checkpoint, run_plots
from fl_lightning.run.callbacks import RoundTrainer
from fl_lightning.run.client_models import ClientModels
from fl_lightning.run.client_table import ClientTable, columns_of
from fl_lightning.run.display import figures_in, showing_rounds
from fl_lightning.run.folder import RunFolder, library_versions, weights_hash
from fl_lightning.run.frozen_base import FrozenBase
from fl_lightning.run.monitors import check_monitors_after_evaluation
from fl_lightning.run.results import save_model
from fl_lightning.run.summary import as_published, figures_of, seconds_of
from fl_lightning.run.tracking import Tracker
from fl_lightning.server.combining import check_finite
from fl_lightning.server.hooks import ServerHooks
from fl_lightning.server.metrics import close_preparation, close_row, record_evaluation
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
    blueprint: Mapping[str, Any]  # of the module

    def lr_factor(self, round_number: int) -> float:
        factor = 1.0 if self.lr_schedule is None else self.lr_schedule(round_number)
        check_range(f"lr_schedule({round_number})", factor)
        return float(factor)


def _times_of_plots(folder: Path) -> dict[str, int]:
    return {file.name: file.stat().st_mtime_ns for file in folder.glob("*.png")}


class RunLoop:
    def __init__(
        self,
        federation: Federation,
        executor: ProcessExecutor,
        methods: Sequence[Method],
        options: Options,
        folder: RunFolder | None,
        saved: Mapping[str, Any] | None,
        models: ClientModels,
    ) -> None:
        self.federation, self.executor, self.hooks = federation, executor, ServerHooks(federation, methods)
        self.options, self.folder, self.saved, self.models = options, folder, saved, models
        plan = federation.plan
        self.base = FrozenBase(federation.module, federation.working.start) if folder else None
        self.client_table = (
            ClientTable(folder.place_of("clients.csv"), plan.names) if folder and plan.held_out else None
        )
        self.tracker = Tracker(options.loggers, saved["wandb_id"] if saved else None, plan.publication)
        self.trainer = RoundTrainer(federation, executor, options.callbacks, options.loggers, options.eval_every)
        self.interrupts = Interrupts()
        self.finished_round = 0
        self._scored_version = 0  # of the model that the last row describes, once the rounds have ended
        self._earlier_plots = _times_of_plots(folder.place_of("figures")) if folder else {}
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
            federation.lr_factor = self.options.lr_factor(max(federation.round, 1))
            log.info(f"Resuming after round {self.finished_round}.")
        if self.folder:
            if self.hooks.concludes:  # the checkpoint's last row is not the finished run's
                self.folder.withdraw_results()
            self.folder.write_config(self.options.config)
            self.folder.write_metrics(federation.history)
            self._write_clients()
            self.models.save_index()
            if "preset" not in self.options.config:  # else the experiment describes its model and its partition
                write_json(self.folder.place_of("module.json"), self.options.blueprint)
                self._save_partition(self.folder)
        self.tracker.open(self.options.config)
        self.trainer.call("on_fit_start")
        self._prepare()

    def _save_partition(self, folder: RunFolder) -> None:
        """Indices mean something only where all clients take their samples from one dataset."""
        plan = self.federation.plan
        source = plan.clients[0].source
        if any(shard.source is not source for shard in plan.clients):
            return
        held_out: dict[str, Any] = {}
        for split in SPLITS:
            shards = [plan.held_out.get(client, {}).get(split) for client in range(len(plan.names))]
            if any(shards) and all(shard.source is source for shard in shards if shard):
                held_out[split] = [shard.indices if shard else [] for shard in shards]
        partition.save([shard.indices for shard in plan.clients], folder.place_of("partition.json"), **held_out)

    def _prepare(self) -> None:
        federation, began = self.federation, time.perf_counter()
        if not self.saved:
            with federation.timed("server"):
                self.hooks.call_each("start")
        if federation.round < federation.plan.rounds:
            with federation.timed("clients"):
                self.executor.skip_frozen_backbone()
        self.trainer.call("on_train_start")
        # There is a row 0 if a method has something to show before round 1.
        has_row = not self.saved and bool(federation.row or not federation.plan.rounds)
        if not has_row:
            close_preparation(federation, time.perf_counter() - began)
        settled = federation.history[:-1] if self._awaits_conclusion else federation.history
        self.tracker.catch_up(settled, federation.preparation_bytes)
        with self.interrupts.deferred():
            if has_row:
                if federation.plan.evaluates:
                    evaluate(federation)
                self._record(began, is_evaluated=True)
                if self.options.enable_progress_bar and federation.plan.rounds and federation.plan.evaluates:
                    log.info(f"Before round 1: {figures_in(federation.history[-1])}")
            self._unsaved = not self.saved
            self._save()

    @property
    def _has_ended(self) -> bool:
        return bool(self.trainer.should_stop or self.federation.round >= self.federation.plan.rounds)

    @property
    def _awaits_conclusion(self) -> bool:
        """The last row is then amended, so the loggers get it afterwards."""
        return self.hooks.concludes and self._has_ended

    def _rounds(self) -> None:
        federation, options = self.federation, self.options
        label = options.config.get("name") or options.config["method"]
        shown = showing_rounds(label, federation.round, federation.plan.rounds, options.eval_every)
        with shown if options.enable_progress_bar else nullcontext(do_nothing) as show:
            while not self._has_ended:
                self._round()
                show(federation.history[-1])
        with self.interrupts.deferred():
            self._save()

    def _round(self) -> None:
        federation, trainer, began = self.federation, self.trainer, time.perf_counter()
        number = federation.round = self.finished_round + 1
        federation.lr_factor = self.options.lr_factor(number)
        evaluates = federation.plan.evaluates and (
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
                check_monitors_after_evaluation(trainer.callbacks, trainer.callback_metrics, federation.row)
            trainer.call("on_train_batch_end", None, None, 0)
            for hook in ("on_validation_epoch_end", "on_validation_end") if evaluates else ():
                trainer.call(hook)
            trainer.call("on_train_epoch_end")
            trainer.should_stop = trainer.should_stop or federation.should_stop
            self._record(began, is_evaluated=evaluates)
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

    def _record(self, began: float, *, is_evaluated: bool = False, is_conclusion: bool = False) -> None:
        federation = self.federation
        is_settled = is_conclusion or not self._awaits_conclusion
        if federation.plan.evaluates and self._has_ended:
            if not is_evaluated:  # a round that stops the run need not have been due for it
                evaluate(federation)
            if is_settled:
                with federation.timed("evaluation"):
                    record_evaluation(federation, self.executor.test_at_the_end(federation.round, federation.row))
        close_row(federation, time.perf_counter() - began)
        if self.folder:
            self.folder.write_metrics(federation.history)
        if federation.client_figures_round == federation.round:
            self._write_clients()
        if is_settled:
            self.tracker.log_row(federation.history[-1])

    def _write_clients(self) -> None:
        if self.client_table:
            self.client_table.write(self.federation.client_figures_round, self.federation.client_figures)

    def _save(self) -> None:
        if not (self.folder and self.base and self._unsaved):
            return
        self._unsaved = self.trainer.wrote_model = False
        state = checkpoint.state_of(self.federation, self.hooks.methods, self.trainer, self.base) | {
            "round": self.finished_round,
            "identity": self.options.identity,
            "factors": [self.options.lr_factor(number) for number in range(1, self.finished_round + 1)],
            "wandb_id": self.tracker.wandb_id,
        }
        self.folder.save(state, self.federation.store)

    def _finish(self) -> dict[str, Any]:
        federation = self.federation
        self.executor.publish()
        self._scored_version = self.executor.model_version
        self.hooks.call_each("finish")
        began = time.perf_counter()
        self.trainer.call("on_train_end")
        callback_seconds = time.perf_counter() - began
        if self.hooks.concludes:
            self._conclude()
        self._score_again_if_changed()
        if self.folder:
            self._draw(self.folder.place_of("figures"))
        if client_figures := federation.client_figures:
            columns, names = columns_of(client_figures), federation.plan.names
            rows = [[names[client], *map(own.get, columns)] for client, own in client_figures.items()]
            self.tracker.log_table("clients/table", ["client", *columns], rows)
        self.trainer.call("on_fit_end")
        self.trainer.call("teardown", "fit")
        self._score_again_if_changed()
        if self.models.with_files:
            self.models.export(federation)
        saving_seconds = self.folder.saving_seconds if self.folder else 0.0
        summary = figures_of(federation) | {
            "weights_sha256": weights_hash(federation.module),
            "partition_fingerprint": self.options.identity["the partition"],
            "test_fingerprint": self.options.identity["the test data"],
            "fingerprints": self.options.fingerprints,
            "versions": dict(library_versions()),
            "seconds": seconds_of(federation) | {"saving": saving_seconds, "final_callbacks": callback_seconds},
        }
        summary = as_published(summary, federation)
        if self.folder and self.base:
            save_model(self.folder.path, federation.working, self.base)
            self.folder.write_summary(summary)
        return summary

    def _conclude(self) -> None:
        began = time.perf_counter()
        with self.federation.timed("server"):
            self.hooks.call_each("conclude")
            check_finite(self.federation)
        self._record(began, is_conclusion=True)
        self.trainer.publish(self.federation.history[-1])
        self.executor.publish()
        self._scored_version = self.executor.model_version

    def _score_again_if_changed(self) -> None:
        """The last row describes the model that is saved, even if a callback has put an earlier one back."""
        self.executor.publish()
        if self.executor.model_version != self._scored_version and self.federation.plan.evaluates:
            log.info("The model was changed after its last round, so it is evaluated again.")
            self._record(time.perf_counter(), is_conclusion=True)
        self._scored_version = self.executor.model_version

    def _draw(self, pictures: Path) -> None:
        federation, method = self.federation, self.options.config["method"]
        counts, by_client = federation.plan.label_counts, federation.client_figures
        plots = {"curves.png": partial(run_plots.draw_curves, history=federation.history, title=method)}
        if counts is not None:
            plots["partition.png"] = partial(run_plots.draw_partition, counts=counts)
        if by_client:
            title = f"{method}: the clients after round {federation.client_figures_round}"
            names = federation.plan.names
            plots["clients.png"] = partial(run_plots.draw_clients, figures=by_client, names=names, title=title)
        now = _times_of_plots(pictures)
        for name, draw in plots.items():
            if name in now and now[name] != self._earlier_plots.get(name):
                log.info(f"A callback or method has written {pictures / name}, so the run's own is not drawn.")
            else:
                draw(pictures / name)
        # LossLandscape logs its own.
        own = sorted(set(pictures.glob("*.png")) - set(pictures.glob("landscape*")))
        self.tracker.log_figures(own, federation.round)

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
