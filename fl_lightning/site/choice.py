"""Which loop trains a module, and whether the methods can serve it."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.optim import LBFGS, SparseAdam

from fl_common.errors import UserError, check_choice
from fl_common.steps import is_part_of_lightning, overrides
from fl_common.torch_internals import has_step_hooks
from fl_lightning.core import method as needs
from fl_lightning.core import privacy_rules
from fl_lightning.core.method import Method, uses, works_on_shared_weights
from fl_lightning.core.plan import Plan
from fl_lightning.core.stacking import names_used_by
from fl_lightning.core.working_model import WorkingModel
from fl_lightning.data.several_loaders import SeveralLoaders
from fl_lightning.data.shard import Shard
from fl_lightning.site.optimisers import innermost
from fl_lightning.site.solo_trainer import lightning_of
from fl_lightning.site.steering import is_steered_by_validation
from fl_lightning.trimming import ELEMENTWISE, has_dropped_weights, trimmed_layers

# The LightningModule methods that a module may override in the built-in loop. Any other hook takes the Trainer.
PLAIN_HOOKS = ("forward", "training_step", "configure_optimizers", "prepare_data", "freeze", "unfreeze")
OTHER_STAGES = ("validation", "test", "predict", "dataloader", "checkpoint")
TRAINER_NAMES = {"trainer", "optimizers", "lr_schedulers", "logger", "loggers", "current_epoch", "global_step"}


def check_module(module: Any) -> None:
    """What can be seen before `setup` has run."""
    name = type(module).__name__
    if lightning_of(module) is None:
        raise UserError(f"The model must be a LightningModule, and {name} is not.")
    for hook in ("training_step", "configure_optimizers"):
        if not overrides(module, hook):
            raise UserError(f"{name} needs a {hook} method.")


def check_layers(module: nn.Module) -> None:
    name = type(module).__name__
    if any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules()):
        raise UserError(f"{name} has SyncBatchNorm layers, which would mix clients' data. Use BatchNorm.")
    if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
        raise UserError(
            f"{name} has a lazy layer that its first training step does not run. Replace it with a layer of a fixed "
            "shape."
        )
    dtypes = {parameter.dtype for parameter in module.parameters() if parameter.requires_grad}
    if dtypes not in ({torch.float32}, {torch.float64}):
        odd = [own for own, p in module.named_parameters() if p.requires_grad and p.dtype != torch.float32]
        cure = (
            f" Cast {odd[0]} and the other trainable parameters with .float(). Frozen ones may keep their type."
            if odd
            else ""
        )
        raise UserError(
            f"{name} needs trainable parameters that are all float32 or all float64; it has {dtypes or 'none'}.{cure}"
        )


def check_optimisers(module: nn.Module, trainer: Any) -> None:
    own = set(module.parameters())
    for optimizer in trainer.optimizers:
        if strays := [p for group in optimizer.param_groups for p in group["params"] if p not in own]:
            raise UserError(
                f"{type(module).__name__}'s optimiser trains a tensor of shape {tuple(strays[0].shape)} that is none "
                "of its parameters, and so cannot be averaged. Register it, as an nn.Parameter or in an nn.ModuleList."
            )
        others = [type(inner).__name__ for inner in innermost(optimizer) if type(inner) not in ELEMENTWISE]
        if others and has_dropped_weights(module):
            raise UserError(
                f"{others[0]} may scale a step by a whole kernel's shape or norm, which trimming has changed. Train "
                "without trim=True and trim_convolutions (--no-trim), or with an optimiser such as torch's SGD or Adam."
            )
    trained = {own for optimizer in trainer.optimizers for group in optimizer.param_groups for own in group["params"]}
    for name, layer in trimmed_layers(module).items():
        if layer.weight.requires_grad and layer.weight not in trained:
            raise UserError(
                f"No optimiser trains {name}, whose class and weight trimming has replaced. Make the optimiser after "
                "trimming and pick its layers with isinstance, or freeze the layer with requires_grad_(False)."
            )


def notices_about(working: WorkingModel, in_eval_mode: Sequence[str]) -> list[str]:
    """What the module has that a federation serves only in part, or that Lightning would warn of."""
    notices = []
    if (local := working.tensors.local) and (working.plan.server_sets or not working.plan.held_out):
        cure = "" if working.plan.held_out else " Give each client test data, with ClientData or --client-holdout."
        notices.append(
            f"{working.tensors.keepers[local[0]]} keeps a part of the model local, so there is no global model to "
            f"score on the server's data.{cure}"
        )
    if in_eval_mode and working.plan.rounds:
        notices.append(
            f"{len(in_eval_mode):,} of the module's layers are in eval mode as training starts, such as "
            f"{in_eval_mode[0] or 'the module itself'}. As under Lightning, they stay in eval mode, so dropout is off "
            "and running statistics are not updated. If that is not intended, call .train() on them before fit."
        )
    probe = working.probe if working.plan.evaluates else None
    if probe and probe.logit_source and probe.step_is_random and probe.uses_forward:
        notices.append(
            "training_step draws random numbers, so features and logits are taken from forward, without what "
            "training_step does to the inputs."
        )
    return notices


def why_not_plain(module: Any, trainer: Any, plan: Plan, data: Shard) -> str | None:
    """None if the built-in loop will do. `trainer` has begun to fit the module."""
    optimizer = trainer.optimizers[0]
    if plan.local_state == "keep":
        return "the clients keep their state"
    if reason := why_data_needs_the_trainer(data):
        return reason
    if not module.automatic_optimization:
        return "it uses manual optimisation"
    if trainer.accumulate_grad_batches > 1:
        return "gradients are accumulated"
    if trainer.lr_scheduler_configs:
        return "it has a scheduler"
    if (
        not type(optimizer).__module__.startswith("torch.optim")
        or type(optimizer) is LBFGS
        or has_step_hooks(optimizer)
    ):
        return f"its optimiser is {type(optimizer).__name__}"
    can_validate = overrides(module, "validation_step") and any(client.can_validate for client in plan.clients)
    if can_validate and is_steered_by_validation(trainer, module):
        return "its validation steers its training"
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        return "its step takes an iterator"
    return why_more_than_a_step(module)


def why_more_than_a_step(module: Any) -> str | None:
    """None if all of the module's training is in a `training_step` that does not ask how far the fit has come."""
    for hook, _ in inspect.getmembers(LightningModule, inspect.isfunction):
        is_free = hook in PLAIN_HOOKS or hasattr(nn.Module, hook) or any(stage in hook for stage in OTHER_STAGES)
        if not is_free and overrides(module, hook):
            return f"it has {hook}"
    for layer in filter(lightning_of, module.modules()):
        theirs = [
            kind for kind in type(layer).__mro__ if is_part_of_lightning(kind) or kind.__module__.startswith("torch.")
        ]
        if used := sorted(names_used_by(type(layer), theirs) & TRAINER_NAMES):
            return f"it uses self.{used[0]}"
    return None


