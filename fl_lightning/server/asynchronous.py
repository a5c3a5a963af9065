"""Rounds that wait for no cohort. A round is one step of the server, once enough uploads have arrived.

All jobs that begin between two steps start from one model, so they are trained together, at once. Their uploads wait
on disk until the virtual time at which they arrive.
"""

import statistics
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from fl_common.errors import UserError
from fl_lightning.core.logged import Logged
from fl_lightning.core.messages import Change, Job, Reply, Upload, Uploads
from fl_lightning.server.current_round import CurrentRound
from fl_lightning.server.hooks import ServerHooks
from fl_lightning.server.sampling import Invitation, eligible_clients, expected_seconds, invite, training_jobs
from fl_lightning.server.schedule import Flight


@dataclass
class Departures:
    """The jobs that begin in a round, and those that end in it."""

    invitation: Invitation
    jobs: list[Job] = field(default_factory=list)
    arrivals: list[Flight] = field(default_factory=list)


def dispatch(current: CurrentRound, hooks: ServerHooks, uploads_per_step: int) -> Departures:
    """Keep `clients_per_round` clients at work. One that has answered in this round waits for the step."""
    plan, number, timeline = current.plan, current.result.round, current.result.timeline
    busy = {client for _, client, _, _ in timeline.in_flight}
    idle = plan.in_drawn_order(number, [own for own in eligible_clients(current, hooks) if own not in busy])
    broadcast, found = hooks.broadcast(), Departures(Invitation({}, 0, {}))
    while len(found.arrivals) < uploads_per_step:
        room = plan.clients_per_round - len(timeline.in_flight)
        starting, idle = idle[:room], idle[room:]
        if starting:
            invitation = invite(current, broadcast, starting)
            found.invitation.messages |= invitation.messages
            found.invitation.bytes_down |= invitation.bytes_down
        for client in starting:
            seconds = expected_seconds(current, hooks, client, found.invitation.bytes_down[client])
            timeline.in_flight.append((timeline.seconds + seconds, client, number, timeline.seconds))
        if not timeline.in_flight:
            raise UserError(
                f"In round {number} the server waits for {uploads_per_step} uploads, but only {len(found.arrivals)} "
                "clients can be reached. Use a smaller buffer, more clients or a higher clock.availability."
            )
        timeline.in_flight.sort()
        timeline.seconds = timeline.in_flight[0][0]
        due = [own for own in timeline.in_flight if own[0] == timeline.seconds][
            : uploads_per_step - len(found.arrivals)
        ]
        found.arrivals += due
        del timeline.in_flight[: len(due)]
    shares = dict.fromkeys(sorted(found.invitation.messages), 1 / uploads_per_step)
    found.jobs = training_jobs(current, found.invitation, shares, shares)
    return found


def exchange(
    current: CurrentRound, trained: Uploads, arrivals: list[Flight], weighting: str | None
) -> tuple[list[Job], Uploads]:
    """Store the uploads that are still on their way, and return those that have arrived."""
    federation, number, timeline = current.federation, current.result.round, current.result.timeline
    store, start = federation.store, federation.model.working.start
    if trained.totals:
        raise UserError(
            f"{next(iter(trained.totals))[0]} sums its clients' replies, which is not possible in asynchronous "
            "rounds. Use it with a synchronous method."
        )
    federation.executor.commit()
    fresh = {upload.client: upload for upload in trained.each}
    now = {"update": start.weights.cpu(), "statistics": start.statistics.cpu()}
    for _, client, first_round, _ in timeline.in_flight:
        if first_round == number:
            store.put(f"upload-{client}", number, asdict(fresh[client]))
    versions = {first_round for _, _, first_round, _ in timeline.in_flight}
    if number in versions:
        store.put(f"version-{number}", number, now)
    uploads = []
    for ended, client, first_round, began in sorted(arrivals, key=lambda flight: flight[1]):
        upload = fresh[client] if first_round == number else _upload_from(store.get(f"upload-{client}"))
        then = now if first_round == number else store.get(f"version-{first_round}")
        upload.staleness = number - first_round
        moved = {name: torch.where(now[name] == then[name], 0, now[name] - then[name]) for name in now}
        upload.missed = Change(moved["update"], moved["statistics"])
        store.commit(f"upload-{client}", None)
        timeline.note(client, began, ended, counted=upload.accepted)
        uploads.append(upload)
    for first_round in {flight[2] for flight in arrivals} - versions:
        store.commit(f"version-{first_round}", None)
    current.record({"clock/seconds": timeline.seconds})
    if uploads:
        current.record({"clock/staleness": statistics.fmean(upload.staleness for upload in uploads)})
    arrived = [upload.client for upload in uploads]
    for_updates, for_statistics = current.plan.base_weights(arrived, weighting), current.plan.base_weights(arrived)
    jobs = [
        Job(0, "train", client, number, 0, aggregation_weight=for_updates[client], statistics_weight=share)
        for client, share in for_statistics.items()
    ]
    return jobs, Uploads(uploads, {}, trained.busy_seconds)


def _upload_from(stored: dict[str, Any]) -> Upload:
    upload = Upload(**stored)
    upload.change = stored["change"] and Change(**stored["change"])
    upload.replies = {name: Reply(**own) for name, own in stored["replies"].items()}
    upload.logged = {name: Logged(**own) for name, own in stored["logged"].items()}
    return upload
