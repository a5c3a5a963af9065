"""Before round 1, on every worker: a trial fit, which shows the module's optimisers and which loop it needs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from fl_common.attributes import Attributes
from fl_common.errors import UserError
from fl_common.isolation import CPU, do_nothing, modes_of, norm_layers, patched, restore_modes, seed_all
from fl_common.lightning_internals import trainer_of
from fl_common.probe import Probe
from fl_lightning.core.method import Method, uses, uses_vectors
from fl_lightning.core.plan import Plan
from fl_lightning.core.publication import SIZES
from fl_lightning.core.tensors import ModelTensors
from fl_lightning.core.working_model import WorkingModel
from fl_lightning.data.shard import Shard
from fl_lightning.site import choice, head_only, iterators
from fl_lightning.site.local_training import LocalTraining
from fl_lightning.site.module_code import forget_code
from fl_lightning.site.site_setup import SetUp, as_clients_get_it, put_in_training_mode
from fl_lightning.site.solo_trainer import (
    FarEnough,
    end_fit,
    lightning_of,
)
from fl_lightning.site.trainer_loop import TrainerLoop

if TYPE_CHECKING:
    from fl_lightning.site.captured_loop import CapturedLoop

COMPARED = ("lr", "momentum", "dampening", "nesterov", "weight_decay", "betas", "eps")  # of an optimiser, on resume


@dataclass
class Findings:
    """What trial steps on one client's data have shown, for the processes that do not have that data."""

    probe: dict[str, Any]
    inference_batch_size: int
    thawing: list[str]
    head_only_layers: list[str]


@dataclass
class Prepared:
    working: WorkingModel
    setup: SetUp
    trial_data: Shard
    trainer: Any  # of the trial fit, with the module's optimisers; the module keeps it between jobs
    optimiser: str = ""  # a description
    optimiser_settings: dict[str, Any] = field(default_factory=dict)  # those that do not depend on the data
    lr: float = 0.0
    why_not_plain: str | None = None
    thawing: Sequence[str] = ()  # frozen parameters that the module trains after all
    head_only_layers: Sequence[str] = ()  # that local training may skip, given their features
    in_eval_mode: Sequence[str] = ()  # the layers that are, as training starts
    captured: "CapturedLoop | None" = None
    # By reader and attribute, the last round in which a trial showed that no score depends on it.
    tried_in_round: dict[tuple[str, str], int] = field(default_factory=dict)

    def needs_own_features(self, train: Shard) -> bool:
        """Whether the module may compute them differently at this site, so that no other can do it."""
        return bool(self.setup.unbuilt or (self.why_not_plain and train.datamodule is not None))

    def findings(self) -> Findings:
        working = self.working
        return Findings(
            working.probe.findings(), working.inference_batch_size, list(self.thawing), list(self.head_only_layers)
        )


def trial_data(plan: Plan, largest: Shard, server_sets: Mapping[str, Shard]) -> Shard:
    """What a fit is begun on before round 1. The server's module keeps what it learns there, such as the size."""
    if plan.publication.allows("fact", SIZES):
        return largest
    public = [server_sets[split].members[0] for split in ("test", "val") if split in server_sets]
    return public[0] if public else replace(largest.part(np.arange(plan.batch_size) % len(largest)), datamodule=None)


@contextmanager
def borrowed(module: Any) -> Iterator[None]:
    """Afterwards the module is on its own device and in its own mode again, and belongs to no trainer of ours."""
    home, trainer = next((parameter.device for parameter in module.parameters()), CPU), trainer_of(module)
    own_logs = {layer: vars(layer)["log"] for layer in module.modules() if "log" in vars(layer)}
    modes = modes_of(module)
    try:
        yield
    finally:
        restore_modes(modes)
        for layer in filter(lightning_of, module.modules()):
            vars(layer).pop("log", None)
        for layer, log in own_logs.items():
            vars(layer)["log"] = log
        module.trainer = trainer
        module.to(home)


def prepare(
    module: Any,
    plan: Plan,
    device: torch.device,
    example_data: Sequence[Shard],
    methods: Sequence[Method],
    setup: SetUp,
    trial: Shard,
    findings: Findings | None = None,
) -> Prepared:
    """Without `findings`, trial steps on `example_data` give them."""
    forget_code()
    put_in_training_mode(module)
    modes = modes_of(module)
    as_clients_get_it(module, plan)
    working = WorkingModel(ModelTensors(module), plan, device, example_data)
    iterators.check_none_is_shared_by_clients(working)
    prepared = begin_a_fit(working, setup, trial)
    iterators.check_none_is_advanced_by_scoring(working)
    working.reset(working.fresh)
    choice.check_optimisers(module, prepared.trainer)
    prepared.why_not_plain = choice.why_not_plain(module, prepared.trainer, plan, trial)
    prepared.thawing = findings.thawing if findings else _rehearse(prepared, methods)
    working.reset(working.ready)
    if findings:
        working.probe, working.inference_batch_size = (
            Probe.restored(module, findings.probe),
            findings.inference_batch_size,
        )
    elif plan.evaluates or methods:
        working.probe  # noqa: B018  (now, while the weights are those that every rank starts from)
    if (local := _local_tensors(working, methods)) or prepared.thawing:
        working.sort_tensors(ModelTensors(module, local, prepared.thawing))
    if findings:
        prepared.head_only_layers = findings.head_only_layers
    else:
        choice.check_methods(methods, working, prepared.trainer)
        if plan.rounds and not prepared.why_not_plain and head_only.trains_only_the_head(working):
            prepared.head_only_layers = head_only.layers_to_bypass(working, working.example, training=True)
    restore_modes(modes)
    return prepared


