"""Rank 0's commands, and the loop in which the other ranks follow them."""

import traceback
from dataclasses import dataclass
from typing import Any

from fl_callbacks._helpers.errors import UserError
from fl_lightning.runtime.team import Team
from fl_lightning.runtime.worker import ClientError, Worker


@dataclass
class Failure:
    """An exception on its way to another rank."""

    kind: type[Exception]
    message: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        kind = next((kind for kind in (UserError, ClientError) if isinstance(error, kind)), RuntimeError)
        message = str(error) if kind is not RuntimeError else f"{type(error).__name__}: {error}"
        return cls(kind, message, "".join(traceback.format_exception(error)))

    def exception(self) -> Exception:
        error = self.kind(self.message)
        if self.kind is not UserError:
            error.add_note(f"\nIn another process:\n{self.trace}")
        return error


class Crew:
    def __init__(self, team: Team, worker: Worker) -> None:
        self.team, self.worker = team, worker
        self._in_step = True  # whether the other ranks are waiting for a command

    def ask(self, command: str, *arguments: Any) -> list[Any]:
        """Run a worker's method on every rank, and return the answers. An exception on any rank is raised here."""
        self._in_step = False
        self.team.announce((command, arguments, True))
        try:
            own = getattr(self.worker, command)(*arguments)
        except Exception:
            self.team.report(None)
            self._in_step = True
            raise
        answers = self.team.report(own)
        self._in_step = True
        for answer in answers:
            if isinstance(answer, Failure):
                raise answer.exception()
        return answers

    def tell(self, command: str, *arguments: Any) -> Any:
        """Run a worker's method on every rank, and return rank 0's answer without waiting for the others."""
        self._in_step = False
        self.team.announce((command, arguments, False))
        answer = getattr(self.worker, command)(*arguments)
        self._in_step = True
        return answer

    def dismiss(self, error: BaseException | None = None) -> None:
        """End `follow` on the other ranks, which raise `error` too."""
        if self._in_step:
            self.team.announce((None, error and Failure.of(error), False))
            self.team.report(None)

    def follow(self) -> None:
        while True:
            command, arguments, answers = self.team.announce()
            if command is None:
                self.team.report(None)
                if arguments:
                    error = arguments.kind(arguments.message)
                    error.from_rank_zero = True
                    raise error
                return
            if not answers:
                getattr(self.worker, command)(*arguments)
                continue
            try:
                answer = getattr(self.worker, command)(*arguments)
            except Exception as error:
                answer = Failure.of(error)
            self.team.report(answer)
