"""Who trains, on what, and for how long."""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fl_callbacks._helpers.isolation import derive_seed
from fl_lightning.core.shard import Shard


@dataclass(frozen=True)
class Plan:
    """A run's clients and their local work. A method's `arrange` hook may return a changed copy."""

    clients: Sequence[Shard]
    test: Shard | None
    rounds: int
    clients_per_round: int
    local_epochs: int
    local_steps: int | None
    batch_size: int
    weighting: str
    batchnorm: str
    client_dropout: float
    head: str | None
    seed: int
    has_traffic: bool = True

    @cached_property
    def samples(self) -> int:
        return sum(map(len, self.clients))

    @cached_property
    def population(self) -> int:
        return sum(map(bool, self.clients))

    def base_weights(self, clients: Iterable[int], weighting: str | None = None) -> dict[int, float]:
        by_size = (weighting or self.weighting) == "size"
        return normalised({client: len(self.clients[client]) if by_size else 1 for client in clients})

    def steps_for(self, samples: int) -> int:
        return self.local_steps or self.local_epochs * math.ceil(samples / self.batch_size)

    def cost_of(self, samples: int) -> float:
        """A visit's work in samples, where a step's fixed cost counts as half a batch and a visit's as two."""
        steps = self.steps_for(samples)
        return steps * (samples / math.ceil(samples / self.batch_size) + self.batch_size / 2) + 2 * self.batch_size

    def draw_cohort(self, round_number: int, eligible: Sequence[int]) -> tuple[list[int], list[int]]:
        """The invited clients, and those of them that do not drop out. All methods see the same draw."""
        rng = np.random.default_rng(derive_seed(self.seed, round_number, "cohort"))
        order, luck = rng.permutation(len(self.clients)), rng.random(len(self.clients))
        invited = np.sort(order[np.isin(order, eligible)][: self.clients_per_round])
        return invited.tolist(), invited[luck[invited] >= self.client_dropout].tolist()


def normalised(weights: Mapping[int, float]) -> dict[int, float]:
    total = math.fsum(weights.values())
    return {client: weight / (total or 1.0) for client, weight in weights.items()}


def place(costs: Mapping[int, float], ranks: int) -> list[list[int]]:
    """The longest job first, to the least loaded rank."""
    jobs: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0.0, rank) for rank in range(ranks)]
    for client in sorted(costs, key=lambda client: (-costs[client], client)):
        load, rank = loads[0]
        jobs[rank].append(client)
        heapq.heapreplace(loads, (load + costs[client], rank))
    return jobs
