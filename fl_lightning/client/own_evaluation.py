"""A module's own `validation_step` or `test_step` with its hooks, run by Lightning's Trainer over the whole set."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from fl_callbacks._helpers.isolation import derive_seed, patched, seed_all
from fl_callbacks._helpers.lightning_internals import trainer_of
from fl_callbacks._helpers.steps import loss_of
from fl_lightning.client.evaluation import BatchScore, hits_of, summarise
from fl_lightning.client.solo_trainer import (
    lightning_of,
    lightnings_log,
    loader_of,
    refusals_as_user_errors,
    solo_trainer,
)
from fl_lightning.client.trainer_loop import skipping
from fl_lightning.core.executor import Evaluation
from fl_lightning.core.shard import Shard
from fl_lightning.core.working_model import WorkingModel

LOSS_NAMES = ("loss", *(f"{stage}{mark}loss" for stage in ("val", "valid", "validation", "test") for mark in "_/"))


def run_own_steps(
    working: WorkingModel, stage: str, test: Shard, round_number: int, hooks_done: Sequence[str]
) -> Evaluation:
    """`stage` is "validation" or "test". What the hooks keep on the module, such as a best value, stays there for the
    next evaluation, as in one long fit; its tensors are put back."""
    module, source, size = working.module, working.probe.logit_source, working.inference_batch_size
    trainer = solo_trainer(module, working.device, {}, precision=working.plan.precision)
    trainer.logger, trainer.shown_round = trainer_of(module).logger, round_number
    own_step, scores = getattr(trainer.strategy, f"{stage}_step"), list[BatchScore]()

    def watched_step(batch: Any, *arguments: Any) -> Any:
        with ExitStack() as stack:
            sighting = source and stack.enter_context(source.watching(module, batch))
            output = own_step(batch, *arguments)
        loss, index = loss_of(output), len(scores)
        hits = hits_of(sighting.prediction()) if sighting else None
        scores.append(
            BatchScore(index, min(size, len(test) - index * size), loss if loss is None else float(loss), hits)
        )
        return output

    setattr(trainer.strategy, f"{stage}_step", watched_step)
    seed_all(derive_seed(working.plan.seed, "evaluation"), working.device)
    with ExitStack() as stack:
        stack.callback(working.start.restore)
        stack.callback(setattr, module, "trainer", trainer_of(module))
        stack.enter_context(refusals_as_user_errors())
        # Validation belongs to the fit, whose `setup` has run.
        stack.enter_context(skipping(module, [*hooks_done, *["setup", "teardown"] * (stage == "validation")]))
        for layer in filter(lightning_of, module.modules()):
            stack.enter_context(patched(layer, log=partial(lightnings_log, layer)))
        run = trainer.validate if stage == "validation" else trainer.test
        run(module, loader_of(test, size, working.batch_device), verbose=False)
    return _with_logged(summarise(scores), trainer.callback_metrics)


def _with_logged(evaluation: Evaluation, logged: dict[str, Tensor]) -> Evaluation:
    figures = {name if "/" in name else f"test/{name}": float(value) for name, value in logged.items()}
    evaluation.figures = figures | evaluation.figures
    if name := next((name for name in LOSS_NAMES if name in logged), None):
        evaluation.figures["test/loss"] = float(logged[name])
    return evaluation
