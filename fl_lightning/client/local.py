"""The client loop: one working module a rank, reloaded for each visit and driven through its own hooks."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchmetrics import Metric

from fl_callbacks._helpers.errors import UserError
from fl_callbacks._helpers.isolation import norm_layers, own_randomness
from fl_callbacks._helpers.probe import HeadActivity, Probe, loss_of, overrides, run_step, watching
from fl_lightning.client import stand_in
from fl_lightning.client.optimiser import ClientOptimiser
from fl_lightning.core.plan import Plan
from fl_lightning.core.shard import Shard
from fl_lightning.core.tensors import ModelTensors, copy_into
from fl_lightning.runtime.team import Team

MODULE_HOOKS = (
    "on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_before_zero_grad", "on_before_backward",
    "backward", "on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping", "optimizer_step",
    "on_train_batch_end", "on_train_epoch_end", "on_train_end",
    "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer",
)  # fmt: skip


@dataclass
class Step:
    """One training step, as a method's `loss` hook sees it."""

    batch: Any
    loss: Tensor  # what `training_step` returned
    features: Tensor  # the head's input
    logits: Tensor  # the head's output


def check_module(module: object) -> None:
    name = type(module).__name__
    if not isinstance(module, LightningModule):
        raise UserError(f"The model must be a LightningModule, and {name} is not.")
    if not module.automatic_optimization:
        raise UserError(f"{name} uses manual optimisation (automatic_optimization = False), which is not supported.")
    for hook in ("training_step", "configure_optimizers"):
        if not overrides(module, hook):
            raise UserError(f"{name} needs a {hook} method.")
    if any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules()):
        raise UserError(f"{name} has SyncBatchNorm layers, which would mix clients' data. Use BatchNorm.")
    if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
        raise UserError(f"{name} has lazy layers. Run one batch through it before fit, so that they have a shape.")
    dtypes = {parameter.dtype for parameter in module.parameters() if parameter.requires_grad}
    if dtypes not in ({torch.float32}, {torch.float64}):
        raise UserError(
            f"{name} needs trainable parameters that are all float32 or all float64; it has {dtypes or 'none'}."
        )


def describe_optimiser(module: LightningModule) -> str:
    """Builds the optimiser once before any worker starts, which also refuses what a client could not run."""
    earlier, trainer = module._trainer, stand_in.StandIn(module)
    module.trainer = trainer  # type: ignore[assignment]
    try:
        return ClientOptimiser(module).describe()
    finally:
        module.trainer = earlier  # type: ignore[assignment]


class WorkingModel:
    """A rank's copy of the module, with the global values that each visit starts from."""

    def __init__(self, module: LightningModule, plan: Plan, team: Team) -> None:
        self.plan, self.team, self.device = plan, team, team.device
        self.module = copy.deepcopy(module).to(team.device)
        self.trainer, self.book = stand_in.attach(self.module)
        self.tensors = ModelTensors(self.module)
        self.weights, self.statistics = self.tensors.weights.read(), self.tensors.read_statistics()
        self.update = torch.empty_like(self.weights)
        self.start = self.tensors.weights.views(self.weights)
        self.counters = [counter.clone() for counter in self.tensors.counters]
        self.hooks = {name for name in MODULE_HOOKS if overrides(module, name)}
        self.can_fuse = not any(getattr(layer, "sparse", False) for layer in module.modules())
        self.metrics = [layer for layer in self.module.modules() if isinstance(layer, Metric)]
        self._update_views = self.tensors.weights.views(self.update)
        self._twins: dict[str, tuple[Probe, ModelTensors]] = {}
        # As in Lightning, layers that were left in eval mode stay there; but not a whole model.
        if not any(layer.training for layer in module.modules()):
            self.module.train()
        for layer in norm_layers(self.module) if plan.batchnorm == "frozen" else ():
            layer.eval()
        self._modes = [(layer, layer.training) for layer in self.module.modules()]

    @cached_property
    def example(self) -> Any:
        with own_randomness(0, self.device):
            return self.prepared(next(shard for shard in self.plan.clients if len(shard)).batch([0, -1], self.device))

    @cached_property
    def probe(self) -> Probe:
        with own_randomness(0, self.device):
            return Probe(self.module, self.example, self.plan.head)

    def prepared(self, batch: Any) -> Any:
        if "on_before_batch_transfer" in self.hooks:
            batch = self.module.on_before_batch_transfer(batch, 0)
        if "transfer_batch_to_device" in self.hooks:
            batch = self.module.transfer_batch_to_device(batch, self.device, 0)
        return self.module.on_after_batch_transfer(batch, 0) if "on_after_batch_transfer" in self.hooks else batch

    def batches(self, shard: Shard, size: int, order: Any = None, *, training: bool = False) -> Iterator[Any]:
        return map(self.prepared, shard.batches(size, self.device, order, training=training))

    def call(self, hook: str, *arguments: Any) -> Any:
        return getattr(self.module, hook)(*arguments) if hook in self.hooks else None

    @torch.no_grad()
    def reset(self) -> None:
        """Forget the last visit."""
        torch._foreach_copy_(self.tensors.weights.tensors, self.start)
        self.tensors.statistics.write(self.statistics)
        copy_into(self.tensors.counters, self.counters)
        self.drop_gradients()
        for layer, training in self._modes:
            layer.__dict__["training"] = training
        for metric in self.metrics:
            metric.reset()
        self.book.clear()
        self.trainer.current_epoch = self.trainer.global_step = 0

    def drop_gradients(self) -> None:
        for parameter in self.tensors.weights.tensors:
            parameter.grad = None

    @torch.no_grad()
    def measure_update(self) -> None:
        for parameter, start, update in zip(self.tensors.weights.tensors, self.start, self._update_views, strict=True):
            torch.sub(parameter, start, out=update)

    def twin(self, name: str, weights: Tensor, statistics: Tensor) -> Probe:
        if name not in self._twins:
            module = copy.deepcopy(self.module).eval()
            stand_in.attach(module)
            self._twins[name] = self.probe.on(module), ModelTensors(module)
            module.requires_grad_(False)
        probe, tensors = self._twins[name]
        tensors.write(weights, statistics)
        return probe


