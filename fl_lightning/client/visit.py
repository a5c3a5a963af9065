"""One client's visit: load, train, upload. And its answer to a survey."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import nn

from fl_callbacks._helpers.errors import UserError
from fl_callbacks._helpers.isolation import derive_seed, seed_all
from fl_lightning.client.lean_loop import TrainerNeeded, train_lean
from fl_lightning.client.local_training import LocalTraining
from fl_lightning.client.preparation import Prepared
from fl_lightning.client.trainer_loop import TrainerLoop
from fl_lightning.core.client import Client
from fl_lightning.core.errors import ClientError
from fl_lightning.core.messages import Change, Job, Reply, Upload, size_of
from fl_lightning.core.method import Method, uses, uses_vectors
from fl_lightning.core.progress import Progress
from fl_lightning.core.shard import Shard
from fl_lightning.core.stacking import OrderWatch, check_result
from fl_lightning.core.working_model import WorkingModel

LOCAL = "local tensors"  # in a client's states, beside the methods' names
States = dict[str, dict[str, Any]]


@contextmanager
def blaming(job: Job) -> Iterator[None]:
    where = f"in round {job.round}" if job.round else "before round 1"
    try:
        yield
    except UserError as error:
        raise UserError(f"Client {job.client} failed {where}: {error}") from error
    except Exception as error:
        raise ClientError(f"Client {job.client} failed {where}: {type(error).__name__}: {error}") from error


@dataclass
class Outcome:
    upload: Upload
    states: States | None  # for the client to keep; None if they are as they were


def train_client(prepared: Prepared, methods: Sequence[Method], job: Job, shard: Shard, load_states: Any) -> Outcome:
    """A visit depends on nothing but its job, so one that the lean loop cannot finish starts again."""
    visit = partial(_visit, prepared, methods, job, shard)
    if prepared.why_not_plain:
        return visit(load_states(), lean=False)
    try:
        return visit(load_states(), lean=True)
    except TrainerNeeded as need:
        outcome = visit(load_states(), lean=False)
        outcome.upload.notices.append(
            f"The module asks for trainer.{need}; visits where it does use Lightning's Trainer."
        )
        return outcome


def _visit(
    prepared: Prepared, methods: Sequence[Method], job: Job, shard: Shard, states: States, lean: bool
) -> Outcome:
    working = prepared.working
    seed = derive_seed(working.plan.seed, job.round, job.client, "train")
    seed_all(seed, working.device)
    working.reset(working.fresh, head_only=working.trains_head_only)
    _load_local_tensors(working, states)
    training = LocalTraining(working, shard, seed, job.lr_factor)
    clients = {method.name: _view(method, job, working, shard, states, training.progress) for method in methods}
    training.join([(method, clients[method.name]) for method in methods])
    OrderWatch(methods, "prepare", working.tensors.weights.read).run(
        lambda method: check_result(method, "prepare", method.prepare(clients[method.name]), [working.module])  # type: ignore[func-returns-value]
    )
    train_lean(training) if lean else TrainerLoop(training, prepared.hooks_done).run()
    upload = _measured(job, training, methods)
    if not upload.accepted:
        return Outcome(upload, None)
    with torch.no_grad():
        upload.replies = {method.name: method.reply(clients[method.name]) or Reply() for method in methods}
        for method in methods:
            check_result(method, "transform_upload", method.transform_upload(clients[method.name], upload), [upload])  # type: ignore[func-returns-value]
    if local := working.tensors.local:
        states[LOCAL] = {name: working.tensors[name].detach() for name in local}
    return Outcome(upload, states)


@torch.no_grad()
def survey_client(
    working: WorkingModel, method: Method, job: Job, shard: Shard, features: Shard | None, states: States
) -> Outcome:
    seed_all(derive_seed(working.plan.seed, job.round, job.client, "survey"), working.device)
    working.reset(working.ready)
    _load_local_tensors(working, states)
    had_state = bool(states.get(method.name))
    reply = method.survey(_view(method, job, working, shard, states, Progress(), features))
    check_result(method, "survey", reply)
    return Outcome(
        Upload(job.client, replies={method.name: reply}), states if had_state or states[method.name] else None
    )


def _view(
    method: Method,
    job: Job,
    working: WorkingModel,
    shard: Shard,
    states: States,
    progress: Progress,
    features: Shard | None = None,
) -> Client:
    message, state = move_data_to_device(job.messages[method.name], working.device), states.setdefault(method.name, {})
    return Client(
        job.client, job.round, method.name,
        working=working, shard=shard, message=message, state=state, progress=progress, embedded=features,
    )  # fmt: skip


@torch.no_grad()
def _load_local_tensors(working: WorkingModel, states: States) -> None:
    for name, value in states.get(LOCAL, {}).items():
        working.tensors[name].copy_(value)


@torch.no_grad()
def _measured(job: Job, training: LocalTraining, methods: Sequence[Method]) -> Upload:
    """The upload as local training leaves it, before the methods add to it."""
    working = training.working
    tensors, start = working.tensors, working.start
    tensors.check_structure()
    for parameter, before, part in zip(tensors.weights.tensors, start.weight_views, working.update_views, strict=True):
        torch.sub(parameter, before, out=part)
    statistics = tensors.read_statistics()
    moved = start.differing(tensors.frozen) if not working.trains_head_only else []
    change = Change(
        working.update,
        # A constant infinity, as in a mask, is no change; one that an observer starts from counts as zero.
        torch.where(statistics == start.statistics, 0, statistics - start.statistics.nan_to_num(0, 0, 0)),
        {name: tensors[name].double() - start.others[name].double() for name in moved},
    )
    loss, drift = training.mean_loss(), float(working.update.norm())
    size = tensors.shared_bytes + size_of({name: tensors[name] for name in moved})
    if not (math.isfinite(drift) and math.isfinite(loss or 0.0)):
        return Upload(job.client, change_bytes=size, accepted=False)
    _check_methods_were_served(training, methods, set(moved), drift)
    counters = [name for name in tensors.constants if not _is_an_idle_counter(working.module, name)]
    notices = [
        f"Training changes the integer buffer {name}. It is not averaged, so every visit starts from its first value."
        for name in start.differing(counters)
    ]
    return Upload(
        job.client, change, size, loss=math.nan if loss is None else loss, drift=drift, logged=training.book.logged(),
        notices=[*notices, *dict.fromkeys(training.book.notices)],
    )  # fmt: skip


def _is_an_idle_counter(module: nn.Module, name: str) -> bool:
    """BatchNorm counts its batches, but uses the count only where it has no momentum."""
    layer, _, buffer = name.rpartition(".")
    return buffer == "num_batches_tracked" and getattr(module.get_submodule(layer), "momentum", None) is not None


def _check_methods_were_served(
    training: LocalTraining, methods: Sequence[Method], moved: set[str], drift: float
) -> None:
    """What no trial could show."""
    if (thawed := sorted(training.thawed & moved)) and (method := next(filter(uses_vectors, methods), None)):
        raise UserError(
            f"{thawed[0]} was frozen when the run began and has now trained, so {type(method).__name__} would miss it. "
            "Let it require gradients before fit, and freeze it in a hook."
        )
    if drift and not any(record.steps for record in training.progress.optimisers):
        waiting = [type(method).__name__ for method in methods if uses(method, "adjust_gradients")]
        if waiting := waiting + ["lr_schedule"] * (training.lr_factor != 1):
            raise UserError(f"{waiting[0]} acts at an optimiser's step, and the weights changed without one.")
