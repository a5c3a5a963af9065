"""One client's visit: load, train, upload. And its answer to a survey."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from fl_common.errors import UserError
from fl_common.isolation import derive_seed, seed_all
from fl_common.torch_internals import norm_of_all
from fl_lightning.core import privacy_rules
from fl_lightning.core.failures import ClientError
from fl_lightning.core.messages import Change, Job, Reply, Upload, size_of
from fl_lightning.core.method import Method, update_size, uses, uses_vectors
from fl_lightning.core.progress import Progress
from fl_lightning.core.stacking import check_result
from fl_lightning.data.shard import Shard
from fl_lightning.site.lean_loop import TrainerNeeded
from fl_lightning.site.local_training import LocalTraining
from fl_lightning.site.preparation import Prepared
from fl_lightning.site.turn import LOCAL, States, Turn


@contextmanager
def blaming(job: Job, name: str) -> Iterator[None]:
    where = f"in round {job.round}" if job.round else "before round 1"
    try:
        yield
    except UserError as error:
        raise UserError(f"Client {name} failed {where}: {error}") from error
    except Exception as error:
        raise ClientError(f"Client {name} failed {where}: {type(error).__name__}: {error}") from error


@dataclass
class Outcome:
    upload: Upload
    states: States | None  # for the client to keep; None if they are as they were


def in_either_loop(prepared: Prepared, work: Callable[[bool], Outcome]) -> Outcome:
    """Work that the lean loop cannot finish starts again. `work` takes whether to use that loop."""
    if prepared.why_not_plain:
        return work(False)
    try:
        return work(True)
    except TrainerNeeded as need:
        outcome = work(False)
        outcome.upload.notices.append(
            f"The module asks for trainer.{need}; visits where it does use Lightning's Trainer."
        )
        return outcome


def train_client(turn: Turn, methods: Sequence[Method]) -> Outcome:
    working, states = turn.working, turn.states
    turn.begin("train")
    clients = turn.train(training := turn.training(), methods, states)
    upload = _measured(turn.job, training, methods)
    if not upload.accepted:
        return Outcome(upload, None)
    with torch.no_grad():
        upload.replies = {method.name: method.reply(clients[method.name]) or Reply() for method in methods}
        for method in reversed(methods):
            check_result(method, "transform_upload", method.transform_upload(clients[method.name], upload), [upload])  # type: ignore[func-returns-value]
    if any(uses(method, "update_size") for method in methods):
        for reply in upload.replies.values():
            reply.from_model = ()  # the server cannot read them off a compressed update
    privacy_rules.check_client_states(working.plan, methods, states)
    if working.tensors.local:
        states[LOCAL] = working.start.snapshot(working.tensors.local)
    return Outcome(upload, states)


@torch.no_grad()
def survey_client(turn: Turn, method: Method, features: Shard | None) -> Outcome:
    job, working, states = turn.job, turn.working, turn.states
    seed_all(derive_seed(working.plan.seed, job.round, job.client, "survey"), working.device)
    working.reset(working.ready)
    had_state = bool(states.get(method.name))
    reply = method.survey(turn.view(method, Progress(), states, embedded=features))
    check_result(method, "survey", reply)
    return Outcome(
        Upload(job.client, replies={method.name: reply}), states if had_state or states[method.name] else None
    )


@torch.no_grad()
def _measured(job: Job, training: LocalTraining, methods: Sequence[Method]) -> Upload:
    """The upload as local training leaves it, before the methods add to it."""
    working = training.working
    tensors, start = working.tensors, working.start
    tensors.check_structure()
    for parameter, before, part in zip(tensors.weights.tensors, start.weight_views, working.update_views, strict=True):
        torch.sub(parameter, before, out=part)
    statistics = tensors.read_statistics()
    moved = start.differing(tensors.frozen)
    change = Change(
        working.update,
        # A constant infinity, as in a mask, is no change; one that an observer starts from counts as zero.
        torch.where(statistics == start.statistics, 0, statistics - start.statistics.nan_to_num(0, 0, 0)),
        {name: tensors[name].double() - start.others[name].double() for name in moved},
    )
    loss, drift = training.mean_loss(), float(working.update.norm())
    size = update_size(methods, working.update) + size_of({n: tensors[n] for n in (*tensors.statistic_names, *moved)})
    local = norm_of_all([tensors[name] for name in tensors.local if start.requires_grad.get(name)])
    if not math.isfinite(drift + (loss or 0.0) + float(local)):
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
