"""Rank 0's steps before round 1: the workers' preparation, and the checks that all ranks and the checkpoint agree."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fl_common.errors import UserError
from fl_common.isolation import do_nothing
from fl_common.plain_values import differences
from fl_lightning.executors.local import spawning
from fl_lightning.executors.local.worker import Worker
from fl_lightning.run import identity
from fl_lightning.run.frozen_base import changes_in_base
from fl_lightning.run.inputs import Inputs
from fl_lightning.run.migration import IS_READ_DIFFERENTLY
from fl_lightning.run.options import Options
from fl_lightning.site.evaluation import score_batches
from fl_lightning.site.site_setup import names_that_differ

log = logging.getLogger("fl_lightning")
CAPTURED = "whether the step is captured"
REMOTE = "whether the sites are remote"


class RunWorker(Worker):
    """A worker that knows which run it believes itself to be part of."""

    compared_settings: Mapping[str, Any]

    def identity(self) -> dict[str, Any]:
        own = identity.identity_of(self.module, self.clients, self.server_sets, self.compared_settings)
        return own | {"rounds": self.plan.rounds}

    def optimiser(self) -> dict[str, Any]:
        return {"the optimiser": self.host.prepared.optimiser}

    def trial_loss(self) -> dict[str, Any]:
        """A worker that is a new process has imported the module's code anew, without what was changed in it since."""
        largest = self.example_data[0]
        with self.working.lent():
            (score,) = score_batches(self.working, largest.part(slice(8)), 8, 0, 1, do_nothing)
        return {"the loss of a trial step": repr(score.loss)}

    def is_new_process(self) -> bool:
        return spawning.own_place() is not None


def prepare_workers(worker: RunWorker, inputs: Inputs) -> dict[str, Any]:
    """Returns the run's identity."""
    run = worker.team.run
    run(worker, Worker.prepare_data)
    if inputs.remote:
        inputs.remote.prepare(worker, inputs.asked)
        own = worker.identity() | worker.optimiser() | {REMOTE: True}
        del own["rounds"]
        return own
    run(worker, Worker.set_up)
    agreed = _agreed(run(worker, RunWorker.identity))
    if worker.world_size > 1:
        first, *others = run(worker, Worker.hash_frozen)
        run(worker, Worker.take_initial_values, {name for name in first if all(o[name] == first[name] for o in others)})
    run(worker, Worker.prepare)
    if worker.setup.unbuilt:
        hashes = [own for of_rank in run(worker, Worker.hash_setups) for own in of_rank]
        run(worker, Worker.take_site_tensors, names_that_differ(hashes, worker.plan))
    if any(run(worker, RunWorker.is_new_process)):
        _agreed(run(worker, RunWorker.trial_loss))
    del agreed["rounds"]  # a resumed run may have more
    return agreed | _agreed(run(worker, RunWorker.optimiser))


def capture_step(worker: RunWorker, saved: Mapping[str, Any] | None) -> bool:
    """Whether all ranks have captured the training step. Rounding differs, so a resumed run does as it did."""
    run, began = worker.team.run, time.perf_counter()
    if saved and not saved["identity"].get(CAPTURED):
        log.info("The training step runs eagerly, as it did before.")
        return False
    log.info("Capturing the training step. Unless torch has it cached, that may take a minute or more.")
    reason = next(filter(None, run(worker, Worker.capture_step)), None)
    if reason is None:
        log.info(f"The training step is captured, and agrees with the eager one ({time.perf_counter() - began:.0f} s).")
    elif saved:
        raise UserError(
            "Cannot resume: the saved run had a captured training step, but here the step cannot be captured, since "
            f"{reason}."
        )
    else:
        run(worker, Worker.drop_captured_step)
        log.warning(f"The training step runs eagerly, since {reason}.")
    return reason is None


def _agreed(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    for rank, other in enumerate(ranks):
        if changed := differences(ranks[0], other):
            raise UserError(
                f"Rank 0 and rank {rank} differ in {changed}. "
                "Every rank needs the same settings, code and data; seed whatever builds them."
            )
    return ranks[0]


def check_resumable(
    saved: Mapping[str, Any], options: Options, worker: Worker, out: Path | None, allow_changes: bool
) -> None:
    cure = "Resume with the saved settings, or choose another --out."
    plan, before, now = worker.plan, saved["identity"], options.identity
    contents = {*options.fingerprints, "the clients' data", "the test data", "the validation data"}
    contents.add("the clients' held-out data")
    # A run may have stopped to ask for local_state. If it has trained without an answer, it has reset.
    if not saved["round"] or (before["local_state"] == "keep") == (plan.local_state == "keep"):
        before = {name: value for name, value in before.items() if name != "local_state"}
    if (REMOTE in before) != (REMOTE in now):
        if REMOTE in before:
            raise UserError(
                f"Cannot resume {out} as a simulation, since the clients' states are at its sites. Resume it with "
                "`fl-lightning deploy`."
            )
        raise UserError(f"Cannot resume {out} with real sites, since it is a simulation. Choose another --out.")
    if ("clock.deadline" in before) != ("clock.deadline" in now):
        raise UserError(f"Cannot resume {out}: only one of the saved run and this one has a clock. {cure}")
    if changed := differences({name: before[name] for name in before if name not in contents}, now):
        raise UserError(f"Cannot resume {out}: the saved run differs from this one in {changed}. {cure}")
    changes = [name for name in before if name in contents and now.get(name) != before[name]]
    if frozen := changes_in_base(worker.module, saved["base"]):
        changes.append(f"the frozen base ({frozen[0]}; load it from the same file, or seed what builds it)")
    if saved.get(IS_READ_DIFFERENTLY):
        changes.append(
            "how the data is read (an earlier release saved this run, so its random draws and client sizes will "
            "differ, and its data cannot be checked for changes)"
        )
    if changed := " and ".join(changes):
        # The rounds after the checkpoint would be released again, with the same noise.
        if private := plan.publication.private_method:
            raise UserError(f"Cannot resume {out}: there are changes in {changed}, which {private} does not allow.")
        if not allow_changes:
            raise UserError(
                f"Cannot resume {out}: there are changes in {changed}. Undo them, choose another --out, "
                "or go on all the same with --allow-changes (allow_changes=True)."
            )
        log.warning(f"Going on after round {saved['round']} with changes in {changed}.")
    if saved["round"] > plan.rounds:
        raise UserError(
            f"Cannot resume {out}: it has finished {saved['round']} rounds, more than rounds={plan.rounds}."
        )
    for number, factor in enumerate(saved["factors"], 1):
        if options.lr_factor(number) != factor:
            raise UserError(f"Cannot resume {out}: lr_schedule now gives another rate for round {number}. {cure}")
