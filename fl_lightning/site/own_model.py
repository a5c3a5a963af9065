"""A client's own model: making it, scoring it on the client's held-out data, and writing it down."""

from collections.abc import Sequence
from functools import partial

from fl_common.isolation import patched
from fl_lightning.core.executor import Evaluation, FeatureHead
from fl_lightning.core.logged import Logged
from fl_lightning.core.messages import Job, Upload
from fl_lightning.core.method import Method, uses
from fl_lightning.core.progress import Progress
from fl_lightning.core.stacking import check_result
from fl_lightning.core.working_model import WorkingModel
from fl_lightning.site.evaluation import completed, score_batches
from fl_lightning.site.log_book import ClientLogger, LogBook
from fl_lightning.site.own_evaluation import Task, run_own_steps, stages_of
from fl_lightning.site.preparation import Prepared
from fl_lightning.site.turn import Turn
from fl_lightning.site.visit import Outcome

EXPORTED = "own tensors"


def is_personal(working: WorkingModel, methods: Sequence[Method]) -> bool:
    return bool(working.tensors.local) or any(uses(method, "personalise") for method in methods)


def take_on(turn: Turn, methods: Sequence[Method]) -> None:
    """From now on, putting the module back gives the client's own model."""
    if personalising := [method for method in methods if uses(method, "personalise")]:
        working = turn.working
        turn.begin("personalise")
        for method in personalising:
            client = turn.view(method, Progress(), turn.states, train=turn.extra)
            check_result(method, "personalise", method.personalise(client), [working.module])  # type: ignore[func-returns-value]
        working.start.own = working.start.snapshot(working.tensors.names)


def score(prepared: Prepared, job: Job, head: FeatureHead | None) -> Outcome:
    working, module = prepared.working, prepared.working.module
    upload, stages = Upload(job.client), stages_of(module)

    def adapt() -> None:
        if head:
            head.attach(module)

    for split, shard in working.plan.held_out[job.client].items():
        own = Evaluation({})
        if stages:
            working.reset(working.ready)
            adapt()
            task, book = Task.of(stages, shard, split), LogBook()
            with patched(prepared.trainer, logger=ClientLogger(book)):
                own = run_own_steps(prepared, task, job.round, {})
            own.figures = {task.column(name): entry.value for name, entry in book.logged().items()} | own.figures
            upload.notices += book.notices
        batches = partial(score_batches, working, shard, working.inference_batch_size, 0, 1, adapt)
        own = completed(own, working, split, batches)
        upload.logged |= {name: Logged(value) for name, value in own.figures.items()}
        upload.notices += own.notices
    return Outcome(upload, None)


def export(working: WorkingModel, job: Job) -> Outcome:
    """As `state_dict` has them, which for a trimmed layer is not as the layer holds them."""
    working.reset(working.ready)
    state = working.module.state_dict()
    own = {name: state.get(name, value) for name, value in working.start.own.items()}
    return Outcome(Upload(job.client), {EXPORTED: own})
