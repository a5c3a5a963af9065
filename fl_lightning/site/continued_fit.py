"""`local_state="keep"`: one fit for each client, which pauses after a round's work and goes on in its next round.

A resumed Lightning fit would begin a paused epoch's data again and run the hooks that end a fit. So a new Trainer is
told where the last one was, and is stopped just before the epoch or batch that belongs to the next round.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import lightning
import torch
from lightning.fabric.utilities import move_data_to_device
from torch.optim import Optimizer

from fl_common.attributes import Attributes, ChangedValues
from fl_common.errors import UserError
from fl_common.isolation import do_nothing
from fl_common.lightning_internals import logging_step, set_logging_step
from fl_common.steps import overrides
from fl_lightning.core.tensors import same_values
from fl_lightning.site.dataset_changes import DatasetChanges
from fl_lightning.site.first_start import StartHooks
from fl_lightning.site.local_training import LocalTraining
from fl_lightning.site.optimisers import innermost
from fl_lightning.site.solo_trainer import lightning_of
from fl_lightning.site.validation_records import without_records

SET_BY_HOOKS = ("accumulate_grad_batches", "gradient_clip_val")  # on the Trainer, perhaps as an earlier epoch began


class _Pause(BaseException):
    """The round's work is done."""


class ContinuedFit:
    """After the fit, `left` holds what the client must keep."""

    def __init__(self, trainer: Any, training: LocalTraining, dataset_changes: DatasetChanges) -> None:
        self._dataset_changes = dataset_changes
        self._trainer, self._training, self._kept = trainer, training, training.kept
        self._working, self._module = training.working, training.module
        self.position: tuple[int, int] = self._kept.get("epoch", 0), self._kept.get("batch", 0)
        self.left: dict[str, Any] = {}
        self._parts = self._kept.get("parts", 0) + 1  # the client's rounds, with this one
        self._received = self._working.start.snapshot(self._working.tensors.names) if self._kept else {}
        self._attributes: Attributes | None = None  # as the hooks that start a fit leave them
        self._is_within_kept_epoch = bool(self.position[1])
        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        for loop, name, wrapper in (
            (fit_loop, "run", self._run),
            (fit_loop, "on_advance_start", self._begin_epoch),
            (epoch_loop, "reset", self._begin_batches),
            (epoch_loop, "advance", self._train_batch),
            (fit_loop, "on_advance_end", self._end_epoch),
            (fit_loop, "on_run_end", self._end_fit),
        ):
            setattr(loop, name, partial(wrapper, getattr(loop, name)))

    def begin(self) -> None:
        """In `on_fit_start`, where Lightning too has told the callbacks of a resumed fit their states."""
        if self._kept:
            self._take_progress()
        self._start_hooks = StartHooks(self._working, self._snapshot)

    def _take_progress(self) -> None:
        kept = self._kept
        trainer, epoch_loop = self._trainer, self._trainer.fit_loop.epoch_loop
        _count(kept["epoch"], trainer.fit_loop.epoch_progress.total, trainer.fit_loop.epoch_progress.current)
        _count(kept["total_batches"], epoch_loop.batch_progress.total)
        if self._module.automatic_optimization:
            _count(kept["global_step"], epoch_loop.automatic_optimization.optim_progress.optimizer.step.total)
        else:
            _count(kept["global_step"], epoch_loop.manual_optimization.optim_step_progress.total)
        set_logging_step(trainer, kept["logging_step"])
        for callback in self._callbacks:
            if state := kept["callbacks"].get(callback.state_key):
                callback.load_state_dict(move_data_to_device(state, self._working.device))

    @property
    def _callbacks(self) -> list[Any]:
        return list(self._trainer.callbacks[1:])  # the first is the loop's own

    def _snapshot(self) -> Attributes:
        stateless = {own.state_key: own for own in self._callbacks if not own.state_dict()}
        return Attributes(self._module, stateless, without=self._trainer.optimizers)

    def _run(self, run: Callable[[], None]) -> None:
        with suppress(_Pause):
            run()

    def _pause_if_due(self) -> None:
        trainer, plan = self._trainer, self._training.plan
        if plan.local_steps:
            is_due = trainer.global_step >= self._parts * plan.local_steps
        else:
            is_due = trainer.current_epoch >= self._parts * plan.local_epochs
        # Lightning ends the last part, after any epoch that a callback adds, as SWA does.
        is_last_part = self._parts >= plan.rounds
        if (is_due and not is_last_part) or self._kept.get("has_stopped"):
            self._note_state()
            vars(self._module)["on_fit_end"] = do_nothing  # until the next reset
            raise _Pause

    def _begin_epoch(self, begin_epoch: Callable[[], None]) -> None:
        if self._attributes is None:
            self._first_start = self._start_hooks.as_in_the_first_round(self._kept.get("first_start"))
            self._attributes = self._training.attributes_at_start = self._snapshot()
            self._restore()
            self._buffers_at_start = self._working.start.snapshot(self._working.tensors.statistic_names)
        self._pause_if_due()
        if not self._is_within_kept_epoch:  # else its hooks have run in an earlier round
            begin_epoch()

    def _begin_batches(self, reset: Callable[[], None]) -> None:
        reset()
        if self._is_within_kept_epoch:
            _count(self.position[1], self._trainer.fit_loop.epoch_loop.batch_progress.current)
        self._is_within_kept_epoch = False

    def _train_batch(self, train_batch: Callable[[Any], None], fetcher: Any) -> None:
        self._pause_if_due()
        train_batch(fetcher)

    def _end_epoch(self, end_epoch: Callable[[], None]) -> None:
        if (
            self._batches_done < self._trainer.num_training_batches
            and self._trainer.global_step >= self._trainer.max_steps > 0
        ):
            self._note_state()  # the last round ends within an epoch, where a run with more rounds would go on
        end_epoch()
        self._trainer.fit_loop.epoch_loop.batch_progress.reset_on_run()

    def _end_fit(self, end_fit: Callable[[], None]) -> None:
        self._note_state()
        end_fit()

    @property
    def _batches_done(self) -> int:
        return int(self._trainer.fit_loop.epoch_loop.batch_progress.current.completed)

    def _note_state(self) -> None:
        if self.left:
            return
        trainer, module, tensors = self._trainer, self._module, self._working.tensors
        if self._kept.get("has_stopped") or self._attributes is None:
            self.left = dict(self._kept)
            return
        attributes, lost = self._attributes.changed_values()
        if lost and not overrides(module, "on_save_checkpoint"):
            raise UserError(
                f'local_state="keep" cannot store the module\'s {lost[0]}, which training sets to something '
                "other than a number, a text, a tensor or an array. Set it only in __init__, or define "
                "on_save_checkpoint and save there what must last."
            )
        if (iterators := self._attributes.iterators) and not overrides(module, "on_save_checkpoint"):
            raise UserError(
                f'local_state="keep" cannot store the position of the iterator {iterators[0].lstrip("/")}, so it '
                "would start again in each round. Store a list, and index it by self.global_step."
            )
        if trainer.should_stop:
            self._training.book.notices.append(
                "A client's fit has stopped early. As its state is kept, it sends no change in its later rounds."
            )
        changed = [name for name, before in self._buffers_at_start.items() if not same_values(tensors[name], before)]
        self.left = {
            "parts": self._parts,
            "has_stopped": bool(trainer.should_stop),
            "epoch": trainer.current_epoch,
            "batch": self._batches_done,
            "total_batches": trainer.fit_loop.epoch_loop.batch_progress.total.completed,
            "global_step": trainer.global_step,
            "logging_step": logging_step(trainer),
            "optimisers": [self._state_of(optimizer) for optimizer in trainer.optimizers],
            "trainer": {name: getattr(trainer, name) for name in SET_BY_HOOKS},
            "schedulers": [_state_of_scheduler(config.scheduler) for config in trainer.lr_scheduler_configs],
            "callbacks": {callback.state_key: callback.state_dict() for callback in self._callbacks},
            "datamodule": trainer.datamodule.state_dict() if trainer.datamodule is not None else {},
            "monitored": dict(trainer.callback_metrics),
            "logged_metrics": dict(trainer.logged_metrics),
            "progress_bar_metrics": dict(trainer.progress_bar_metrics),
            "first_start": self._first_start,
            "attributes": attributes,
            "validation_records": sorted(self._training.validation_records),
            "requires_grad": self._frozen_or_thawed(),
            "extra_states": extra_states(module),
            "trained_buffers": sorted({*changed, *self._kept.get("trained_buffers", ())}),
            "tensors": self._working.start.snapshot(
                [*tensors.constants, *sorted(self._working.start.own.keys() - tensors.local)]
            ),
            "checkpoint": self._what_hooks_save(),
        }

    def _frozen_or_thawed(self) -> dict[str, bool]:
        """By the fit itself, and not by the server or a method."""
        given, held_still = self._working.start.requires_grad, set(self._training.progress.frozen)
        return {
            name: parameter.requires_grad
            for name, parameter in self._working.tensors.parameters.items()
            if parameter.requires_grad != given[name] and parameter not in held_still
        }

    def _state_of(self, optimizer: Optimizer) -> dict[str, Any]:
        names = {parameter: name for name, parameter in self._working.tensors.parameters.items()}
        groups = [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]
        wrapped = [inner.state_dict() for inner in _wrapped_by(optimizer)]
        return {"state": optimizer.state_dict(), "groups": groups, "wrapped": wrapped}

    def _checkpoint(self, epoch: int, global_step: int) -> dict[str, Any]:
        """What the hooks may expect to find in one."""
        progress = {"epoch": epoch, "global_step": global_step, "pytorch-lightning_version": lightning.__version__}
        return progress | {"state_dict": self._module.state_dict(), "hyper_parameters": dict(self._module.hparams)}

    def _what_hooks_save(self) -> dict[str, Any] | None:
        savers = [
            own
            for own in self._callbacks
            if overrides(own, "on_save_checkpoint") or lightning_of(own, "WeightAveraging")
        ]
        if not (savers or overrides(self._module, "on_save_checkpoint")):
            return None
        checkpoint = self._checkpoint(self._trainer.current_epoch, self._trainer.global_step)
        given = dict(checkpoint)
        for callback in savers:
            callback.on_save_checkpoint(self._trainer, self._module, checkpoint)
        self._module.on_save_checkpoint(checkpoint)
        # A hook may replace an entry, as WeightAveraging puts its average in the place of the weights.
        own = {key: value for key, value in checkpoint.items() if key not in given or value is not given[key]}
        return copy.deepcopy(own)

    @torch.no_grad()
    def _take_received_tensors(self) -> None:
        tensors = self._working.tensors
        for name, value in {**self._working.start.others, **self._received}.items():
            is_the_hooks = name in tensors.statistic_names and name not in self._kept["trained_buffers"]
            if not is_the_hooks and not same_values(tensors[name], value):
                tensors[name].copy_(value)

    def _restore(self) -> None:
        """Over whatever the hooks that start a fit have done, since one long fit would run them only once."""
        if not (kept := self._kept):
            return
        assert self._attributes is not None
        trainer, module, tensors, device = self._trainer, self._module, self._working.tensors, self._working.device
        self._take_received_tensors()
        held_still, flags = (
            set(self._training.progress.frozen),
            self._working.start.requires_grad | kept["requires_grad"],
        )
        for name, parameter in tensors.parameters.items():
            parameter.requires_grad_(flags[name] and parameter not in held_still)
        for optimizer, state in zip(trainer.optimizers, kept["optimisers"], strict=True):
            for names in state["groups"][len(optimizer.param_groups) :]:
                optimizer.add_param_group({"params": [tensors[name] for name in names]})
            _load(optimizer, copy.deepcopy(state))
        vars(trainer).update(kept["trainer"])
        for config, (kind, state) in zip(trainer.lr_scheduler_configs, kept["schedulers"], strict=False):
            if kind == type(config.scheduler).__name__:  # a callback may put a scheduler of its own in that place
                config.scheduler.load_state_dict(copy.deepcopy(state))
        if kept["datamodule"]:
            trainer.datamodule.load_state_dict(kept["datamodule"])
        self._dataset_changes.put_in_earlier()
        trainer.callback_metrics.update(move_data_to_device(kept["monitored"], device))
        trainer.logged_metrics.update(move_data_to_device(kept.get("logged_metrics", {}), device))
        trainer.progress_bar_metrics.update(kept.get("progress_bar_metrics", {}))
        if kept["checkpoint"] is not None:
            checkpoint = self._checkpoint(kept["epoch"], kept["global_step"]) | copy.deepcopy(kept["checkpoint"])
            module.on_load_checkpoint(checkpoint)
            for callback in self._callbacks:
                callback.on_load_checkpoint(trainer, module, checkpoint)
            self._take_received_tensors()  # a hook may have loaded the client's earlier weights
        self._attributes.take_values(kept["attributes"], device)
        _take_extra_states(module, kept)


