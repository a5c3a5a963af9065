"""FedCL's phases: who freezes, and when all thaw."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from torch import Tensor


def quantiles(ascending: Tensor, shares: Tensor) -> Tensor:
    """The (share * N)-th smallest values."""
    return ascending[((shares * len(ascending) - 1e-6).ceil().long() - 1).clamp(0, len(ascending) - 1)]


@dataclass
class Outcome:
    threshold: float
    frozen: int  # before any thaw
    newly_frozen: list[int]
    ended_by: str | None  # "share" or "cap"


class Phases:
    def __init__(self, thresholds: Sequence[float], v: float, cap: int, share: float, clients: int) -> None:
        self.thresholds, self.v, self.cap, self.share, self.clients = thresholds, v, cap, share, clients
        self.index = self.rounds = 0
        self.frozen: set[int] = set()

    @property
    def running(self) -> bool:
        return self.index < len(self.thresholds)

    def advance(self, draws: Mapping[int, Tensor], pool: Tensor, left_out: Set[int] = frozenset()) -> Outcome:
        """One round, given each known client's draws and their sorted union. Nobody waits for those `left_out`."""
        bound = float(quantiles(pool, pool.new_tensor(self.thresholds[self.index])))
        easy = [c for c, own in draws.items() if c not in self.frozen and int((own <= bound).sum()) > self.v * len(own)]
        self.frozen.update(easy)
        self.rounds += 1
        settled = len(self.frozen | left_out)
        ended_by = "share" if settled >= self.share * self.clients else "cap" if self.rounds >= self.cap else None
        outcome = Outcome(bound, len(self.frozen), easy, ended_by)
        if ended_by:
            self.index, self.rounds, self.frozen = self.index + 1, 0, set()
        return outcome

    def state_dict(self) -> dict[str, Any]:
        return {"index": self.index, "rounds": self.rounds, "frozen": sorted(self.frozen)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.index, self.rounds, self.frozen = state["index"], state["rounds"], set(state["frozen"])
