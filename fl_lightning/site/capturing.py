"""Before round 1: capture the training step, and prove it against the built-in loop."""

from collections.abc import Sequence
from itertools import chain, count, islice
from typing import Any

import torch
from torch import Tensor

from fl_common.capture import LOOSE_TOLERANCE, TOLERANCE, NotCapturable, check_agreement, form_of
from fl_common.isolation import own_randomness
from fl_lightning.core.client import Client
from fl_lightning.core.method import Method, uses
from fl_lightning.core.working_model import WorkingModel
from fl_lightning.data.shard import Shard
from fl_lightning.site.captured_loop import CapturedLoop, why_not_served
from fl_lightning.site.lean_loop import TrainerNeeded, train_lean
from fl_lightning.site.local_training import LocalTraining
from fl_lightning.site.preparation import Prepared

TRIAL_STEPS, SEARCHED_BATCHES = 3, 20


class _TrialCorrection(Method):
    only_adds_to_gradients = True

    def adjust_gradients(self, client: Client) -> None:
        client.pull_to_start(0.5)
        client.add_to_gradients(torch.full_like(client.update, 1e-3))


def capture(prepared: Prepared, methods: Sequence[Method]) -> str | None:
    """Gives `prepared` its captured loop, or returns why there is none. The module must be lent out."""
    working, shard = prepared.working, prepared.trial_data
    if prepared.why_not_plain:
        return f"the module runs in Lightning's Trainer, since {prepared.why_not_plain}"
    if prepared.head_only_layers:
        return "only the head trains, on features that are computed once"
    if reason := why_not_served(methods):
        return reason
    # A personal method may train with a correction of its own.
    with_corrections = any(uses(method, "adjust_gradients") or uses(method, "personalise") for method in methods)
    trial_methods: list[Method] = [_TrialCorrection()] if with_corrections else []
    try:
        with own_randomness(0, working.device), torch.enable_grad():
            training = _trial(working, shard, [])
            examples = _two_batches_of_one_form(training)
            with training.running():
                loop = CapturedLoop(working, examples, with_corrections=with_corrections)
            eager, captured = (_outcome(working, shard, trial_methods, own) for own in (None, loop))
        is_exact = working.plan.precision == "32-true" and prepared.optimiser_settings["class"] == "SGD"
        check_agreement(eager, captured, TOLERANCE if is_exact else LOOSE_TOLERANCE)
    except NotCapturable as reason:
        return str(reason)
    except TrainerNeeded as need:
        return f"it asks for trainer.{need}"
    prepared.captured = loop
    return None


def _trial(working: WorkingModel, shard: Shard, methods: Sequence[Method]) -> LocalTraining:
    working.reset(working.fresh)
    training = LocalTraining(working, shard, working.plan.seed, local_steps=TRIAL_STEPS)
    view: dict[str, Any] = {"working": working, "shard": shard, "message": {}, "progress": training.progress}
    training.join([(method, Client(0, 0, method.name, state={}, **view)) for method in methods])
    return training


def _two_batches_of_one_form(training: LocalTraining) -> list[Any]:
    batches = chain.from_iterable(training.batches(epoch, None) for epoch in count())
    first = next(batches)
    for batch in islice(batches, SEARCHED_BATCHES):
        if form_of(batch) == form_of(first):
            return [first, batch]
    raise NotCapturable("its batches differ in shape")


def _outcome(
    working: WorkingModel, shard: Shard, methods: Sequence[Method], loop: CapturedLoop | None
) -> dict[str, Tensor]:
    with own_randomness(0, working.device):
        training = _trial(working, shard, methods)
        if loop is None:
            train_lean(training)
        elif not loop.train(training, methods):
            raise NotCapturable("its optimiser is not the same each time")
    found = {"the update": working.tensors.weights.read() - working.start.weights}
    found |= {"the loss": torch.tensor(training.mean_loss() or 0.0)}
    found |= {f"the buffer {name}": own.double().nan_to_num(0, 0, 0) for name, own in working.module.named_buffers()}
    frozen = working.start.differing(working.tensors.frozen)
    found |= {name: working.tensors[name].detach().clone() for name in frozen}
    found |= {f"the logged {name}": torch.tensor(own.value) for name, own in training.book.logged().items()}
    return {name: own.clone() for name, own in found.items()}
