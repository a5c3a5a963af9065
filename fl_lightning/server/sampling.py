"""Who trains in a round, with what weight, and from what message."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fl_common.errors import UserError
from fl_lightning.core.masked import LEAST_COHORT, WORDS
from fl_lightning.core.messages import Job, Message, Uploads, size_of
from fl_lightning.core.method import uses
from fl_lightning.server.current_round import CurrentRound
from fl_lightning.server.hooks import Broadcast, ServerHooks
from fl_lightning.server.schedule import asynchronous_method


@dataclass
class Invitation:
    """What goes down, to the clients that drop out or are late too."""

    messages: dict[int, dict[str, Message]]  # by client, then by method
    common_bytes: int  # of the messages that every client gets
    bytes_down: dict[int, int]  # by client
    # Each with the seconds that it would have taken.
    late: dict[int, float] = field(default_factory=dict)
    abandoned: dict[int, float] = field(default_factory=dict)  # in time, but too few for the quorum
    closes_after: float | None = None  # where the round does not wait for all


def invite(current: CurrentRound, broadcast: Broadcast, clients: Sequence[int]) -> Invitation:
    messages = {client: broadcast.to(client) for client in clients}
    sizes = {client: sum(map(size_of, messages[client].values())) for client in clients}
    downloads = current.downloads(clients)
    bytes_down = {client: sizes[client] + downloads[client] for client in clients}
    return Invitation(messages, sum(map(size_of, broadcast.common.values())), bytes_down)


def eligible_clients(current: CurrentRound, hooks: ServerHooks) -> list[int]:
    clients, timing = hooks.select(current.plan.with_data), current.federation.schedule.timing
    return timing.available(clients, current.result.round) if timing else clients


def expected_seconds(current: CurrentRound, hooks: ServerHooks, client: int, bytes_down: int) -> float:
    """Known before training, so that a client that would be late need not train."""
    traffic = bytes_down + expected_upload(current, hooks)
    return current.federation.schedule.seconds(current.plan, client, current.result.round, traffic)


def expected_upload(current: CurrentRound, hooks: ServerHooks) -> int:
    return _expected_change(current, hooks) + current.result.timeline.reply_bytes


def sizes_decide(current: CurrentRound, hooks: ServerHooks) -> bool:
    """Whether the sizes that are expected before training decide who is late, or which upload arrives first."""
    timing = current.federation.schedule.timing
    if timing is None or not timing.bytes_take_time:
        return False
    clock = timing.clock
    return clock.deadline is not None or clock.over_selection > 1 or asynchronous_method(hooks.methods) is not None


def check_expected_sizes(current: CurrentRound, hooks: ServerHooks, uploads: Uploads) -> None:
    resizing = [
        f"{type(method).__name__}.{hook}"
        for hook in ("transform_upload", "compress")
        for method in hooks.methods
        if uses(method, hook)
    ]
    if not resizing:
        return
    expected = _expected_change(current, hooks)
    if smaller := [upload.change_bytes for upload in uploads.accepted if upload.change_bytes < expected]:
        raise UserError(
            f"After {' and '.join(resizing)}, an update takes {smaller[0]:,} bytes, where the clock expected "
            f"{expected:,}. A deadline, over-selection and asynchronous rounds need its size before training. Make it "
            "smaller only in the hook `compress`, to a size that does not depend on its values, or leave out "
            "clock.bytes_per_second."
        )


def extra_bytes(current: CurrentRound, hooks: ServerHooks, uploads: Uploads) -> int:
    """The most that an upload holds beyond its update and buffers: replies, and frozen parameters that moved."""
    if not uploads.each:
        return current.result.timeline.reply_bytes
    return max(0, max(upload.nbytes for upload in uploads.each) - _expected_change(current, hooks))


def _expected_change(current: CurrentRound, hooks: ServerHooks) -> int:
    buffers = current.federation.model.working.tensors.statistics.tensors
    if current.plan.masks_uploads:
        buffer_bytes = 8 * WORDS["wide"] * sum(buffer.numel() for buffer in buffers)
    else:
        buffer_bytes = sum(buffer.nbytes for buffer in buffers)
    return hooks.update_bytes + buffer_bytes


def sample(current: CurrentRound, hooks: ServerHooks) -> tuple[Invitation, list[Job]]:
    plan, timing = current.plan, current.federation.schedule.timing
    began, eligible = current.result.timeline.seconds, eligible_clients(current, hooks)
    wanted = math.ceil(round(plan.clients_per_round * (timing.clock.over_selection if timing else 1), 6))
    invited, cohort = plan.draw_cohort(current.result.round, eligible, hooks.draw_cohort(eligible), wanted)
    invitation = invite(current, hooks.broadcast(), invited)
    if timing:
        if timing.clock.deadline is not None and current.result.timeline.seconds > began:
            raise UserError(
                "A method surveys clients before it draws the cohort, and clock.deadline cannot cut a survey short. "
                "Leave out clock.deadline or clock.bytes_per_second."
            )
        cohort = _in_time(current, hooks, cohort, invitation)
    if plan.masks_uploads and 0 < len(cohort) < LEAST_COHORT:
        current.federation.notice(
            [f"Nobody trains in a round that has fewer than {LEAST_COHORT} clients left to mask."]
        )
        cohort = []
    for_updates = hooks.weigh(plan.base_weights(cohort, hooks.weighting)) if cohort else {}
    if plan.has_secret_cohorts:  # no client's aggregation weight may depend on who else has come
        for_updates = dict.fromkeys(cohort, 1 / plan.clients_per_round)
    # A client that a method gives no weight must not reach the model through its buffers either.
    counted = [client for client in cohort if for_updates[client]]
    for_statistics = dict.fromkeys(cohort, 0.0) | plan.base_weights(counted)
    return invitation, training_jobs(current, invitation, for_updates, for_statistics)


def training_jobs(
    current: CurrentRound, invitation: Invitation, for_updates: Mapping[int, float], for_statistics: Mapping[int, float]
) -> list[Job]:
    details = {
        client: {
            "messages": invitation.messages[client],
            "aggregation_weight": for_updates[client],
            "statistics_weight": own,
        }
        for client, own in for_statistics.items()
    }
    return current.jobs("train", details)


def _in_time(current: CurrentRound, hooks: ServerHooks, cohort: list[int], invitation: Invitation) -> list[int]:
    timing, enough = current.federation.schedule.timing, current.plan.clients_per_round
    assert timing is not None
    seconds = {client: expected_seconds(current, hooks, client, invitation.bytes_down[client]) for client in cohort}
    deadline = math.inf if timing.clock.deadline is None else timing.clock.deadline
    punctual = [client for client in cohort if seconds[client] <= deadline * (1 + 1e-12)]  # 3 * 0.1 > 0.3
    if timing.clock.over_selection > 1:
        # Of equally fast clients, those drawn first. By id, the last clients would never count.
        punctual = sorted(current.plan.in_drawn_order(current.result.round, punctual), key=seconds.__getitem__)[:enough]
    invitation.late = {client: own for client, own in seconds.items() if client not in punctual}
    if not invitation.messages and timing.clock.deadline is None:
        raise UserError(
            f"In round {current.result.round} no client can be reached, and the clock cannot tell how long the server "
            "waits. Give clock.deadline, or raise clock.availability."
        )
    # The server cannot tell a client that has dropped out from one that is late.
    if len(punctual) < min(enough, len(invitation.messages)) or not invitation.messages:
        invitation.closes_after = timing.clock.deadline
    if len(punctual) < timing.clock.quorum:
        invitation.abandoned = {client: seconds[client] for client in punctual}
        return []
    return sorted(punctual)


def pass_the_time(current: CurrentRound, hooks: ServerHooks, invitation: Invitation, uploads: Uploads) -> None:
    """Of a round that waits for its cohort. Late and abandoned clients have sent their uploads in vain."""
    result, schedule = current.result, current.federation.schedule
    timeline, began = result.timeline, result.timeline.seconds
    assert schedule.timing is not None
    in_vain = invitation.late | invitation.abandoned
    result.costs.bytes_up += len(in_vain) * expected_upload(current, hooks)
    seconds = {
        own.client: schedule.seconds(
            current.plan, own.client, result.round, invitation.bytes_down[own.client] + own.nbytes
        )
        for own in uploads.each
    }
    longest = min(
        max((seconds | invitation.abandoned).values(), default=0.0), schedule.timing.clock.deadline or math.inf
    )
    timeline.seconds += invitation.closes_after or longest
    for upload in uploads.each:
        timeline.note(upload.client, began, began + seconds[upload.client], counted=upload.accepted)
    for client, own in in_vain.items():
        timeline.note(client, began, min(began + own, timeline.seconds), counted=False)
    current.record({"clock/seconds": timeline.seconds, "clock/late": len(invitation.late)})
    if schedule.timing.clock.quorum > 1:
        current.record({"clock/abandoned": float(not uploads.each)})
