"""Scoring a model with its training step, in fixed batches, so that the number of ranks changes nothing."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fl_common.isolation import derive_seed, evaluating, seed_all
from fl_common.logits import Prediction, count_hits
from fl_common.steps import copy_of, stages_of, step_loss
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
    """This rank's batches. A step may change the module, so it is restored before each, and then `adapt` runs."""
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


def by_loader(scores: Sequence[Sequence[BatchScore]], split: str) -> Evaluation:
    """From each loader's scores. Several are kept apart, under the names that Lightning gives them."""
    if len(scores) == 1:
        return summarise(scores[0], split)
    evaluation = Evaluation()
    for index, own in enumerate(scores):
        for name, value in summarise(own, split).metrics.items():
            column = f"{name}/dataloader_idx_{index}"
            evaluation.metrics[column], evaluation.weights[column] = value, sum(score.samples for score in own)
    return evaluation


def missing_metrics(evaluation: Evaluation, working: WorkingModel, split: str) -> list[str]:
    """Why a metric that the user may expect is not there."""
    probe, module, notices = working.probe, working.module, []
    names = {name.partition("/dataloader_idx_")[0] for name in evaluation.metrics}
    if names - {f"{split}/loss", f"{split}/accuracy"}:
        return []  # the module logs the metrics that its user wants
    if f"{split}/loss" not in names:
        if stages_of(module):
            cause = "the evaluation step gives none. Return one from it, or log `loss` there"
        else:
            failure = "" if probe.step_runs else f" (its training_step fails there: {probe.failure})"
            cause = (
                f"{type(module).__name__} gives no single loss in eval mode{failure}. Return one from validation_step"
            )
        notices.append(f"There is no {split}/loss: {cause}.")
    if f"{split}/accuracy" not in names:
        notices.append(
            f"There is no {split}/accuracy, since the module's logits could not be found. Log `accuracy` in "
            "validation_step."
        )
    return notices
