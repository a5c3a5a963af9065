"""Local training by Lightning's own Trainer, for every module that is not plain."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fl_common.errors import UserError
from fl_common.isolation import do_nothing, patched
from fl_common.steps import loss_of
from fl_lightning.core.plan import Plan
from fl_lightning.data.shard import Shard
from fl_lightning.site.local_training import LocalTraining, Stepper
from fl_lightning.site.log_book import ClientLogger
from fl_lightning.site.solo_trainer import (
    lightning_of,
    lightnings_log,
    loader_of,
    refusals_as_user_errors,
    solo_trainer,
)


def innermost(optimizer: Optimizer) -> list[Optimizer]:
    """The optimisers that really step. A wrapper, such as Opacus's, finishes the gradients before it calls them."""
    held = [item for value in vars(optimizer).values() for item in (value if isinstance(value, list) else [value])]
    inner = dict.fromkeys(item for item in held if isinstance(item, Optimizer))
    return [found for item in inner for found in innermost(item)] or [optimizer] * bool(optimizer.param_groups)


def trainer_options(plan: Plan, shard: Shard, module: Any) -> dict[str, Any]:
    """Those of a stock Trainer that does one local training."""
    steps_as_it_likes = plan.local_steps and not module.automatic_optimization
    return {
        "max_epochs": -1 if steps_as_it_likes else plan.epochs_for(shard),
        "max_steps": plan.local_steps or -1,
        "accumulate_grad_batches": plan.accumulate_grad_batches,
        "gradient_clip_val": plan.gradient_clip_val,
        "precision": plan.precision,
        "limit_val_batches": 0,
    }


@contextmanager
def skipping(module: Any, hooks: Sequence[str]) -> Iterator[None]:
    with patched(module, **dict.fromkeys(hooks, do_nothing)):
        yield


class TrainerLoop:
    """One `Trainer.fit`. Methods reach it through the strategy's `training_step` and the optimisers' `step`."""

    def __init__(self, training: LocalTraining, hooks_done: Sequence[str]) -> None:
        """`hooks_done` are the module's hooks that have run once for all clients."""
        self.training, self.module, self._hooks_done = training, training.module, hooks_done
        own = ("on_fit_start", "on_train_batch_start", "on_before_backward", "on_train_batch_end", "on_train_epoch_end")
        options = trainer_options(training.plan, training.shard, self.module)
        hooks = {name: getattr(self, name) for name in own}
        self.trainer = solo_trainer(self.module, training.working.device, hooks, **options)
        self.trainer.logger, self.trainer.shown_datamodule = ClientLogger(training.book), training.shard.datamodule
        self._own_step, self.trainer.strategy.training_step = self.trainer.strategy.training_step, self._training_step
        self._batches_of_step: list[tuple[Any, ...]] = []  # the arguments of each training_step since the last step
        self._is_new_batch = self._epoch_has_ended = False
        self._steps_at_batch = self._steps_at_epoch = 0
        self._returned: Tensor | None = None
        self._backward_losses: list[Tensor] = []
        self._stand_ins: dict[str, Tensor] = {}

    def run(self) -> None:
        training, module = self.training, self.module
        if (loader := training.loader) is None:
            loader = loader_of(training.shard, training.plan.batch_size, training.working.batch_device, training.order)
        with ExitStack() as stack:
            for context in (refusals_as_user_errors(), skipping(module, self._hooks_done), training.running()):
                stack.enter_context(context)
            for layer in filter(lightning_of, module.modules()):
                stack.enter_context(patched(layer, log=partial(self._log, layer)))
            self.trainer.fit(module, loader)
        for monitor, value in self._stand_ins.items():
            if self.trainer.callback_metrics.get(monitor) is value and monitor not in training.book.logged():
                training.book.notices.append(
                    f"Clients do not validate as they train: ReduceLROnPlateau gets their training loss as {monitor}."
                )

    def _log(self, layer: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        lightnings_log(layer, name, value, *args, **kwargs)
        self.training.book.log(name, value, *args, **kwargs)
        if self._epoch_has_ended:  # the module's hook runs after ours
            self.training.book.end_epoch(reset=False)

    def _training_step(self, *arguments: Any) -> Any:
        output = self._with_terms(arguments)
        if self._is_new_batch:  # an optimiser may run the step several times
            self._batches_of_step.append(arguments)
            self._is_new_batch = False
        return output

    def _with_terms(self, arguments: tuple[Any, ...]) -> Any:
        output = self._own_step(*arguments)
        loss = loss_of(output)
        self._returned = loss if self._is_new_batch else self._returned
        if loss is None or not self.module.automatic_optimization:
            return output
        with self.training.working.autocast():
            total = self.training.with_terms(arguments[0], loss)
        return total if isinstance(output, Tensor) else {**output, "loss": total}

    def _compute_gradients(self) -> Tensor | None:
        trainer, losses = self.trainer, []
        self.training.drop_gradients()
        for arguments in self._batches_of_step:
            if (loss := loss_of(self._with_terms(arguments))) is not None:
                losses.append(loss / trainer.accumulate_grad_batches)
                trainer.strategy.backward(losses[-1], trainer.optimizers[0])
        self.module.configure_gradient_clipping(trainer.optimizers[0], trainer.gradient_clip_val, None)
        return torch.stack(losses).sum() if losses else None

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        for optimizer in trainer.optimizers:
            for inner in innermost(optimizer):
                stepper = Stepper(self.training, inner, inner.step, is_wrapped=inner is not optimizer)
                inner.step = _as_method(stepper, inner)  # type: ignore[method-assign]
        if module.automatic_optimization and innermost(trainer.optimizers[0]) == trainer.optimizers:
            self.training.offer_recomputing(self._compute_gradients)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self.training.begin_batch(index)
        self._epoch_has_ended = False
        if trainer.global_step > self._steps_at_batch or not module.automatic_optimization:
            self._batches_of_step, self._steps_at_batch = [], trainer.global_step
        self._is_new_batch, self._returned, self._backward_losses = True, None, []

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        if not module.automatic_optimization and loss.numel() == 1:
            self._backward_losses.append(loss.detach().reshape(()))

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._returned is not None:
            self.training.note_loss(self._returned)
        elif self._backward_losses:  # a manual step that returns nothing
            self.training.note_loss(torch.stack(self._backward_losses).sum())
        for config in trainer.lr_scheduler_configs:
            if config.reduce_on_plateau and "loss" in config.monitor and config.scheduler.mode == "min":
                self._stand_in_for(config.monitor)

    def _stand_in_for(self, monitor: str) -> None:
        """A loss that only validation would log is replaced by the training loss. Whatever is logged later wins."""
        metrics = self.trainer.callback_metrics
        if metrics.get(monitor) is self._stand_ins.get(monitor) and (loss := self.training.mean_loss()) is not None:
            metrics[monitor] = self._stand_ins[monitor] = torch.tensor(loss)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self.training.book.end_epoch(reset=False)
        self._epoch_has_ended = True
        if trainer.max_epochs == -1 and trainer.global_step == self._steps_at_epoch:
            raise UserError("local_steps counts steps of self.optimizers(), and an epoch took none. Use local_epochs.")
        self._steps_at_epoch = trainer.global_step


def _as_method(stepper: Stepper, optimizer: Optimizer) -> Callable[..., Any]:
    """Schedulers look for their mark on `step`, and wrap it as a bound method."""

    @wraps(optimizer.step)
    def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return stepper(*args, **kwargs)

    return MethodType(step, optimizer)
