"""A client's own model: making it, scoring it on the client's held-out data, and writing it down."""

from collections.abc import Mapping, Sequence
from functools import partial

from fl_common.isolation import patched
from fl_lightning.core.executor import Evaluation
from fl_lightning.core.logged import Logged
from fl_lightning.core.messages import Upload
from fl_lightning.core.method import Method, uses
from fl_lightning.core.progress import Progress
from fl_lightning.core.stacking import check_result
from fl_lightning.core.working_model import WorkingModel
from fl_lightning.data.shard import Shard
from fl_lightning.site.client_module import ClientModule
from fl_lightning.site.evaluation import completed, score_batches
from fl_lightning.site.log_book import ClientLogger, LogBook
from fl_lightning.site.own_evaluation import Task, run_own_steps, stages_of
from fl_lightning.site.state_files import EXPORTED, States


def is_personal(working: WorkingModel, methods: Sequence[Method]) -> bool:
    return bool(working.tensors.local) or any(uses(method, "personalise") for method in methods)


def personalise(client: ClientModule, methods: Sequence[Method]) -> None:
    """From now on, putting the module back gives the client's own model."""
    if personalising := [method for method in methods if uses(method, "personalise")]:
        working = client.working
        client.begin("personalise")
        for method in personalising:
            view = client.view(method, Progress(), client.states, train=client.train_auxiliary)
            check_result(method, "personalise", method.personalise(view), [working.module])  # type: ignore[func-returns-value]
        working.start.own = working.start.snapshot(working.tensors.names)


def score(client: ClientModule, held_out: Mapping[str, Shard]) -> Upload:
    prepared, working, job, module = client.prepared, client.working, client.job, client.working.module
    upload, stages, head = Upload(job.client), stages_of(module), working.predicting_head

    def adapt() -> None:
        if head:
            head.attach(module)

    for split, shard in held_out.items():
        own = Evaluation()
        if stages:
            working.reset(working.ready)
            adapt()
            task, book = Task.of(stages, shard, split), LogBook()
            with patched(prepared.trainer, logger=ClientLogger(book)):
                own = run_own_steps(prepared, task, job.round, {})
            own.metrics = {task.column(name): entry.value for name, entry in book.logged().items()} | own.metrics
            upload.notices += book.notices
        batches = partial(score_batches, working, shard, working.inference_batch_size, 0, 1, adapt)
        own = completed(own, working, split, batches)
        upload.logged |= {name: Logged(value) for name, value in own.metrics.items()}
        upload.notices += own.notices
    return upload


def exported(working: WorkingModel) -> States:
    """As `state_dict` has them, which for a trimmed layer is not as the layer holds them."""
    working.reset(working.ready)
    state = working.module.state_dict()
    own = {name: state.get(name, value) for name, value in working.start.own.items()}
    return {EXPORTED: own}
