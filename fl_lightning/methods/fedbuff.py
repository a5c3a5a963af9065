"""FedBuff: Nguyen et al., AISTATS 2022."""

from collections.abc import Sequence
from dataclasses import dataclass

from fl_lightning.authoring import Change, Method, Plan, Server, Upload, check_count, check_range
from fl_lightning.methods import roles


class Asynchronous(Method):
    """The server does not wait for a cohort. `clients_per_round` clients are at work at any time."""

    weighting = "uniform"

    def conflict_with(self, other: Method) -> str | None:
        if {roles.CORRECTS_DRIFT, roles.RESCALES_UPDATES, roles.MIXES_MODELS, roles.POOLS_DATA} & set(other.roles):
            return f"{type(other).__name__} needs synchronous rounds, in which all clients start from one model"
        return None


def weighted_sum(uploads: Sequence[Upload], shares: Sequence[float], *, mixes_models: bool) -> Change:
    """Buffers always move towards the clients' own values, since stale changes could make a variance negative."""
    total = Change()
    for position, (upload, share) in enumerate(zip(uploads, shares, strict=True)):
        change, missed = upload.change, upload.missed
        assert change and missed
        update, statistics = change.update - mixes_models * missed.update, change.statistics - missed.statistics
        total.update = share * update + (total.update if position else 0)
        total.statistics = share * statistics + (total.statistics if position else 0)
        total.frozen |= {name: share * part + total.frozen.get(name, 0) for name, part in change.frozen.items()}
    return total


@dataclass
class FedBuff(Asynchronous):
    """Once `buffer` updates have arrived, the server adds their mean, with each divided by sqrt(1 + its staleness).

    `clients_per_round` clients train at any time, and a round is one step of the server. An update's staleness is the
    number of steps that the server has taken since the client began. The trainer's `clock` gives the clients' speeds.

    - Differences: a client is in one buffer at most once.

    Args:
        buffer: The updates that make one step. By default it is the paper's 10, or `clients_per_round` if that is less.
        server_lr: Multiplies the mean of the buffer.
    """

    paper = "Nguyen et al., AISTATS 2022"

    buffer: int | None = None
    server_lr: float = 1.0

    def __post_init__(self) -> None:
        self._default_buffer = 10
        check_count("fedbuff.buffer", 1 if self.buffer is None else self.buffer)
        check_range("fedbuff.server_lr", self.server_lr)

    def arrange(self, plan: Plan) -> Plan:
        self._default_buffer = min(10, plan.clients_per_round, plan.population)
        return plan

    @property
    def uploads_per_step(self) -> int:
        return self.buffer or self._default_buffer

    def combine_uploads(self, server: Server, uploads: list[Upload]) -> Change:
        shares = [(1 + upload.staleness) ** -0.5 / self.uploads_per_step for upload in uploads]
        change = weighted_sum(uploads, shares, mixes_models=False)
        change.update *= self.server_lr
        return change
