"""Who trains, on what, and for how long."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fl_common.isolation import derive_seed
from fl_lightning.core.publication import COHORT, SIZES, Publication
from fl_lightning.data.shard import Shard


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
    accumulate_grad_batches: int = 1
    gradient_clip_val: float | None = None
    precision: str = "32-true"
    eval_batch_size: int | None = None
    val: Shard | None = None
    collate: Callable[..., Any] | None = None  # for the datasets that come without a loader
    names: Sequence[str] = ()  # of the clients as they were given
    held_out: Mapping[int, Mapping[str, Shard]] = field(default_factory=dict)  # theirs, by client and split
    publication: Publication = field(default_factory=Publication)

    def with_epochs(self, epochs: int, shard: Shard) -> "Plan":
        """Where the work is counted in steps, it still is, since a module's schedule may read `max_steps`."""
        return replace(self, local_epochs=epochs, local_steps=self.local_steps and epochs * self._steps_an_epoch(shard))

    def name_of(self, client: int) -> str:
        return self.names[client] if len(self.names) == len(self.clients) else str(client)

    @property
    def server_sets(self) -> dict[str, Shard]:
        return {split: shard for split, shard in (("val", self.val), ("test", self.test)) if shard is not None}

    @property
    def trial_shard(self) -> Shard:
        """What a fit is begun on before round 1. The server's module keeps what it learns there, such as the size."""
        largest = max(self.clients, key=len)
        if self.publication.allows("fact", SIZES):
            return largest
        return self.test or self.val or largest.part(np.arange(self.batch_size) % len(largest))

    @property
    def has_secret_cohorts(self) -> bool:
        """Then nothing that the server does may depend on who has answered, but the sum that it adds noise to."""
        return not self.publication.allows("fact", COHORT)

    @property
    def evaluates(self) -> bool:
        return bool(self.server_sets or self.held_out)

    @cached_property
    def samples(self) -> int:
        return sum(map(len, self.clients))

    @cached_property
    def population(self) -> int:
        return sum(map(bool, self.clients))

    @cached_property
    def label_counts(self) -> np.ndarray | None:
        """Clients by classes, for figures alone, where the labels are known without reading the samples."""
        if not self.publication.allows("fact", SIZES):
            return None
        labels = [shard.known_labels() for shard in self.clients]
        known = [part for part in labels if part is not None]
        if len(known) < len(labels) or (joined := torch.cat(known)).min() < 0:
            return None
        classes = int(joined.max()) + 1
        return (
            None if classes * len(known) > 1e8 else np.stack([np.bincount(part, minlength=classes) for part in known])
        )

    def base_weights(self, clients: Iterable[int], weighting: str | None = None) -> dict[int, float]:
        by_size = (weighting or self.weighting) == "size"
        return normalised({client: len(self.clients[client]) if by_size else 1 for client in clients})

    def steps_for(self, samples: Shard | int) -> int:
        """A visit's optimiser steps, for a client or for so many samples."""
        return self.local_steps or self.local_epochs * self._steps_an_epoch(samples)

    def epochs_for(self, shard: Shard) -> int:
        """The epochs that a visit begins."""
        return math.ceil(self.steps_for(shard) / self._steps_an_epoch(shard))

    def _steps_an_epoch(self, samples: Shard | int) -> int:
        batches = samples.batches_an_epoch(self.batch_size) if isinstance(samples, Shard) else samples / self.batch_size
        return math.ceil(batches / self.accumulate_grad_batches)

    def samples_for(self, shard: Shard) -> int:
        """The samples that a visit trains on, each as often as it comes."""
        epochs, steps = divmod(self.steps_for(shard), self._steps_an_epoch(shard))
        return epochs * len(shard) + steps * shard.batch_size(self.batch_size) * self.accumulate_grad_batches

    def cost_of(self, shard: Shard) -> float:
        """A visit's work in samples, where a step's fixed cost counts as half a batch and a visit's as two."""
        batches, size = self.steps_for(shard) * self.accumulate_grad_batches, shard.batch_size(self.batch_size)
        return batches * (len(shard) / shard.batches_an_epoch(size) + size / 2) + 2 * size

    def draw_cohort(
        self, round_number: int, eligible: Sequence[int], invited: Sequence[int] | None = None
    ) -> tuple[list[int], list[int]]:
        """The invited clients, and those of them that do not drop out. All methods see the same draw."""
        rng = np.random.default_rng(derive_seed(self.seed, round_number, "cohort"))
        order, luck = rng.permutation(len(self.clients)), rng.random(len(self.clients))
        if invited is None:
            invited = order[np.isin(order, eligible)][: self.clients_per_round].tolist()
        return sorted(invited), [client for client in sorted(invited) if luck[client] >= self.client_dropout]


def normalised(weights: Mapping[int, float]) -> dict[int, float]:
    total = math.fsum(weights.values())
    return {client: weight / (total or 1.0) for client, weight in weights.items()}
