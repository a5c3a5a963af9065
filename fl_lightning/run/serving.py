"""Rank 0's part of a fit: it puts the server together, and runs the loop."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_lightning.core.global_model import GlobalModel
from fl_lightning.core.method import Method, uses
from fl_lightning.core.publication import SIZES
from fl_lightning.executors.local.local_executor import LocalExecutor
from fl_lightning.executors.local.worker import Worker
from fl_lightning.executors.local.workers import Workers
from fl_lightning.executors.remote.remote_executor import RemoteExecutor
from fl_lightning.run import client_models, display
from fl_lightning.run.client_models import ClientModels
from fl_lightning.run.folder import RunFolder, weights_hash
from fl_lightning.run.inputs import Inputs
from fl_lightning.run.loop import RunLoop
from fl_lightning.run.options import Options
from fl_lightning.run.results import why_no_copy
from fl_lightning.server.federation import Federation
from fl_lightning.server.keys import Secrets
from fl_lightning.server.store import Store
from fl_lightning.site.choice import notices_about
from fl_lightning.site.own_model import has_own_models

log = logging.getLogger("fl_lightning")


@dataclass
class Results:
    """What every rank learns of a finished run."""

    history: list[dict[str, float]]
    summary: dict[str, Any]
    client_metrics: dict[str, dict[str, float]]
    models: ClientModels
    why_no_copy: str | None  # why `client_model` cannot give copies of the module


def serve(
    worker: Worker,
    inputs: Inputs,
    methods: Sequence[Method],
    options: Options,
    folder: RunFolder | None,
    saved: Mapping[str, Any] | None,
    temporary_folder: Callable[[], Path],
) -> Results:
    """Without a folder, clients' own models go into one from `temporary_folder`."""
    plan, working, prepared = worker.plan, worker.working, worker.host.prepared
    worker.shows_progress = options.enable_progress_bar
    for method in methods:
        vars(method)["_state"] = {}
    store = folder.open_store(saved) if folder else Store(worker.scratch, {})
    model = GlobalModel(working)
    workers = Workers(worker, model)
    executor = RemoteExecutor(inputs.remote, methods, store) if inputs.remote else LocalExecutor(workers, store)
    secrets = Secrets(
        folder.private_folder if folder else None,
        _what_decides_the_run(worker, options),
        plan.seed,
        is_resumed=saved is not None,
    )
    shows_labels = plan.publication.allows("fact", SIZES) and not inputs.remote
    label_counts = inputs.clients.label_counts() if shows_labels else None
    out = folder.path if folder else None
    has_scheduler = bool(prepared.trainer.lr_scheduler_configs)
    federation = Federation(
        plan, model, executor, workers, store, secrets, out, prepared.lr, has_scheduler, label_counts, options.schedule
    )
    if options.enable_progress_bar:
        _introduce(federation, options, methods, folder, prepared.why_not_plain)
    federation.notice(notices_about(working, prepared.in_eval_mode))
    is_personal, home = has_own_models(prepared, methods), Path()
    if folder:
        home = folder.place_of(client_models.FOLDER)
    elif is_personal:
        home = temporary_folder()
    models = ClientModels(home, plan.names, is_personal, model.is_whole)
    reason = why_no_copy(working) if is_personal else None
    loop = RunLoop(federation, workers, methods, options, folder, saved, models)
    summary = loop.run()
    client_metrics = {plan.names[client]: own for client, own in loop.state.client_metrics.items()}
    return Results(loop.state.history, summary, client_metrics, models, reason)


def _introduce(
    federation: Federation,
    options: Options,
    methods: Sequence[Method],
    folder: RunFolder | None,
    why_not_plain: str | None,
) -> None:
    plan = federation.plan
    log.info(f"Training {options.config['method']} on {options.hardware}: {display.describe_data(plan)}.")
    if plan.publication.allows("fact", SIZES):
        log.info(display.describe_clients(plan, federation.label_counts))
    if folder and plan.publication.private_method:
        log.info(f"The run's key and its other private files go to {folder.private_folder()}. A resume needs it.")
    if plan.rounds:
        lr, is_by_client = federation.base_lr * options.lr_factor(1), options.schedule.local_steps is not None
        drawn_by = next((type(method).__name__ for method in methods if uses(method, "draw_cohort")), None)
        log.info(
            display.describe_rounds(plan, lr, federation.has_scheduler, is_by_client=is_by_client, drawn_by=drawn_by)
        )
        loop = f"Lightning's Trainer, since {why_not_plain}" if why_not_plain else "the built-in loop"
        log.info(f"The module runs in {loop}.")


def _what_decides_the_run(worker: Worker, options: Options) -> Any:
    """For `Secrets`. Without a schedule the number of rounds is left out, since a longer run then begins as the
    shorter one does. With one, the factor of every round counts, or runs that part ways late would share noise."""
    if not worker.plan.publication.private_method:
        return None
    factors = {number: options.lr_factor(number) for number in range(1, worker.plan.rounds + 1)}
    schedule = {number: factor for number, factor in factors.items() if factor != 1}
    return sorted(options.identity.items()), weights_hash(worker.module), schedule
