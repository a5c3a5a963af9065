"""`trim=True`: trimming a LightningModule by what its training step does with the clients' samples."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from fl_common.attributes import restoring_attributes
from fl_common.errors import UserError
from fl_common.isolation import Values, evaluating, modes_of, own_randomness, restore_modes, unobserved
from fl_common.steps import TRANSFER_HOOKS, overrides, step_loss
from fl_lightning.data.shard import Shard
from fl_lightning.site.choice import why_more_than_a_step
from fl_lightning.site.site_setup import put_in_training_mode
from fl_lightning.trimming import trim_for


def trim_for_training(module: Any, shards: Sequence[Shard]) -> None:
    """A layer that meets inputs of several sizes at these clients stays whole."""
    cure = "Call trim_convolutions(network, example) before fit, in place of trim=True."
    if any(shard.transfer_hooks for shard in shards) or any(overrides(module, hook) for hook in TRANSFER_HOOKS):
        raise UserError(f"A transfer hook may change the size of the inputs. {cure}")
    if reason := why_more_than_a_step(module):
        raise UserError(
            f"trim=True cannot see all that the module does with its kernels, since {reason}. If only the "
            "convolutions read or write them, call trim_convolutions(network, example) before fit instead."
        )
    tensors = [*module.parameters(), *module.buffers()]
    if any(map(is_lazy, tensors)):
        raise UserError(f"The module has lazy layers, which get their shapes only in the fit. {cure}")
    device: torch.device = tensors[0].device
    evaluation_steps = [name for name in ("validation_step", "test_step") if overrides(module, name)]

    def run_steps(watch: AbstractContextManager[Any]) -> None:
        modes, values = modes_of(module), Values(tensors)
        put_in_training_mode(module)  # a step may read the kernels only then
        try:
            for shard in shards:
                with own_randomness(0, device):
                    batch = shard.batch([0, -1], device)
                with own_randomness(0, device), restoring_attributes(module), unobserved(module), watch:
                    step_loss(module, batch)
                    with evaluating(module):
                        for name in evaluation_steps:
                            _run_evaluation_step(getattr(module, name), batch)
        finally:
            values.restore()
            restore_modes(modes)

    try:
        trim_for(module, run_steps)
    except Exception as error:
        raise UserError(
            f"The module's steps do not run outside a fit ({type(error).__name__}: {error}). {cure}"
        ) from error


def _run_evaluation_step(step: Callable[..., Any], batch: Any) -> None:
    """With 0 for the indices of the batch and the loader, where the step takes them."""
    step(*[batch, 0, 0][: len(inspect.signature(step).parameters)])
