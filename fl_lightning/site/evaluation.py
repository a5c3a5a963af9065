"""Scoring a model with its training step, in fixed batches, so that the number of ranks changes nothing."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fl_common.isolation import derive_seed, evaluating, seed_all
from fl_common.logits import Prediction, count_hits
from fl_common.steps import copy_of, step_loss
from fl_lightning.core.executor import Evaluation
from fl_lightning.core.logged import weighted_mean
from fl_lightning.core.working_model import WorkingModel
from fl_lightning.data.shard import Shard


@dataclass
class BatchScore:
    index: int
    samples: int
    loss: float | None = None
    hits: np.ndarray | None = None  # right and all, for each class


def hits_of(prediction: Prediction | None) -> np.ndarray | None:
    return None if prediction is None else count_hits(prediction).numpy()


def score_batches(
    working: WorkingModel, shard: Shard, size: int, rank: int, ranks: int, adapt: Callable[[], Any]
) -> list[BatchScore]:
    """This rank's batches. A step may change the module, so it is put back before each, and then `adapt` runs."""
    scores = []
    for index, part in list(enumerate(shard.evaluation_batches(size)))[rank::ranks]:
        working.reset(working.ready)
        adapt()
        seed_all(derive_seed(working.plan.seed, "evaluation", index), working.device)
        batch = working.read(part, slice(None))
        with evaluating(working.module), working.autocast():
            scores.append(BatchScore(index, len(part), *_score(working, batch)))
    return scores


def _score(working: WorkingModel, batch: Any) -> tuple[float | None, np.ndarray | None]:
    module, probe = working.module, working.probe
    source, loss, prediction = probe.logit_source, None, None
    if source and not source.in_training_step and source.layer == "" and probe.uses_forward:
        with torch.no_grad(), source.watching(module, batch) as sighting:
            module(copy_of(batch[0]))
        prediction = sighting.prediction()
    if probe.step_runs and len(module.trainer.optimizers) == 1:  # a GAN has no one loss
        watch = source.watching(module, batch) if source and source.in_training_step else nullcontext()
        with torch.set_grad_enabled(probe.step_needs_gradients), watch as in_step:
            loss = step_loss(module, batch)
        prediction = in_step.prediction() if in_step else prediction
    return None if loss is None else float(loss.detach()), hits_of(prediction)


def summarise(scores: Iterable[BatchScore], split: str) -> Evaluation:
    """A metric that any batch lacks is left out. A step that returns None has no loss to count."""
    scores = sorted(scores, key=lambda score: score.index)
    evaluation = Evaluation()
    if losses := [(score.loss, score.samples) for score in scores if score.loss is not None]:
        evaluation.metrics[f"{split}/loss"] = weighted_mean(losses)
    hits = [score.hits for score in scores if score.hits is not None]
    if hits and len(hits) == len(scores) and (counts := _added(hits))[:, 1].any():
        right, total = counts.T
        evaluation.metrics[f"{split}/accuracy"] = int(right.sum()) / int(total.sum())
        evaluation.class_accuracy = np.where(total > 0, right / np.maximum(total, 1), np.nan)
    return evaluation


def _added(hits: Sequence[np.ndarray]) -> np.ndarray:
    total = np.zeros((max(map(len, hits)), 2), dtype=np.int64)
    for part in hits:
        total[: len(part)] += part
    return total


def completed(own: Evaluation, working: WorkingModel, split: str, score: Callable[[], list[BatchScore]]) -> Evaluation:
    """What the module's own evaluation step does not show comes from its training step."""
    if f"{split}/loss" not in own.metrics or (working.probe.logit_source and f"{split}/accuracy" not in own.metrics):
        shared = summarise(score(), split)
        if own.metrics and f"{split}/loss" in shared.metrics.keys() - own.metrics.keys():
            own.notices = [*own.notices, f"The evaluation step gives no loss, so {split}/loss is training_step's."]
        own.metrics = shared.metrics | own.metrics
        own.class_accuracy = shared.class_accuracy if own.class_accuracy is None else own.class_accuracy
    own.notices = [*own.notices, *_notices_about(own, working, split)]
    return own


def _notices_about(evaluation: Evaluation, working: WorkingModel, split: str) -> list[str]:
    """Why a metric that the user may expect is missing."""
    probe, name, notices = working.probe, type(working.module).__name__, []
    if f"{split}/loss" not in evaluation.metrics:
        failure = "" if probe.step_runs else f" (its training_step fails there: {probe.failure})"
        notices.append(
            f"There is no {split}/loss: {name} gives no single loss in eval mode{failure}. "
            "Return one from validation_step."
        )
    if f"{split}/accuracy" not in evaluation.metrics:
        notices.append(
            f"There is no {split}/accuracy: {name}'s steps show no logits of plain inputs that are scored by class "
            "labels."
        )
    return notices
