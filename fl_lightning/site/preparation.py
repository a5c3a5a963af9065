"""Before round 1, on every worker: the module's `setup`, a trial fit, and the choice of a loop."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torchmetrics import Metric

from fl_common.attributes import Attributes
from fl_common.errors import UserError
from fl_common.isolation import CPU, do_nothing, modes_of, norm_layers, patched, restore_modes, seed_all
from fl_common.lightning_internals import trainer_of
from fl_common.probe import Probe
from fl_common.steps import overrides
from fl_common.torch_internals import count_hooks
from fl_lightning.core.method import Method, uses, uses_vectors
from fl_lightning.core.plan import Plan
from fl_lightning.core.publication import SIZES
from fl_lightning.core.tensors import ModelTensors
from fl_lightning.core.working_model import WorkingModel
from fl_lightning.data.shard import Shard, hash_tensors
from fl_lightning.site import choice, head_only
from fl_lightning.site.local_training import LocalTraining
from fl_lightning.site.solo_trainer import lightning_of, loader_of, refusals_as_user_errors, solo_trainer
from fl_lightning.site.trainer_loop import TrainerLoop, skipping, trainer_options

COMPARED = ("lr", "momentum", "dampening", "nesterov", "weight_decay", "betas", "eps")  # of an optimiser, on resume


class _FarEnough(BaseException):
    """Ends a fit that was only begun to see what the module does."""


def _end_fit(*_: Any) -> None:
    raise _FarEnough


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
    hooks_done: Sequence[str]  # they ran once, and do not run again in local training
    trial_data: Shard
    trainer: Any  # of the trial fit, with the module's optimisers; the module keeps it between jobs
    optimiser: str = ""  # a description
    lr: float = 0.0
    why_not_plain: str | None = None
    thawing: Sequence[str] = ()  # frozen parameters that the module trains after all
    head_only_layers: Sequence[str] = ()  # that local training may skip, given their features

    def findings(self) -> Findings:
        working = self.working
        return Findings(
            working.probe.findings(), working.inference_batch_size, list(self.thawing), list(self.head_only_layers)
        )


def trial_data(plan: Plan, largest: Shard, server_sets: Mapping[str, Shard]) -> Shard:
    """What a fit is begun on before round 1. The server's module keeps what it learns there, such as the size."""
    if plan.publication.allows("fact", SIZES):
        return largest
    return server_sets.get("test") or server_sets.get("val") or largest.part(np.arange(plan.batch_size) % len(largest))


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


def set_up(module: Any, plan: Plan, device: torch.device, shard: Shard) -> list[str]:
    """Run `setup` and `configure_model`, move the module to the device, and return the hooks that must not run again.

    A `setup` that builds or changes layers would undo the training in each round, so it runs only here.
    """
    hooks_done = [hook for hook in ("prepare_data", "configure_model") if overrides(module, hook)]
    if overrides(module, "setup") or overrides(module, "configure_model"):
        attributes, before = Attributes(module), _structure(module)
        seed_all(plan.seed, device)
        trainer = solo_trainer(module, device, {}, **trainer_options(plan, shard, module))
        trainer.strategy.model_to_device, trainer.shown_datamodule = _end_fit, shard.datamodule
        with refusals_as_user_errors(), skipping(module, ["prepare_data"]), suppress(_FarEnough):
            trainer.fit(module, loader_of(shard, plan.batch_size, CPU))
        if _structure(module) == before:
            attributes.restore()
        else:
            hooks_done += ["setup", "teardown"]
    choice.check_layers(module)
    module.to(device)
    return hooks_done


def _structure(module: Any) -> Any:
    tensors = [t for t in (*module.parameters(), *module.buffers()) if not torch.nn.parameter.is_lazy(t)]
    layers = [(layer, count_hooks(layer)) for layer in module.modules()]
    return layers, [(id(tensor), tensor.requires_grad) for tensor in tensors], hash_tensors(tensors)


