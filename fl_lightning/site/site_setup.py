"""The module's `setup`: once for all clients where they cannot differ, and else anew at each site."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torchmetrics import Metric

from fl_common.attributes import Attributes
from fl_common.console import quiet_lightning
from fl_common.errors import UserError
from fl_common.isolation import CPU, Values, norm_layers, own_randomness, patched, seed_all, unobserved
from fl_common.steps import overrides, step_loss
from fl_common.torch_internals import count_hooks
from fl_lightning.core.plan import Plan
from fl_lightning.core.tensors import ModelTensors, is_dense
from fl_lightning.core.working_model import WorkingModel
from fl_lightning.data.client_data import Reading
from fl_lightning.data.shard import Shard, hash_tensors
from fl_lightning.site import choice
from fl_lightning.site.solo_trainer import (
    FarEnough,
    end_fit,
    refusals_as_user_errors,
    skipping,
    solo_trainer,
    trainer_options,
)
from fl_lightning.site.trainer_loaders import training_loaders

BUILDING_HOOKS = ("setup", "configure_model")


def reading_for(module: Any, plan: Plan) -> Reading:
    """DataModules are set up under a Trainer with the run's local work."""

    @cache
    def trainer() -> Any:
        with quiet_lightning():  # an experiment reads its data before the run has silenced Lightning
            made = solo_trainer(module, CPU, {}, **trainer_options(plan.as_one_fit(), None, module))
        made.strategy.connect(module)
        made.state.fn = TrainerFn.FITTING
        return made

    return Reading(plan.seed, plan.collate, trainer)


class _Unbuilt:
    """The module as the user gave it, but for the values of its parameters."""

    def __init__(self, module: nn.Module) -> None:
        self._attributes, self._buffers = Attributes(module), Values(_shaped(list(module.buffers())))

    def restore(self) -> None:
        self._attributes.restore()
        self._buffers.restore()


@dataclass
class SetUp:
    hooks_done: list[str]  # they must not run again in local training, where they would undo it
    unbuilt: _Unbuilt | None = None  # only if each site builds the module anew
    site_tensors: Sequence[str] = ()  # the buffers and frozen parameters to which the sites give different values


def set_up(module: Any, plan: Plan, device: torch.device, shard: Shard) -> SetUp:
    """Run `setup` and `configure_model`, give lazy layers their shapes, and move the module to the device."""
    result = SetUp([hook for hook in ("prepare_data", "configure_model") if overrides(module, hook)])
    if any(overrides(module, hook) for hook in BUILDING_HOOKS):
        unbuilt, before = _Unbuilt(module), _structure(module)
        asks_its_trainer = _build(module, plan, device, shard)
        if _structure(module) == before and not (asks_its_trainer and overrides(module, "configure_model")):
            unbuilt.restore()
        else:
            result.hooks_done += ["setup", "teardown"]
            result.unbuilt = unbuilt if asks_its_trainer else None
    _shape_lazy_layers(module, plan, device, shard, result.hooks_done)
    choice.check_layers(module)
    module.to(device)
    return result


class _WatchedTrainer:
    """A `setup` that never asks its trainer cannot know which site it is at."""

    def __init__(self, trainer: Any) -> None:
        vars(self).update(trainer=trainer, is_asked=False)

    def __getattr__(self, name: str) -> Any:
        vars(self)["is_asked"] = True
        return getattr(self.trainer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.trainer, name, value)


def _build(module: Any, plan: Plan, device: torch.device, shard: Shard) -> bool:
    """Returns whether the module asked its trainer for anything."""
    seed_all(plan.seed, device)
    trainer = solo_trainer(module, device, {}, **trainer_options(plan.as_one_fit(), shard, module))
    trainer.strategy.model_to_device, watched = end_fit, _WatchedTrainer(trainer)

    def watching(hook: Callable[..., None], *arguments: Any, **options: Any) -> None:
        module.trainer = watched
        try:
            hook(*arguments, **options)
        finally:
            module.trainer = trainer

    hooks = {hook: partial(watching, getattr(module, hook)) for hook in BUILDING_HOOKS if overrides(module, hook)}
    before = {tensor: tensor.data for tensor in _dense([*module.parameters(), *module.buffers()])}
    with patched(module, **hooks):
        _begin_fit(trainer, module, plan, shard, ["prepare_data"])
    if watched.is_asked:
        _copy_new_tensors(module, before)
    return bool(watched.is_asked)


def _copy_new_tensors(module: nn.Module, before: dict[Tensor, Tensor]) -> None:
    """They may be the DataModule's own, as class weights are, and the global values are written into the module's."""
    copies: dict[Tensor, Tensor] = {}
    for tensor in _dense([*module.parameters(), *module.buffers()]):
        if tensor in before and tensor.is_set_to(before[tensor]):
            continue
        if tensor in before or isinstance(tensor, nn.Parameter):
            tensor.data = tensor.data.clone()
        else:
            copies[tensor] = tensor.clone()
    for layer in module.modules():
        for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
            if buffer in copies:
                setattr(layer, name, copies[buffer])


def _dense(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in _shaped(tensors) if is_dense(tensor) and not tensor.is_meta]