def _wrapped_by(optimizer: Optimizer) -> list[Optimizer]:
    return [inner for inner in innermost(optimizer) if inner is not optimizer]


def _load(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """A wrapper's `state_dict` may lack its inner optimiser's momentum, as SAM's does. Loading ends all sharing."""
    wrapped = _wrapped_by(optimizer)
    sharing = [inner for inner in wrapped if inner.param_groups is optimizer.param_groups]
    with_one_state = [inner for inner in wrapped if inner.state is optimizer.state]
    for inner, state in zip(wrapped, saved["wrapped"], strict=True):
        inner.load_state_dict(state)
    optimizer.load_state_dict(saved["state"])
    for inner in sharing:
        inner.param_groups = optimizer.param_groups
    for inner in with_one_state:
        inner.state = optimizer.state


def take_kept_attributes(module: Any, kept: Any, device: torch.device) -> None:
    """For work outside the fit, which has another model than the fit's validation saw."""
    Attributes(module).take_values(kept.get("first_start", {}).get("attributes", {}), device)
    Attributes(module).take_values(trained_values(kept), device)
    _take_extra_states(module, kept)


def trained_values(kept: Any) -> ChangedValues:
    return without_records(kept.get("attributes", {}), kept.get("validation_records", ()))


def _take_extra_states(module: Any, kept: Any) -> None:
    for name, state in kept["extra_states"].items():
        module.get_submodule(name).set_extra_state(copy.deepcopy(state))


def extra_states(module: Any) -> dict[str, Any]:
    layers = {name: layer for name, layer in module.named_modules() if overrides(layer, "get_extra_state")}
    return {name: copy.deepcopy(layer.get_extra_state()) for name, layer in layers.items()}


def _state_of_scheduler(scheduler: Any) -> tuple[str, dict[str, Any]]:
    """`configure_optimizers` gives it its functions again."""
    state = {name: value for name, value in scheduler.state_dict().items() if not callable(value)}
    return type(scheduler).__name__, state


def _count(number: int, *trackers: Any) -> None:
    """Each of Lightning's progress trackers counts the same things as ready, started, processed and completed."""
    for tracker in trackers:
        vars(tracker).update(dict.fromkeys(vars(tracker), number))
