"""One experiment, from its resolved settings to its run folder."""

import logging
import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.fabric.accelerators.cuda import num_cuda_devices
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger

from fl_callbacks.loss_landscape import LossLandscape
from fl_common.errors import UserError, check_range
from fl_common.files import read_json, write_json
from fl_common.plotting import is_wandb
from fl_common.steps import class_overrides
from fl_lightning.core.method import Method, uses
from fl_lightning.data.client_data import Reading, read_clients, read_server_sets, with_training_samples
from fl_lightning.executors.local.hardware import Hardware, is_follower
from fl_lightning.executors.remote.remote_sites import RemoteSites
from fl_lightning.experiment.apart import ask_about_data
from fl_lightning.experiment.closing import closing_lines, resume_command
from fl_lightning.experiment.datasets import load_data
from fl_lightning.experiment.guiding_data import load_guiding
from fl_lightning.experiment.loaded import Data
from fl_lightning.experiment.models import Classifier, build_module, clips_by_itself
from fl_lightning.experiment.private_data import check_private_data, publication_of
from fl_lightning.experiment.resolve import HARDWARE, as_config, build_methods, clock_of
from fl_lightning.experiment.sameness import fingerprints_of
from fl_lightning.experiment.settings import Settings
from fl_lightning.experiment.trainer_keys import objects_under
from fl_lightning.experiment.unused import refuse_unused, refuse_unused_by_afl, refuse_unused_by_partition
from fl_lightning.experiment.wandb_runs import logger_of_run
from fl_lightning.guiding import Selection
from fl_lightning.methods import FedEGG, roles
from fl_lightning.run.fingerprints import fingerprints
from fl_lightning.run.folder import CHECKPOINT, RunFolder, check_free, holds_run, new_folder
from fl_lightning.trainer import FederatedTrainer

log = logging.getLogger("fl_lightning")
LANDSCAPE_SHARE = 0.1
TRAINER_SETTINGS = (
    "clients_per_round", "local_epochs", "local_steps", "batch_size", "weighting", "batchnorm", "client_dropout",
    "eval_every", "accelerator", "devices", "workers_per_device", "num_nodes", "precision", "seed", "out",
    "accumulate_grad_batches", "eval_batch_size", "eval_train_fraction", "local_state", "compile",
)  # fmt: skip


def slug(text: str) -> str:
    """Text as one harmless part of a path."""
    return re.sub(r"[^\w+=.-]+", "_", text).strip("._-")[:80] or "run"


def dataset_name(dataset: str | None) -> str:
    return Path(str(dataset).rpartition(":")[2]).stem


def choose_out(settings: Settings) -> Path:
    if settings.out:
        return Path(settings.out).expanduser()
    name = slug(f"{settings.name or settings.method}-{dataset_name(settings.dataset)}-seed{settings.seed}")
    return Path("runs", name) if settings.resume or is_follower() else new_folder(Path("runs", name))


def forks() -> bool:
    """Forked workers start at once and share the decoded data. Where there is a GPU, autograd forbids a second fork."""
    return sys.platform == "linux" and not num_cuda_devices()


def run_experiment(settings: Settings, sites: RemoteSites | None = None) -> FederatedTrainer:
    """With `sites`, this process is their coordinator, and reads none of their data."""
    if is_follower():
        log.setLevel(logging.ERROR)
    methods, out = build_methods(settings), choose_out(settings)
    try:
        return _run_in(out, settings, methods, sites)
    finally:
        if not settings.out and not is_follower():
            with suppress(OSError):
                out.rmdir()  # if the run was refused before it wrote anything


def check_unchanged(settings: Settings) -> None:
    """Refuse to take a finished run for that of today's data and code."""
    out = Path(str(settings.out))
    if settings.allow_changes or not (before := read_json(out / "summary.json").get("fingerprints")):
        return
    data, methods = load_data(replace(settings, pretrained=False)), build_methods(settings)
    for method in methods:
        if isinstance(method, FedEGG):
            method.dataset = load_guiding(settings, data.inputs, out)[0]
    clients = with_training_samples(read_clients(data.clients, Reading()), settings.eval_train_fraction)
    module = build_module(data.settings, data.inputs)
    now = fingerprints(module, methods, clients, read_server_sets(data.val, data.test, Reading()))
    now |= fingerprints_of(data, module)
    if changed := [name for name in before if now.get(name) != before[name]]:
        raise UserError(
            f"{out} is finished, but since then there are changes in {' and '.join(changed)}. "
            "Choose another --out, or keep it as it is with --allow-changes."
        )