def why_data_needs_the_trainer(data: Shard) -> str | None:
    if data.transfer_hooks:
        return f"the DataModule has {data.transfer_hooks[0]}"
    return "there are several training loaders" if isinstance(data, SeveralLoaders) else None


def check_methods(methods: Sequence[Method], working: WorkingModel, trainer: Any) -> None:
    """Refuse, by name, a method that cannot serve the module."""
    for method in methods:
        name = type(method).__name__
        implied = [needs.AUTOMATIC_OPTIMISATION] if uses(method, "loss") else []
        if works_on_shared_weights(method):
            implied.append(needs.SHARED_WEIGHTS)
        for need in (*method.needs, *implied):
            check_choice(f"need of {name}", need, NEEDS)
            NEEDS[need](name, working, trainer)
        stepping = [inner for optimizer in trainer.optimizers for inner in innermost(optimizer)]
        if uses(method, "adjust_gradients") and (not stepping or SparseAdam in map(type, stepping)):
            has = "SparseAdam takes only sparse ones" if stepping else "configure_optimizers returns no optimiser"
            raise UserError(f"{name} corrects all gradients before an optimiser's step, but {has}.")
    privacy_rules.check_tensors(working.plan, working.tensors, trainer.optimizers)


def _refuse_local(name: str, need: str, working: WorkingModel, local: Sequence[str]) -> None:
    if local:
        raise UserError(f"{name} needs {need}, but {working.tensors.keepers[local[0]]} keeps {local[0]} local.")


