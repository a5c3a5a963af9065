"""A site's side of the link: it reads each request, answers it or refuses it, and logs what leaves."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule

from fl_common.errors import UserError, check_choice
from fl_common.isolation import do_nothing
from fl_lightning.executors.local.hardware import Hardware
from fl_lightning.executors.local.launch import launched
from fl_lightning.executors.remote import disclosure, wire
from fl_lightning.executors.remote.agreement import Agreement
from fl_lightning.executors.remote.checks import require
from fl_lightning.executors.remote.masking_keys import Identity
from fl_lightning.executors.remote.requests import (
    PROTOCOL_VERSION,
    Answer,
    Describe,
    Finish,
    Introduce,
    NotReady,
    Refusal,
    Refused,
    Request,
)
from fl_lightning.executors.remote.site_work import SiteWork
from fl_lightning.executors.remote.wire import MAX_MESSAGE_MB, Link, Malformed
from fl_lightning.site import preparation
from fl_lightning.site.choice import check_module
from fl_lightning.site.solo_trainer import without_lightnings_advice

log = logging.getLogger("fl_lightning")


def serve_site(
    connect: Callable[[], Link],
    name: str,
    module: LightningModule,
    data: Any,
    agreement: Agreement,
    folder: Path,
    *,
    inputs: Mapping[str, Any] | None = None,
    identity: Identity | None = None,
    min_samples: int = disclosure.MIN_SAMPLES,
    max_message_mb: float = MAX_MESSAGE_MB,
    accelerator: str = "auto",
) -> None:
    """Be the site `name` in the experiment that `agreement` describes, until the coordinator has finished it.

    `connect` is called once the site has shown what will leave it, and again whenever its link has broken. `inputs`
    tells a coordinator that asks what the model takes. Secure aggregation needs an `identity`. The site's states and
    its log stay in `folder`.
    """
    check_module(module)
    check_choice("site", name, agreement.settings.names)
    with ExitStack() as stack:
        hardware = Hardware.choose(accelerator, 1, 1, 1, agreement.settings.precision, "auto")
        team = stack.enter_context(launched(hardware, do_nothing))
        stack.enter_context(without_lightnings_advice())
        stack.enter_context(preparation.borrowed(module))
        work = SiteWork(name, module, data, agreement, folder, inputs or {}, team.device, identity)
        disclosure.check_enough_samples(work.data, min_samples)
        log.info(disclosure.what_will_leave(agreement, work.plan_so_far(), work.data, inputs or {}, folder))
        folder.mkdir(parents=True, exist_ok=True)
        desk = _Desk(work, folder, max_message_mb)
        while not desk.is_closed:
            desk.serve(connect())
    if desk.disagreement:
        raise UserError(
            f"{name} does not take part, since its experiment differs from the coordinator's: {desk.disagreement}."
        )
    log.info("The run has finished.")


class _Desk:
    def __init__(self, work: SiteWork, folder: Path, max_message_mb: float) -> None:
        self._work, self._folder, self._max_message_mb = work, folder, max_message_mb
        self.is_closed, self.disagreement = False, ""
        self._session, self._number = "", 0  # of the last request of a coordinator with the same experiment
        self._last: tuple[bytes, dict[str, Any]] = b"", {}  # the answer to it, and its entry in the log

    def serve(self, link: Link) -> None:
        """Until the link breaks."""
        while not self.is_closed and link.readable:
            try:
                content = link.recv_bytes(int(self._max_message_mb * 1e6))
            except (EOFError, OSError):
                if link.readable:
                    return
                log.warning(f"A request is refused: it is above --max-message-mb {self._max_message_mb:g}.")
                answer, entry = _packed(None, Refusal("too large"))
            else:
                answer, entry = self._answer_to(content)
            disclosure.write_to_log(self._folder, entry)
            with suppress(OSError):  # the coordinator will ask again
                link.send_bytes(answer)

    def _answer_to(self, content: bytes) -> tuple[bytes, dict[str, Any]]:
        try:
            request = wire.decoded(content, Request)
            require(request.version == PROTOCOL_VERSION, "it comes from another release of fl-lightning")
        except Malformed as error:
            log.warning(f"A request is refused: {error}.")
            return _packed(None, Refusal("malformed"))
        if isinstance(request.question, Finish):
            self.is_closed = True
            return _packed(request, None)
        if request.session == self._session and request.number == self._number:
            return self._last
        if request.session == self._session and request.number < self._number:
            return _packed(request, NotReady())  # it was held up on its way, and nobody waits for it any more
        if request.session != self._session and not isinstance(request.question, Introduce | Describe):
            return _packed(request, NotReady())
        self._last = b"", {}
        self._last = self._work_on(request)
        if isinstance(request.question, Describe) or request.session == self._session:
            self._session, self._number = request.session, request.number
        else:
            self._session = ""
        return self._last

    def _work_on(self, request: Request) -> tuple[bytes, dict[str, Any]]:
        try:
            return _packed(request, self._work.answer(request.question))
        except Refused as refused:
            if refused.refusal.reason == "differs":
                self.is_closed, self.disagreement = True, str(refused)
            else:
                log.warning(f"A request is refused: {refused}.")
            return _packed(request, refused.refusal)
        except Malformed as error:
            log.warning(f"A request is refused: {error}.")
            return _packed(request, Refusal("malformed"))
        except Exception as error:
            log.error(
                f"A job has failed, and the coordinator is not told the reason: {error}",
                exc_info=not isinstance(error, UserError),
            )
            return _packed(request, Refusal("failed"))


def _packed(request: Request | None, content: Any) -> tuple[bytes, dict[str, Any]]:
    answer = Answer(request.number if request else None, content)
    packed = wire.encoded(answer)
    return packed, disclosure.log_entry(request, answer, packed)