def _run_in(out: Path, settings: Settings, methods: list[Method], sites: RemoteSites | None) -> FederatedTrainer:
    strategy = "ddp_fork" if forks() else "auto"
    # Refused now, and not after a download.
    Hardware.choose(**{name: getattr(settings, name) for name in (*HARDWARE, "precision")}, strategy=strategy)
    if not is_follower():
        check_free(out, settings.resume)
    settings = replace(settings, out=str(out))
    if settings.resume and holds_run(out):  # a stored run goes on with the command that began it
        settings = replace(settings, asked=frozenset())
    check_private_data(settings)
    refuse_unused_by_afl(settings, methods)
    data = ask_about_data(settings, sites) if sites else load_data(settings)
    refuse_unused_by_partition(data.settings)  # only now, since the data may decide the partition
    if data.settings.clients != settings.clients:
        refuse_unused(settings, ["clients"], f"the partition {data.settings.partition} says who the clients are")
    settings, module, selection = data.settings, build_module(data.settings, data.inputs, announce=True), None
    if "optimizer" in settings.arguments and class_overrides(type(module), "configure_optimizers"):
        log.warning(
            f"`optimizer:` replaces {type(module).__name__}.configure_optimizers, so the model's own optimiser "
            "arguments, such as a learning rate, have no effect there. Set them as --optimizer.NAME, or remove "
            "`optimizer:`."
        )
    for method in methods:
        if isinstance(method, FedEGG) and not is_follower():
            method.dataset, selection = load_guiding(settings, data.inputs, out)
    asked = settings.arguments.get("trainer", {})
    callbacks: list[Callback] = [_Describe(RunFolder(out, publication_of(settings)), data, selection)]
    callbacks += objects_under("callbacks", asked)
    if settings.landscape and settings.rounds:
        if reason := _why_no_landscape(methods):
            log.info(f"There will be no loss landscape: {reason}.")
        else:
            callbacks.append(LossLandscape(time_share=LANDSCAPE_SHARE))
    known = fingerprints_of(data, module)
    loggers = None if is_follower() else _loggers(settings, out, objects_under("logger", asked), known)
    trainer = trainer_for(settings, module, methods, strategy=strategy, callbacks=callbacks, logger=loggers)
    trainer.fingerprints = known
    try:
        going_on = {"resume": settings.resume, "allow_changes": settings.allow_changes}
        trainer.fit(module, sites or data.clients, data.test, data.val, **going_on)
    except BaseException as error:
        if (out / CHECKPOINT).exists() and not (isinstance(error, UserError) or is_follower()):
            how = f"give this command again, with --out {out} --resume" if sites else resume_command(settings, out)
            print(f"\nThe run is saved. To go on: {how}", file=sys.stderr, flush=True)
        raise
    log.info("\n".join(closing_lines(trainer, settings, out, is_simulated=not sites)))
    return trainer


def trainer_for(settings: Settings, module: LightningModule, methods: list[Method], **options: Any) -> FederatedTrainer:
    return FederatedTrainer(
        settings.rounds,
        methods=methods,
        lr_schedule=_schedule(settings),
        head=settings.head and f"network.{settings.head}" if isinstance(module, Classifier) else settings.head,
        gradient_clip_val=None if clips_by_itself(module, settings) else settings.gradient_clip_val,
        clock=clock_of(settings),
        config=as_config(settings),
        **{name: getattr(settings, name) for name in TRAINER_SETTINGS},
        **options,
    )


def _why_no_landscape(methods: list[Method]) -> str | None:
    for method in methods:
        if uses(method, "keep_local"):
            return f"{type(method).__name__} has no global model"
        if roles.PROMISES_PRIVACY in method.roles:
            return f"the privacy guarantee of {type(method).__name__} does not cover it"
    return None


class _Describe(Callback):
    """Writes what is needed to use the model and to repeat its clients and guiding, once the folder is ours."""

    def __init__(self, folder: RunFolder, data: Data, selection: Selection | None) -> None:
        self.folder, self.data, self.selection = folder, data, selection

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        write_json(self.folder.place_of("model.json"), self.data.inputs.stored())
        if self.data.partition:
            self.data.partition.write(self.folder.place_of("partition.json"))
        if self.selection:
            self.selection.save(self.folder.place_of("guiding.json"))


def _schedule(settings: Settings) -> Any:
    check_range("lr_decay", settings.lr_decay)
    check_range("lr_gamma", settings.lr_gamma)
    return lambda number: (
        settings.lr_decay ** (number - 1) * settings.lr_gamma ** sum(number > m for m in settings.lr_milestones)
    )


def _loggers(settings: Settings, out: Path, users: list[Any], known: dict[str, str]) -> list[Any]:
    """A WandbLogger of the user's takes the place of ours."""
    ours = None if any(map(is_wandb, users)) else logger_of_run(settings, out, known)
    has_callbacks = "callbacks" in settings.arguments.get("trainer", {})  # which count on Lightning's default logger
    return [*users, *filter(None, [ours])] or ([DummyLogger()] if has_callbacks else [])