def _check_shared_weights(name: str, working: WorkingModel, trainer: Any) -> None:
    if not working.tensors.weight_names:
        _refuse_local(name, "weights that the clients share", working, working.tensors.local)


def _check_shared_head(name: str, working: WorkingModel, trainer: Any) -> None:
    tensors, head = working.tensors, set(working.probe.head.parameters())
    _refuse_local(
        name, "a head that the clients share", working, [own for own in tensors.local if tensors[own] in head]
    )


def _check_classifier(name: str, working: WorkingModel, trainer: Any) -> None:
    working.probe.require_classifier(name)


def _check_features(name: str, working: WorkingModel, trainer: Any) -> None:
    if working.probe.head_name is None:
        raise UserError(f"{name} needs the features that go into a Linear head, but {working.probe.why_no_head()}.")


def _check_lone_features(name: str, working: WorkingModel, trainer: Any) -> None:
    if not working.probe.features_stand_alone(working.example):
        raise UserError(
            f"{name} needs features that depend on one sample alone, but in eval mode "
            f"{type(working.module).__name__} still normalises by the batch, or adapts to it."
        )


def _check_copy(name: str, working: WorkingModel, trainer: Any) -> None:
    try:
        working.copied()
    except UserError as error:
        raise UserError(f"{name} needs a copy of the model, but {error}.") from error


def _check_one_optimiser(name: str, working: WorkingModel, trainer: Any) -> None:
    if (count := sum(len(innermost(optimizer)) for optimizer in trainer.optimizers)) != 1:
        raise UserError(f"{name} needs one optimiser, but {type(working.module).__name__} has {count}.")


def _check_automatic(name: str, working: WorkingModel, trainer: Any) -> None:
    optimizer, module = trainer.optimizers[0], type(working.module).__name__
    if not working.module.automatic_optimization:
        raise UserError(f"{name} needs the loss of training_step, but {module} uses manual optimisation.")
    if type(optimizer).__module__.startswith("opacus"):
        raise UserError(
            f"{name} adds to the loss, which Opacus would drop: it rebuilds the gradients from each sample's."
        )


def _check_adapters(name: str, working: WorkingModel, trainer: Any) -> None:
    if not any(getattr(layer, "lora_A", None) for layer in working.module.modules()):
        raise UserError(f"{name} needs a model with PEFT's LoRA adapters, but this one has none.")


NEEDS = {
    needs.ADAPTERS: _check_adapters,
    needs.CLASSIFIER: _check_classifier,
    needs.PLAIN_HEAD: lambda name, working, _: working.probe.require_plain_head(name),
    needs.OWN_FEATURES: lambda name, working, _: working.probe.require_unmixed_features(name, working.example),
    needs.LONE_FEATURES: _check_lone_features,
    needs.FEATURES: _check_features,
    needs.SHARED_WEIGHTS: _check_shared_weights,
    needs.SHARED_HEAD: _check_shared_head,
    needs.GLOBAL_MODEL: lambda name, working, _: _refuse_local(name, "whole models", working, working.tensors.local),
    needs.COPY: _check_copy,
    needs.ONE_OPTIMISER: _check_one_optimiser,
    needs.AUTOMATIC_OPTIMISATION: _check_automatic,
}
