"""Putting questions to sites that may be late, unreachable, restarted or wrong."""

import logging
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fl_common.errors import UserError
from fl_lightning.executors.remote import wire
from fl_lightning.executors.remote.agreement import printable
from fl_lightning.executors.remote.links import Event, Links
from fl_lightning.executors.remote.requests import (
    PROTOCOL_VERSION,
    REASONS,
    Answer,
    NotReady,
    Question,
    Refusal,
    Request,
)
from fl_lightning.executors.remote.wire import Malformed

log = logging.getLogger("fl_lightning")
GLANCE_SECONDS, REMINDER_SECONDS = 0.1, 30


class SiteFailure(UserError):
    """A site has refused a request, or its answer has been refused."""


@dataclass(frozen=True)
class Step:
    question: Callable[[], Question]  # made as it is sent, since a restarted site needs more of the model
    answer_type: type
    check: Callable[[Any], None] = lambda _: None  # raises Malformed or SiteFailure


@dataclass
class _Call:
    steps: list[Step]  # still to be answered; the last is the one that was asked for
    patience: float  # in seconds
    request: Request = field(init=False)
    sent: float = 0.0  # when it last went out


class Caller:
    def __init__(self, names: Sequence[str], links: Links) -> None:
        self.names, self.links, self.session = list(names), links, secrets.token_hex(16)
        self.model_versions: dict[int, int] = {}  # that the sites are known to have
        self._greetings: dict[int, list[Step]] = {client: [] for client in range(len(names))}
        self._absent: set[int] = set()  # that were missing when they were last asked
        self._requests = 0

    def greet(self, steps: Mapping[int, Step], deadline: float) -> dict[int, Any]:
        """Ask what a site must be asked again after a restart."""
        answers = dict(self.ask(steps, "before round 1", deadline))
        for client, step in steps.items():
            self._greetings[client].append(step)
        return dict(sorted(answers.items()))

    def ask(
        self, steps: Mapping[int, Step], occasion: str, deadline: float, needed: int | None = None
    ) -> Iterator[tuple[int, Any]]:
        """The answers as they come. After the deadline it ends once `needed` have come, which by default is all."""
        needed = len(steps) if needed is None else min(needed, len(steps))
        calls, answered = {client: _Call([step], deadline) for client, step in steps.items()}, 0
        for client, call in calls.items():
            self._begin_step(client, call)
        due, reminder = time.monotonic() + deadline, time.monotonic() + REMINDER_SECONDS
        while calls:
            event = self.links.next_event(GLANCE_SECONDS)
            client = self.names.index(event.line.site) if event else -1
            try:
                answer = self._take(event, client, calls.get(client)) if event else None
            except SiteFailure as failure:
                del calls[client]
                self._absent.add(client)
                message = f"{occasion[0].upper()}{occasion[1:]}, {failure}"
                if answered + len(calls) < needed:
                    raise SiteFailure(message) from None
                log.warning(message)
                continue
            if answer:
                del calls[client]
                self._absent.discard(client)
                answered += 1
                yield client, answer.content
            now = time.monotonic()
            if answered >= needed and ((now >= due and not event) or all(map(self._is_gone, calls))):
                break
            if not event:  # else an answer may be waiting to be read
                self._ask_again_if_late(calls, occasion, now)
            if now >= reminder:
                log.info(f"Waiting {occasion} for {self._listed(calls)}.")
                reminder = now + REMINDER_SECONDS
        self._absent.update(calls)

    def _ask_again_if_late(self, calls: Mapping[int, _Call], occasion: str, now: float) -> None:
        """Each time with twice the patience, so that a slow transfer gets through in the end."""
        for client, call in calls.items():
            if self.links.is_connected(name := self.names[client]) and now >= call.sent + call.patience:
                log.warning(f"{name} has not answered {occasion} within {call.patience:g} s, and is asked again.")
                call.patience *= 2
                self._send(client, call)

    def _is_gone(self, client: int) -> bool:
        """Such a site has had its deadline, and is not waited for again until it is back."""
        return client in self._absent and not self.links.is_connected(self.names[client])

    def _listed(self, calls: Mapping[int, _Call]) -> str:
        names = [self.names[client] for client in calls]
        return ", ".join(f"{name} ({'' if self.links.is_connected(name) else 'not '}connected)" for name in names)

    def _begin_step(self, client: int, call: _Call) -> None:
        self._requests += 1
        call.request = Request(PROTOCOL_VERSION, self.session, self._requests, call.steps[0].question())
        self._send(client, call)

    def _send(self, client: int, call: _Call) -> None:
        if self.links.is_connected(self.names[client]):
            self.links.send(self.names[client], wire.encoded(call.request))
            call.sent = time.monotonic()

    def _take(self, event: Event, client: int, call: _Call | None) -> Answer | None:
        """Returns the answer that ends the call, if this is it."""
        name = self.names[client]
        if event.kind == "connected":
            others = [other for other in self.names if not self.links.is_connected(other)]
            log.info(f"{name} is connected." + (f" Not connected: {', '.join(others)}." if others else ""))
            if call:
                self._send(client, call)
        elif event.kind == "lost":
            if call:
                log.warning(f"The link to {name} is lost. It is asked again when it is back.")
        elif call and event.kind == "too large":
            raise SiteFailure(
                f"{name}'s answer is refused: it is above --max-message-mb {self.links.max_message_mb:g}."
            )
        elif call:
            try:
                return self._take_answer(wire.decoded(event.content, Answer), client, call)
            except Malformed as error:
                raise SiteFailure(f"{name}'s answer is refused: {error}.") from None
        return None

    def _take_answer(self, answer: Answer, client: int, call: _Call) -> Answer | None:
        name, content = self.names[client], answer.content
        if answer.number not in (call.request.number, None):
            return None  # to an earlier request
        if isinstance(content, Refusal):
            which = f" in {', '.join(map(printable, content.names[:20]))}" if content.names else ""
            raise SiteFailure(f"{name} refuses: {REASONS[content.reason]}{which}. The output at that site says more.")
        if isinstance(content, NotReady):
            log.info(f"{name} has been restarted, and rejoins.")
            self.model_versions.pop(client, None)
            call.steps = [*self._greetings[client], call.steps[-1]]
        else:
            step = call.steps.pop(0)
            if not isinstance(content, step.answer_type):
                raise Malformed("it answers another question")
            step.check(content)
        if not call.steps:
            return answer
        self._begin_step(client, call)
        return None
