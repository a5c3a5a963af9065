"""An iterator's position cannot be saved or restored, so a module that holds one is refused."""

from fl_common.errors import UserError
from fl_common.steps import stages_of
from fl_lightning.core.working_model import WorkingModel


def check_none_is_shared_by_clients(working: WorkingModel) -> None:
    if paths := working.fresh.iterators:
        raise UserError(
            f"The module's attribute {paths[0][1:]} is an iterator, so each client would continue where the previous "
            "one stopped, and the result would depend on the number of workers. Store a list instead, or create the "
            "iterator in on_train_start, which runs for each client."
        )


def check_none_is_advanced_by_scoring(working: WorkingModel) -> None:
    """Ask once a fit has begun. A module without an evaluation step is scored by its training_step."""
    has_evaluation_step = bool(stages_of(working.module))
    if (paths := working.ready.iterators) and working.plan.evaluates and not has_evaluation_step:
        raise UserError(
            f"The module's attribute {paths[0][1:]} is an iterator, and the module is scored by its training_step, so "
            "the scores would depend on the number of workers. Add a validation_step or a test_step."
        )