class LocalTraining:
    """One visit's pass over a client's data."""

    def __init__(self, working: WorkingModel, shard: Shard, factor: float, seed: int) -> None:
        self.working, self.shard, self.seed = working, shard, seed
        plan, trainer = working.plan, working.trainer
        self.epoch_length = math.ceil(len(shard) / plan.batch_size)
        self.planned = trainer.estimated_stepping_batches = plan.steps_for(len(shard))
        trainer.num_training_batches, trainer.max_epochs = (
            self.epoch_length,
            math.ceil(self.planned / self.epoch_length),
        )
        self.optimiser = ClientOptimiser(working.module, factor, fuse=working.can_fuse)
        trainer.optimizers = trainer.strategy._lightning_optimizers = [self.optimiser.optimizer]
        trainer.lr_scheduler_configs = self.optimiser.schedulers
        self.steps = 0
        self.pull = 0.0  # the strength of the proximal terms in the last step
        self.gradient_sum: Tensor | None = None
        self._losses: list[tuple[Tensor, int]] = []

    def run(
        self, penalties: Sequence[Callable[[Step], Tensor | None]], corrections: Sequence[Callable[[], None]]
    ) -> None:
        working, size = self.working, self.working.plan.batch_size
        rng = np.random.default_rng(self.seed)
        with ExitStack() as stack:
            seen = stack.enter_context(watching(working.probe.head)) if penalties else HeadActivity()
            if len(self.shard) % size == 1 or size == 1:
                stack.enter_context(_sparing_lone_samples(working.module))
            working.call("on_train_start")
            for epoch in range(working.trainer.max_epochs):
                working.trainer.current_epoch = epoch
                working.call("on_train_epoch_start")
                order = rng.permutation(len(self.shard))[: (self.planned - epoch * self.epoch_length) * size]
                for index, batch in enumerate(working.batches(self.shard, size, order, training=True)):
                    working.book.batch_size = min(size, len(order) - index * size)
                    if working.call("on_train_batch_start", batch, index) == -1:
                        break
                    self._step(batch, index, seen, penalties, corrections)
                working.call("on_train_epoch_end")
                self.optimiser.advance(working.module, "epoch", epoch + 1, self._monitored)
            working.call("on_train_end")

    def _step(
        self, batch: Any, index: int, seen: HeadActivity, penalties: Sequence[Any], corrections: Sequence[Any]
    ) -> None:
        working, optimizer = self.working, self.optimiser.optimizer
        module, outputs = working.module, []

        def closure() -> Tensor | None:
            with working.team.autocast():
                outputs.append(run_step(module, batch, index=index))
                total = loss = loss_of(outputs[-1])
                if loss is None and outputs[-1] is not None:
                    raise UserError('training_step must return a scalar loss, or a dict with one under "loss".')
                for penalty in penalties if loss is not None else ():
                    term = penalty(Step(batch, loss, seen.features, seen.logits))  # type: ignore[arg-type]
                    total = total if term is None else total + term
            working.call("on_before_zero_grad", optimizer)
            working.drop_gradients()
            if total is None:
                return None
            working.call("on_before_backward", total)
            module.backward(total) if "backward" in working.hooks else total.backward()
            working.call("on_after_backward")
            working.call("on_before_optimizer_step", optimizer)
            working.call("configure_gradient_clipping", optimizer, None, None)
            self.pull = 0.0
            for correct in corrections:
                correct()
            return total

        if "optimizer_step" in working.hooks:
            self.optimiser.step(
                partial(module.optimizer_step, working.trainer.current_epoch, index, optimizer, closure)
            )
        else:
            self.optimiser.step(partial(self.optimiser.take_step, closure))
        if (loss := loss_of(outputs[0])) is not None:
            self._losses.append((loss.detach(), working.book.batch_size))
        self._add_up_gradients()
        self.steps = working.trainer.global_step = self.steps + 1
        self.optimiser.advance(module, "step", self.steps, self._monitored)
        working.call(
            "on_train_batch_end", {"loss": outputs[0]} if isinstance(outputs[0], Tensor) else outputs[0], batch, index
        )

    def _add_up_gradients(self) -> None:
        if self.gradient_sum is not None:
            layout = self.working.tensors.weights
            for parameter, total in zip(layout.tensors, layout.views(self.gradient_sum), strict=True):
                if parameter.grad is not None:
                    total += parameter.grad

    def _monitored(self, name: str) -> float:
        """Clients have no validation data, so a metric that they did not log is replaced by their loss."""
        return self.working.book.means().get(name, self.mean_loss())

    def mean_loss(self) -> float:
        """The task loss over the last epoch's worth of steps."""
        if not self._losses:
            return math.nan
        losses, sizes = zip(*self._losses[-self.epoch_length :], strict=True)
        values = torch.stack([loss.reshape(()) for loss in losses]).tolist()
        return math.fsum(value * size for value, size in zip(values, sizes, strict=True)) / sum(sizes)


@contextmanager
def _sparing_lone_samples(module: nn.Module) -> Iterator[None]:
    """BatchNorm cannot take the variance of one value, so there it falls back on its running statistics."""

    def before(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    with ExitStack() as stack:
        for layer in module.modules():
            if isinstance(layer, _BatchNorm) and layer.training:
                stack.callback(layer.train)
                stack.enter_context(layer.register_forward_pre_hook(before))
        yield