def _begin_fit(trainer: Any, module: Any, plan: Plan, shard: Shard, skipped: Sequence[str]) -> None:
    loaders = training_loaders(
        module, shard, shard.seeded_loader(0), plan.batch_size, CPU, lambda _: np.arange(len(shard))
    )
    with refusals_as_user_errors(), skipping(module, skipped), shard.attached_to(module, trainer) as datamodule:
        trainer.shown_datamodule = datamodule
        with suppress(FarEnough):
            trainer.fit(module, loaders)


def _shaped(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)]


def _structure(module: Any) -> Any:
    tensors = _shaped([*module.parameters(), *module.buffers()])
    layers = [(layer, count_hooks(layer)) for layer in module.modules()]
    return layers, [(id(tensor), tensor.requires_grad) for tensor in tensors], hash_tensors(tensors)


def _shape_lazy_layers(module: Any, plan: Plan, device: torch.device, shard: Shard, hooks_done: Sequence[str]) -> None:
    """By the forward pass of a fit's first step, which leaves no other trace."""
    lazy = [layer for layer in module.modules() if getattr(layer, "has_uninitialized_params", bool)()]
    if not lazy:
        return
    module.to(device)
    attributes, values = Attributes(module), Values(_shaped([*module.parameters(), *module.buffers()]))

    def first_step(batch: Any, *_: Any) -> None:
        seed_all(plan.seed, device)
        with unobserved(module):
            step_loss(module, batch)
        raise FarEnough

    trainer = solo_trainer(module, device, {}, **trainer_options(plan.as_one_fit(), shard, module))
    trainer.strategy.training_step = first_step
    _begin_fit(trainer, module, plan, shard, hooks_done)
    shaped = [Attributes(layer) for layer in lazy]
    values.restore()
    for snapshot in (attributes, *shaped):
        snapshot.restore()
    for layer in lazy:
        if layer in norm_layers(layer):
            layer.reset_running_stats()


def put_in_training_mode(module: Any) -> None:
    """As in Lightning, layers that were left in eval mode stay there; but not a whole model."""
    if not any(layer.training for layer in module.modules()):
        module.train()


def as_clients_get_it(module: Any, plan: Plan) -> None:
    for layer in norm_layers(module) if plan.batchnorm == "frozen" else ():
        layer.eval()
    for layer in module.modules():
        if isinstance(layer, Metric):
            layer.reset()


@contextmanager
def at_site(working: WorkingModel, setup: SetUp, shard: Shard) -> Iterator[dict[str, Tensor]]:
    """In the block, the module is as this site's own `setup` builds it. Yields the site's own tensors.

    Parameters that train get the global values at the next reset, whatever `setup` has put into them.
    """
    if setup.unbuilt is None or not len(shard):
        yield {}
        return
    module, plan, first = working.module, working.plan, working.tensors
    with ExitStack() as stack:
        stack.callback(working.fresh.restore)
        stack.enter_context(_restoring_classes(module))
        setup.unbuilt.restore()
        with own_randomness(plan.seed, working.device):
            _build(module, plan, working.device, shard)
            _shape_lazy_layers(module, plan, working.device, shard, setup.hooks_done)
        stack.callback(module.teardown, "fit")
        module.to(working.device)
        put_in_training_mode(module)
        as_clients_get_it(module, plan)
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(working.start.requires_grad.get(name, False))
        tensors = ModelTensors(module, first.keepers, first.weight_names)
        _check_same_model(first, tensors)
        stack.enter_context(working.with_other_layers(tensors))
        yield {name: tensors[name].detach().clone() for name in setup.site_tensors}


@contextmanager
def _restoring_classes(module: nn.Module) -> Iterator[None]:
    """A parametrisation changes its layer's class, and would take the layer for one that has it already."""
    classes = {layer: type(layer) for layer in module.modules() if nn.utils.parametrize.is_parametrized(layer)}
    for layer in classes:
        layer.__class__ = nn.utils.parametrize.type_before_parametrizations(layer)
    try:
        yield
    finally:
        for layer, kind in classes.items():
            layer.__class__ = kind


def _check_same_model(first: ModelTensors, own: ModelTensors) -> None:
    here, there = ({name: tuple(tensors[name].shape) for name in tensors.names} for tensors in (own, first))
    for name in there | here:
        if here.get(name) != there.get(name):
            raise UserError(
                f"The module's setup builds different models for different clients: {name} has the shape "
                f"{here.get(name)} here, and {there.get(name)} at the largest client. Give every site the same sizes."
            )


def untrained_hashes(working: WorkingModel, setup: SetUp, shard: Shard) -> dict[str, str]:
    """Of the buffers and frozen parameters, as this site's `setup` leaves them."""
    with at_site(working, setup, shard):
        tensors = working.tensors
        names = [name for name in tensors.names if not working.start.requires_grad.get(name)]
        return {name: hash_tensors([tensors[name]]) for name in names if name not in tensors.weight_names}


def names_that_differ(hashes: Sequence[dict[str, str]], plan: Plan) -> list[str]:
    names = [name for name in hashes[0] if any(other[name] != hashes[0][name] for other in hashes)]
    if names and (private := plan.publication.private_method):
        raise UserError(
            f"The module's setup fills {names[0]} from each client's data, which the privacy guarantee of {private} "
            "would not cover. Register it with persistent=False, so that it stays at the client."
        )
    return names