def _local_tensors(working: WorkingModel, methods: Sequence[Method]) -> dict[str, str]:
    """By name, each with the method that keeps it local."""
    keepers = [method for method in methods if uses(method, "keep_local")]
    head = working.probe.last_layer if keepers else None
    return {name: type(method).__name__ for method in keepers for name in method.keep_local(working.module, head)}


def _trial_loop(working: WorkingModel, hooks_done: Sequence[str], trial: Shard) -> TrainerLoop:
    seed_all(working.plan.seed, working.device)
    return TrainerLoop(LocalTraining(working, trial, working.plan.seed), hooks_done)


def begin_a_fit(working: WorkingModel, setup: SetUp, trial: Shard) -> Prepared:
    """Up to the first `training_step`, so that Lightning refuses now what it would refuse in local training. The
    module's state at that point becomes the ready one."""
    module, loop = working.module, _trial_loop(working, setup.hooks_done, trial)
    trainer = loop.trainer
    prepared = Prepared(working, setup, trial, trainer)

    def describe_optimisers() -> None:
        prepared.optimiser, prepared.optimiser_settings = _description(trainer), _settings_of(trainer)
        # A scheduler that warms up has already lowered "lr".
        first = (trainer.optimizers[0].param_groups or [{}])[0]
        prepared.lr = float(first.get("initial_lr", first.get("lr")) or 0.0)

    trainer.strategy.training_step = end_fit
    with patched(trainer.strategy, setup_precision_plugin=describe_optimisers), suppress(FarEnough):
        loop.run()
    if checkpoints := trainer.checkpoint_callbacks:
        raise UserError(
            f"configure_callbacks gives every client a {type(checkpoints[0]).__name__}. To save the global "
            "model, move it to trainer.callbacks in the YAML file, or to FederatedTrainer's callbacks=."
        )
    for layer in filter(lightning_of, module.modules()):
        vars(layer)["log"] = do_nothing
    frozen_norms = norm_layers(module) if working.plan.batchnorm == "frozen" else []
    prepared.in_eval_mode = [
        name for name, layer in module.named_modules() if not layer.training and layer not in frozen_norms
    ]
    working.ready = Attributes(module)
    return prepared


def _description(trainer: Any) -> str:
    parts = []
    for optimizer in trainer.optimizers:
        groups = [{key: group[key] for key in sorted(group) if key in COMPARED} for group in optimizer.param_groups]
        parts.append(f"{type(optimizer).__name__}{groups}")
    return " ".join([*parts, *(type(config.scheduler).__name__ for config in trainer.lr_scheduler_configs)])


def _settings_of(trainer: Any) -> dict[str, Any]:
    """Each with its values in all parameter groups. The rate is that before a scheduler's first step."""
    optimizers, schedulers = trainer.optimizers, [config.scheduler for config in trainer.lr_scheduler_configs]
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    groups = [group | {"lr": group.get("initial_lr", group.get("lr"))} for group in groups]
    found = {key: [group[key] for group in groups if key in group] for key in COMPARED}
    found = {"class": [type(own).__name__ for own in optimizers], **found}
    found["scheduler"] = [type(own).__name__ for own in schedulers] or ["none"]
    return {key: "/".join(dict.fromkeys(map(str, values))) for key, values in found.items() if values}


def _rehearse(prepared: Prepared, methods: Sequence[Method]) -> list[str]:
    """A whole local training, where only that can show which frozen parameters the module trains after all, or whether
    a client without validation data logs what is monitored. Returns those parameters, if a method needs them."""
    working, trainer, plan = prepared.working, prepared.trainer, prepared.working.plan
    may_thaw = working.tensors.frozen and prepared.why_not_plain and any(map(uses_vectors, methods))
    all_validate = all(plan.clients[client].can_validate for client in plan.with_data)
    is_monitored = trainer.early_stopping_callbacks or any(
        own.reduce_on_plateau for own in trainer.lr_scheduler_configs
    )
    if not (plan.rounds and (may_thaw or (is_monitored and not all_validate))):
        return []
    loop = _trial_loop(working, prepared.setup.hooks_done, prepared.trial_data)
    loop.ignores_monitors = all_validate  # the rehearsal has no validation data
    try:
        loop.run()
    finally:
        working.reset(working.fresh)
    return sorted(loop.training.thawed) if may_thaw else []
