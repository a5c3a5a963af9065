"""A client: its data, its state, and the jobs that it does with them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lightning.fabric.utilities import move_data_to_device

from fl_common.errors import UserError
from fl_common.isolation import diverting_wandb
from fl_lightning.core.failures import ClientError
from fl_lightning.core.messages import Job, Upload
from fl_lightning.core.method import Method
from fl_lightning.data.client_data import SiteData
from fl_lightning.site import own_model
from fl_lightning.site.client_module import ClientModule
from fl_lightning.site.features import Features
from fl_lightning.site.lean_loop import TrainerNeeded
from fl_lightning.site.preparation import Prepared
from fl_lightning.site.state_files import StateFiles, States, version_after
from fl_lightning.site.uploading import answer_survey, train_and_upload


@dataclass(frozen=True)
class Host:
    """What the sites of one process share."""

    prepared: Prepared  # the module, which must be lent out while a site works
    methods: Sequence[Method]
    features: Features
    files: StateFiles


class Site:
    def __init__(self, data: SiteData, host: Host) -> None:
        self.data, self.host = data, host

    def handle(self, job: Job) -> Upload:
        """Do the job, and write down the state that it leaves, if that is a new one."""
        with _blaming(job, self.data.name), _gathering_notices() as notices:
            upload, states = self._in_either_loop(job)
            if upload.accepted and states is not None:
                upload.has_state = any(states.values())
                if upload.has_state:
                    self.host.files.save(job.client, version_after(job.id), states)
        upload.notices = list(dict.fromkeys([*upload.notices, *notices]))
        return upload

    def _in_either_loop(self, job: Job) -> tuple[Upload, States | None]:
        """A job that the lean loop cannot finish starts again."""
        if self.host.prepared.why_not_plain:
            return self._do(job, lean=False)
        try:
            return self._do(job, lean=True)
        except TrainerNeeded as need:
            upload, states = self._do(job, lean=False)
            upload.notices.append(f"The module asks for trainer.{need}; where it does, Lightning's Trainer runs it.")
            return upload, states

    def _do(self, job: Job, *, lean: bool) -> tuple[Upload, States | None]:
        """Returns the upload, and the client's new states, or None if they are as they were."""
        host, working = self.host, self.host.prepared.working
        states = move_data_to_device(host.files.load(job.client, job.state), working.device)
        trains_on_features = working.trains_head_only and job.kind != "survey"
        train = host.features.of(self.data.train) if trains_on_features else self.data.train
        client = ClientModule(host.prepared, job, train, states, lean=lean)
        match job.kind:
            case "train":
                return train_and_upload(client, host.methods)
            case "survey":
                (method,) = (method for method in host.methods if method.name in job.messages)
                return answer_survey(client, method, host.features.of(train) if job.embedded else None)
            case "evaluate":
                own_model.personalise(client, host.methods)
                return own_model.score(client, self.data.held_out), None
            case "export":
                own_model.personalise(client, host.methods)
                return Upload(job.client), own_model.exported(working)


@contextmanager
def _blaming(job: Job, name: str) -> Iterator[None]:
    where = f"in round {job.round}" if job.round else "before round 1"
    try:
        yield
    except UserError as error:
        raise UserError(f"Client {name} failed {where}: {error}") from error
    except Exception as error:
        raise ClientError(f"Client {name} failed {where}: {type(error).__name__}: {error}") from error


@contextmanager
def _gathering_notices() -> Iterator[list[str]]:
    notices: list[str] = []

    def drop(*_: Any, **__: Any) -> None:
        """It would reach the run's record from rank 0's clients alone, and whether or not the run is private."""
        notices.append("What clients give to wandb.log is dropped. Numbers go through self.log.")

    with diverting_wandb(drop):
        yield notices
