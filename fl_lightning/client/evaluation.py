"""Evaluation in fixed batches, so that sharing them among ranks changes nothing."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.trainer.states import RunningStage
from lightning_utilities import apply_to_collection
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.classification import multiclass_stat_scores

from fl_callbacks._helpers.isolation import CPU, derive_seed, evaluating, seed_all
from fl_callbacks._helpers.probe import are_labels, logits_of, loss_of, overrides, run_step, targets_of, watching
from fl_lightning.client.local import WorkingModel
from fl_lightning.core.shard import Shard


@dataclass
class BatchResult:
    index: int
    samples: int
    loss: float = math.nan
    hits: np.ndarray | None = None  # correct and total, for each class
    logged: dict[str, float] = field(default_factory=dict)
    metric_states: dict[str, tuple[int, dict[str, Any]]] = field(default_factory=dict)  # by position in the module


def inference_batch_size(working: WorkingModel) -> int:
    """Smaller for large inputs, whose activations would otherwise leave the cache."""
    sizes: list[int] = [1]
    apply_to_collection(working.example, Tensor, lambda tensor: sizes.append(tensor.numel() // 2))
    return int(np.clip((1 << 24 if working.device.type == "cuda" else 1 << 19) // max(sizes), 8, 256))


def own_step(working: WorkingModel) -> str | None:
    return next((name for name in ("validation_step", "test_step") if overrides(working.module, name)), None)


def _own_batches(working: WorkingModel, shard: Shard, size: int) -> Iterator[tuple[BatchResult, Any]]:
    for index in range(working.team.rank, math.ceil(len(shard) / size), working.team.size):
        positions = np.arange(index * size, min((index + 1) * size, len(shard)))
        seed_all(derive_seed(working.plan.seed, "evaluation", index), working.device)
        yield BatchResult(index, len(positions)), shard.batch(positions, working.device)


def _score(result: BatchResult, logits: Tensor | None, labels: Tensor | None) -> bool:
    if (
        logits is None
        or labels is None
        or not are_labels(labels)
        or logits.shape[:-1] != labels.shape
        or logits.shape[-1] < 2
    ):
        return False
    result.loss = float(F.cross_entropy(logits.double(), labels.long()))
    counts = multiclass_stat_scores(logits.argmax(1), labels, logits.shape[1], None, validate_args=False)
    result.hits = counts[:, [0, 4]].cpu().numpy()
    return True


@torch.no_grad()
def evaluate_features(working: WorkingModel, features: Shard, head: Callable[[Tensor], Tensor]) -> list[BatchResult]:
    results = []
    for result, (inputs, labels) in _own_batches(working, features, 256):
        _score(result, head(inputs), labels)
        results.append(result)
    return results


@torch.no_grad()
def evaluate(working: WorkingModel, test: Shard) -> list[BatchResult]:
    """Class labels give cross-entropy and accuracy; any other target gives the loss of the module's own step."""
    step, probe, results = own_step(working), working.probe, []
    with ExitStack() as stack:
        stack.enter_context(evaluating(working.module))
        stack.enter_context(working.team.autocast())
        stack.callback(setattr, working.trainer.state, "stage", RunningStage.TRAINING)
        working.trainer.state.stage = RunningStage.VALIDATING
        for result, batch in _own_batches(working, test, inference_batch_size(working)):
            batch = working.prepared(batch)
            if step:
                _run_own_step(working, step, batch, result)
            elif not (are_labels(targets_of(batch)) and _score(result, probe.logits(batch), targets_of(batch))):
                loss = loss_of(run_step(working.module, batch))
                result.loss = math.nan if loss is None else float(loss)
            results.append(result)
    return results


def _run_own_step(working: WorkingModel, step: str, batch: Any, result: BatchResult) -> None:
    book, outputs = working.book, []
    book.clear()
    for metric in working.metrics:
        metric.reset()
    with ExitStack() as stack:
        seen = stack.enter_context(watching(working.probe.head)) if working.probe.head_name is not None else None
        stack.enter_context(
            working.module.register_forward_hook(lambda _, __, output: outputs.append(logits_of(output)))
        )
        loss = loss_of(run_step(working.module, batch, step, result.index))
    result.logged = book.means()
    for name, metric in book.metrics.items():
        position = next(index for index, own in enumerate(working.metrics) if own is metric)
        result.metric_states[name] = position, move_data_to_device(metric._copy_state_dict(), CPU)
    if not _score(result, outputs[0] if len(outputs) == 1 else seen.logits if seen else None, targets_of(batch)):
        loss = loss_of(run_step(working.module, batch)) if loss is None else loss
        result.loss = math.nan if loss is None else float(loss)


def summarise(results: Sequence[BatchResult], metrics: Sequence[Metric]) -> tuple[dict[str, float], np.ndarray | None]:
    """The test figures, and the accuracy on each class."""
    results = sorted(results, key=lambda result: result.index)
    logged = defaultdict(list)
    for result in results:
        for name, value in result.logged.items():
            logged[name].append((value, result.samples))
    figures = {name: weighted_mean(entries) for name, entries in logged.items()}
    for name, (position, _) in results[0].metric_states.items():
        # A metric whose states cannot be merged keeps the mean over batches.
        with suppress(RuntimeError, TypeError, KeyError):
            figures[name] = _merged(metrics[position], [result.metric_states[name][1] for result in results])
    figures["test/loss"] = weighted_mean([(result.loss, result.samples) for result in results])
    if not (hits := [result.hits for result in results if result.hits is not None]):
        return figures, None
    correct, total = np.sum(hits, 0).T
    figures["test/accuracy"] = int(correct.sum()) / int(total.sum())
    return figures, np.where(total > 0, correct / np.maximum(total, 1), np.nan)


def _merged(template: Metric, states: Sequence[dict[str, Any]]) -> float:
    metric = template.clone().cpu()
    metric.__dict__.update(states[0], _computed=None, _update_count=1)
    for state in states[1:]:
        metric._update_count += 1
        metric.merge_state(state)
    return float(metric.compute())


def weighted_mean(entries: Sequence[tuple[float, float]]) -> float:
    return sum(value * weight for value, weight in entries) / sum(weight for _, weight in entries)
