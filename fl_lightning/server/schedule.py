"""When clients work, and for how long. Without a clock, only their number of steps is decided here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from fl_common.errors import UserError, check_count
from fl_lightning.core.clock import Clock, Timing
from fl_lightning.core.method import Method, uses, uses_any
from fl_lightning.core.plan import Plan

LONGEST_TIMELINE = 600  # local trainings that are kept for the plot
Work = tuple[int, float, float, bool]  # a client, when it began and ended, and whether its upload counted
Flight = tuple[float, int, int, float]  # of a job: when its upload arrives, its client and round, and when it began


@dataclass(frozen=True)
class Schedule:
    timing: Timing | None = None
    local_steps: Callable[[str, int], int] | None = None

    def plan_of(self, plan: Plan, client: int, round_number: int) -> Plan:
        if self.local_steps is None:
            return plan
        steps = self.local_steps(plan.name_of(client), round_number)
        check_count(f"local_steps({plan.name_of(client)!r}, {round_number})", steps)
        return replace(plan, local_steps=int(steps))

    def seconds(self, plan: Plan, client: int, round_number: int, traffic: int) -> float:
        assert self.timing is not None
        steps = self.plan_of(plan, client, round_number).steps_for(plan.clients[client])
        return self.timing.seconds(client, round_number, steps, traffic)


@dataclass
class Timeline:
    """The clock's part of the server's state."""

    seconds: float = 0.0
    in_flight: list[Flight] = field(default_factory=list)
    reply_bytes: int = 0  # the most that a client has sent beyond its update and buffers, in the last round
    work: list[Work] = field(default_factory=list)
    participation: dict[int, int] = field(default_factory=dict)  # by client, the uploads that counted

    def copy(self) -> "Timeline":
        return replace(self, in_flight=[*self.in_flight], work=[*self.work], participation={**self.participation})

    def note(self, client: int, began: float, ended: float, *, counted: bool) -> None:
        self.participation[client] = self.participation.get(client, 0) + counted
        if len(self.work) < LONGEST_TIMELINE:
            self.work.append((client, began, ended, counted))


def asynchronous_method(methods: Sequence[Method]) -> Method | None:
    return next((method for method in methods if method.uploads_per_step), None)


def check_schedule(schedule: Schedule, plan: Plan, methods: Sequence[Method]) -> None:
    is_regrouped = len(plan.clients) != len(plan.names) or not plan.has_traffic
    if is_regrouped and (schedule.timing or schedule.local_steps):
        raise UserError("A clock, and local_steps by client, need the clients as they are. These are pooled or alone.")
    if schedule.local_steps and plan.local_state == "keep":
        raise UserError(
            'Give one number for local_steps. Under local_state="keep", which a method may also set, a client\'s fit '
            "goes on from round to round, and must know its length from the start."
        )
    if schedule.timing is None:
        return
    if private := plan.publication.private_method:
        raise UserError(f"{private} does not cover a clock: times show who took part, and how much data they have.")
    clock, drawing = schedule.timing.clock, [type(own).__name__ for own in methods if uses(own, "draw_cohort")]
    if drawing and clock.over_selection > 1:
        raise UserError(f"{drawing[0]} draws the cohorts, so clock.over_selection would have no effect.")
    if clock.quorum > (cohort := min(plan.clients_per_round, plan.population)):
        raise UserError(f"clock.quorum is {clock.quorum}, and a cohort has only {cohort} clients.")
    if method := asynchronous_method(methods):
        _check_asynchronous(method, methods, plan, clock)


def _check_asynchronous(method: Method, methods: Sequence[Method], plan: Plan, clock: Clock) -> None:
    name = type(method).__name__
    if clock.deadline is not None or clock.over_selection > 1 or clock.quorum > 1 or plan.client_dropout:
        raise UserError(
            f"{name} waits for no cohort, so it takes no deadline, over_selection, quorum or client_dropout."
        )
    if method.uploads_per_step > (at_work := min(plan.clients_per_round, plan.population)):
        raise UserError(
            f"{name} steps after {method.uploads_per_step} uploads, and only {at_work} clients are at work."
        )
    if hook := next((hook for hook in ("weigh", "draw_cohort") if uses(method, hook)), None):
        raise UserError(
            f"{name}.{hook} would never run, since asynchronous rounds have no cohort. Weigh the uploads in "
            "combine_uploads, and choose the clients in select."
        )
    for other in methods:
        if other is not method and uses_any(other, "broadcast", "weigh", "draw_cohort", "keep_local"):
            raise UserError(
                f"{name} and {type(other).__name__} cannot be stacked: the other counts on a cohort that starts from "
                "one model and answers in the same round."
            )
