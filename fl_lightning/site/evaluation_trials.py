"""Trials before round 1, which show that a module's evaluation step scores the weights that the run trains."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fl_common.attributes import Attributes, restoring_attributes
from fl_common.errors import UserError
from fl_common.isolation import patched
from fl_common.steps import stages_of, tensors_in
from fl_lightning.core.method import PLAIN_HEAD, Method
from fl_lightning.data.shard import Shard
from fl_lightning.site.own_evaluation import Task, run_own_steps
from fl_lightning.site.preparation import Prepared
from fl_lightning.site.solo_trainer import FarEnough


def check_evaluation(prepared: Prepared, methods: Sequence[Method], shard: Shard) -> None:
    if prepared.working.plan.rounds:
        _check_uses_no_stale_weights(prepared, shard)
    writer = next((method for method in methods if PLAIN_HEAD in method.needs), None)
    if writer is None:
        return
    for stage in stages_of(prepared.working.module):
        if not _runs_a_written_head(prepared, Task(stage, shard, "test")):
            raise UserError(
                f"{type(writer).__name__} writes the weights of {prepared.working.probe.head_name!r}, but {stage}_step "
                "does not run that layer with them, so no score would measure the method. That is usual where a "
                f"moving average of the model is evaluated. Evaluate the model itself in {stage}_step."
            )


def _runs_a_written_head(prepared: Prepared, task: Task) -> bool:
    """The trial gives the head other weights, and ends as soon as the head runs with them."""
    working = prepared.working
    head, start = working.probe.head, working.start
    written = head.weight.detach() + 1

    def stop_if_written(layer: nn.Module, _: Any) -> None:
        if torch.equal(layer.get_parameter("weight"), written):
            raise FarEnough

    name = next(name for name, parameter in working.tensors.parameters.items() if parameter is head.weight)
    try:
        with (
            patched(start, own={**start.own, name: written}),
            head.register_forward_pre_hook(stop_if_written),
            restoring_attributes(working.module),
            torch.compiler.set_stance("force_eager"),  # compiled code would not see the new hook
        ):
            start.restore()
            run_own_steps(prepared, task, 0, {})
    except FarEnough:
        return True
    finally:
        start.restore()
    return False


def _check_uses_no_stale_weights(prepared: Prepared, shard: Shard) -> None:
    """A moving average outside the parameters and buffers never reaches the server, which would score its first value
    for ever. If the module holds such a copy of a weight, a trial evaluation shows whether it is used."""
    working = prepared.working
    matrices = [p for p in working.module.parameters() if p.requires_grad and p.ndim > 1 and p.any()]
    copies = {
        id(tensor): path
        for path, (tensor, _) in Attributes(working.module).tensors.items()
        if "trainable_tokens_original" not in path  # PEFT keeps those rows' first values on purpose
        and any(
            tensor.device == weight.device and tensor.data_ptr() != weight.data_ptr() and torch.equal(tensor, weight)
            for weight in matrices
        )
    }

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if path := next((copies[id(tensor)] for tensor in tensors_in(list(args)) if id(tensor) in copies), None):
                raise UserError(
                    f"Evaluation uses the module's {path[1:]}, a copy of the weights that is neither a parameter nor "
                    "a buffer, and so is never averaged. Keep it in a frozen submodule, such as torch's AveragedModel."
                )
            return func(*args, **(kwargs or {}))

    for stage in stages_of(working.module) if copies else ():
        with restoring_attributes(working.module):
            run_own_steps(prepared, Task(stage, shard, "test"), 0, {}, Watch())
