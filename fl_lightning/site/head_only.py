"""Running the module on features that were computed once, in place of its inputs."""

from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from fl_common.isolation import evaluating, own_randomness, random_state
from fl_common.probe import watching
from fl_common.steps import are_labels, copy_of, step_loss, targets_of
from fl_lightning.core.working_model import WorkingModel, bypass


def trains_only_the_head(working: WorkingModel) -> bool:
    """And on data that is the same on every read."""
    tensors = working.tensors
    if not tensors.frozen or len(tensors.weights.tensors) > 2 or tensors.local:
        return False
    is_repeatable = all(info.is_repeatable and info.loader_batches is None for info in working.plan.clients)
    if not is_repeatable or working.probe.head_name is None:
        return False
    return set(tensors.weights.tensors) == set(working.probe.head.parameters())


@torch.no_grad()
def layers_to_bypass(working: WorkingModel, example: Any, *, training: bool) -> list[str]:
    """The layers that lead from the inputs to the logits, if a step that skips them gives the same loss, and nothing
    before the head is random or adapts."""
    module, probe, start = working.module, working.probe, working.start
    if working.transfer_hooks or not (probe.uses_forward and probe.head_name and are_labels(targets_of(example))):
        return []
    if not probe.features_stand_alone(example):  # they are computed in other batches, across clients
        return []
    example = copy_of(example)
    calls: list[tuple[str, Any, Any]] = []
    with ExitStack() as stack, suppress(Exception):  # a step that looks at its images fails without them
        stack.callback(working.reset, working.ready)
        stack.enter_context(own_randomness(0, working.device))
        with evaluating(module):
            features = probe.features(example)
        if not training:
            stack.enter_context(evaluating(module))
        with ExitStack() as watches:
            for name, layer in module.named_modules():
                watches.enter_context(layer.register_forward_hook(partial(_note_call, calls, name)))
            seen, before = watches.enter_context(watching(probe.head)), random_state(working.device)
            loss = step_loss(module, example)
        adapts = start.differing(working.tensors.frozen) or not torch.equal(
            working.tensors.read_statistics(), start.statistics
        )
        if loss is None or adapts or before != random_state(working.device) or not torch.equal(seen.features, features):
            return []
        layers = [name for name, inputs, output in calls if inputs is example[0] and output is seen.logits]
        layers = [name for name in layers if name != probe.head_name]
        bypass(module, layers, probe.head)
        if step_loss(module, [features, example[1]]) == loss:
            return layers
    return []


def _note_call(calls: list[tuple[str, Any, Any]], name: str, _: Any, inputs: tuple[Any, ...], output: Any) -> None:
    calls.append((name, inputs[0] if inputs else None, output))