def prepare(
    working: WorkingModel,
    methods: Sequence[Method],
    hooks_done: list[str],
    trial: Shard,
    findings: Findings | None = None,
) -> Prepared:
    """Without `findings`, trial steps on the module's example data give them."""
    module, plan = working.module, working.plan
    # As in Lightning, layers that were left in eval mode stay there; but not a whole model.
    if not any(layer.training for layer in module.modules()):
        module.train()
    modes = modes_of(module)
    _as_clients_get_it(module, plan)
    working.fresh = working.ready = Attributes(module)
    prepared = _begin_a_fit(working, hooks_done, trial)
    working.reset(working.fresh)
    choice.check_optimisers(module, prepared.trainer)
    prepared.why_not_plain = choice.why_not_plain(module, prepared.trainer)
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
    head = working.probe.head if keepers and working.probe.head_name is not None else None
    return {name: type(method).__name__ for method in keepers for name in method.keep_local(working.module, head)}


def _as_clients_get_it(module: Any, plan: Plan) -> None:
    for layer in norm_layers(module) if plan.batchnorm == "frozen" else ():
        layer.eval()
    for layer in module.modules():
        if isinstance(layer, Metric):
            layer.reset()


def _trial_loop(working: WorkingModel, hooks_done: Sequence[str], trial: Shard) -> TrainerLoop:
    seed_all(working.plan.seed, working.device)
    return TrainerLoop(LocalTraining(working, trial, working.plan.seed), hooks_done)


def _begin_a_fit(working: WorkingModel, hooks_done: Sequence[str], trial: Shard) -> Prepared:
    """Up to the first `training_step`, so that Lightning refuses now what it would refuse in local training."""
    module, loop = working.module, _trial_loop(working, hooks_done, trial)
    trainer = loop.trainer
    prepared = Prepared(working, hooks_done, trial, trainer)

    def describe_optimisers() -> None:
        prepared.optimiser = _description(trainer)
        # A scheduler that warms up has already lowered "lr".
        first = (trainer.optimizers[0].param_groups or [{}])[0]
        prepared.lr = float(first.get("initial_lr", first.get("lr")) or 0.0)

    trainer.strategy.training_step = _end_fit
    with patched(trainer.strategy, setup_precision_plugin=describe_optimisers), suppress(_FarEnough):
        loop.run()
    if checkpoints := trainer.checkpoint_callbacks:
        raise UserError(
            f"configure_callbacks gives every client a {type(checkpoints[0]).__name__}. Pass it as callbacks=."
        )
    for layer in filter(lightning_of, module.modules()):
        vars(layer)["log"] = do_nothing
    working.ready = Attributes(module)
    return prepared


def _description(trainer: Any) -> str:
    parts = []
    for optimizer in trainer.optimizers:
        groups = [{key: group[key] for key in sorted(group) if key in COMPARED} for group in optimizer.param_groups]
        parts.append(f"{type(optimizer).__name__}{groups}")
    return " ".join([*parts, *(type(config.scheduler).__name__ for config in trainer.lr_scheduler_configs)])


def _rehearse(prepared: Prepared, methods: Sequence[Method]) -> list[str]:
    """A whole local training, where only that can show which frozen parameters the module trains, or whether it logs
    what a scheduler waits for. Returns those parameters, if a method needs to know them."""
    working = prepared.working
    may_thaw = bool(working.tensors.frozen and prepared.why_not_plain) and any(map(uses_vectors, methods))
    on_plateau = any(config.reduce_on_plateau for config in prepared.trainer.lr_scheduler_configs)
    if not (working.plan.rounds and (may_thaw or on_plateau)):
        return []
    loop = _trial_loop(working, prepared.hooks_done, prepared.trial_data)
    try:
        loop.run()
    except UserError as error:
        cure = " Clients do not validate as they train: monitor a value that training logs." * ("Plateau" in str(error))
        raise UserError(f"{error}{cure}") from error
    finally:
        working.reset(working.fresh)
    return sorted(loop.training.thawed) if may_thaw else []
