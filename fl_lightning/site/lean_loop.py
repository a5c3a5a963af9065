"""The built-in loop, for a module that needs only `training_step`, one optimiser and `self.log`."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from fl_common.errors import UserError
from fl_common.steps import loss_of, run_step
from fl_common.torch_internals import add_each
from fl_lightning.site.local_training import LocalTraining
from fl_lightning.site.optimisers import Stepper


def train_lean(training: LocalTraining) -> None:
    module, plan, working = training.module, training.plan, training.working
    attach(module, training.book.log)
    optimizer = only_optimizer(module.configure_optimizers())
    step = Stepper(training, optimizer, _fastest_step(optimizer))

    def compute_gradients() -> Tensor | None:
        with working.autocast():
            output = run_step(module, batch, index)
            if (loss := loss_of(output)) is None and output is not None:
                raise UserError('training_step must return a scalar loss, or a dict with one under "loss".')
            total = None if loss is None else training.with_terms(batch, loss)
        training.drop_gradients()
        if total is not None:
            total.backward()
            if plan.gradient_clip_val:
                nn.utils.clip_grad_norm_(step.record.parameters(), plan.gradient_clip_val)
        return loss

    training.offer_recomputing(compute_gradients)
    with training.running():
        for index, batch in local_batches(training):  # noqa: B007
            if (loss := compute_gradients()) is not None:
                training.note_loss(loss)
            step()


def local_batches(training: LocalTraining) -> Iterator[tuple[int, Any]]:
    """Those of the whole local training, each with its index in its epoch."""
    plan, epoch, taken = training.plan, 0, 0
    while taken < plan.local_steps if plan.local_steps else epoch < plan.local_epochs:
        for index, batch in enumerate(training.batches(epoch, plan.local_steps and plan.local_steps - taken)):
            training.begin_batch(index)
            yield index, batch
            taken += 1
        training.book.end_epoch(reset=True)
        epoch += 1


class TrainerNeeded(BaseException):
    """The module has asked its trainer for something. It passes any `except Exception` on its way."""


class _NoTrainer:
    def __getattr__(self, name: str) -> Any:
        raise TrainerNeeded(name)

    def __setattr__(self, name: str, value: Any) -> None:
        raise TrainerNeeded(name)


def attach(module: Any, log: Callable[..., None]) -> None:
    """The next reset undoes this."""
    module.trainer = _NoTrainer()
    for layer in module.modules():
        if hasattr(type(layer), "log_dict"):
            vars(layer)["log"] = log


def only_optimizer(configuration: Any) -> Optimizer:
    found: list[Optimizer] = []
    apply_to_collection(configuration, Optimizer, found.append)
    return found[0]


def _fastest_step(optimizer: Optimizer) -> Callable[[], Any]:
    groups, is_sgd = optimizer.param_groups, type(optimizer) is SGD
    if type(optimizer) not in (SGD, Adam, AdamW) or (is_sgd and any(g["dampening"] or g["maximize"] for g in groups)):
        return optimizer.step
    if is_sgd and not any(group["momentum"] or group["weight_decay"] for group in groups):
        return partial(_descend, groups)
    fuse_once = cache(partial(_fuse, optimizer))  # at the first step, which shows whether gradients are sparse
    return lambda: fuse_once() or optimizer.step()


def _fuse(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        is_open = group["fused"] is None and group["foreach"] is None and not group["differentiable"]
        if is_open and all(map(_suits_fused_kernels, group["params"])):
            group["fused"] = True
            # The fused kernel fails if a parameter gets its first gradient later than the others.
            for parameter in group["params"] if type(optimizer) is SGD and group["momentum"] else ():
                if parameter.requires_grad:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _suits_fused_kernels(parameter: Tensor) -> bool:
    """They walk the memory of a parameter and of its gradient side by side."""
    has_no_gaps = torch.empty_like(parameter, device="meta").stride() == parameter.stride()
    return has_no_gaps and (parameter.grad is None or not parameter.grad.is_sparse)


@torch.no_grad()
def _descend(groups: list[dict[str, Any]]) -> None:
    """Plain SGD without `Optimizer.step`, whose bookkeeping is a tenth of a small network's step."""
    for group in groups:
        if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
            add_each(parameters, [parameter.grad for parameter in parameters], alpha=-group["lr"])
