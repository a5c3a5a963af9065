"""A client, as a method's hooks see it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_callbacks._helpers.isolation import derive_seed, evaluating
from fl_callbacks._helpers.probe import Probe, labels_of
from fl_callbacks.proximal_term import add_proximal_gradient
from fl_lightning.client.evaluation import inference_batch_size
from fl_lightning.client.local import LocalTraining, WorkingModel
from fl_lightning.core.shard import Shard
from fl_lightning.runtime.sums import Gram

Message = dict[str, Tensor]


@dataclass
class Reply:
    """What a client uploads for one method, beside its model."""

    summed: dict[str, Tensor | Gram] = field(default_factory=dict)  # the server sees only the sum over clients
    individual: Message = field(default_factory=dict)  # the server sees each client's
    from_model: tuple[str, ...] = ()  # entries that can be read off the uploaded model, and so cost no traffic
    update_scale: float = 1.0  # multiplies the client's update in the mean

    def sizes(self) -> dict[str, int]:
        entries = {**self.summed, **self.individual}
        return {name: value.nbytes for name, value in entries.items() if name not in self.from_model}


class Client:
    """One client during one visit. Flat vectors run over the trainable parameters.

    `message` is what the method's `broadcast` sent. `state` is the method's own dict for this client: it follows
    the client from rank to rank and is checkpointed.
    """

    def __init__(
        self,
        client_id: int,
        round_number: int,
        method: str,
        *,
        working: WorkingModel,
        shard: Shard,
        message: Message,
        state: dict[str, Any],
        training: LocalTraining | None = None,
        embedded: Shard | None = None,
    ) -> None:
        self.id, self.round, self.samples = client_id, round_number, len(shard)
        self.message, self.state, self.device = message, state, working.device
        self.model: LightningModule = working.module
        self.batch_size = working.plan.batch_size
        self._method, self._working, self._shard, self._embedded = method, working, shard, embedded
        self._training: Any = training

    @cached_property
    def generator(self) -> torch.Generator:
        """A CPU random stream of the method's own, which leaves dropout and augmentation as they would be."""
        return torch.Generator().manual_seed(derive_seed(self._working.plan.seed, self.round, self.id, self._method))

    @property
    def head(self) -> nn.Linear:
        return self._working.probe.head

    @property
    def population(self) -> int:
        """The number of clients that have data."""
        return self._working.plan.population

    @property
    def share(self) -> float:
        """This client's weight in the objective of the whole federation."""
        plan = self._working.plan
        return self.samples / plan.samples if plan.weighting == "size" else 1 / plan.population

    def weights(self) -> Tensor:
        return self._working.tensors.weights.read()

    def statistics(self) -> Tensor:
        """The float buffers, such as BatchNorm's, as one vector."""
        return self._working.tensors.read_statistics()

    def label_counts(self) -> Tensor:
        return self._shard.labels().bincount(minlength=self.head.out_features)

    def features(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The head's inputs and the labels, batch by batch, in eval mode."""
        if self._embedded is not None:
            yield from self._embedded.batches(4096, self.device)
            return
        working = self._working
        for batch in working.batches(self._shard, inference_batch_size(working)):
            with torch.no_grad(), evaluating(self.model):
                features = working.probe.features(batch)
            yield features, labels_of(batch)

    def frozen_model(self, weights: Tensor | None = None, statistics: Tensor | None = None) -> Probe:
        """A copy in eval mode of the model as received, or with the values given. It has `features` and `logits`."""
        working = self._working
        if weights is None or statistics is None:
            return working.twin("received", working.weights, working.statistics)
        return working.twin(self._method, weights, statistics)

    @torch.no_grad()
    def add_to_gradients(self, vector: Tensor) -> None:
        layout = self._working.tensors.weights
        for parameter, part in zip(layout.tensors, layout.views(vector), strict=True):
            if parameter.grad is not None:
                parameter.grad += part

    def pull_to_start(self, strength: float) -> None:
        """Add strength * (w - x) to the gradients, where x is the model as received."""
        add_proximal_gradient(self._working.tensors.weights.tensors, self._working.start, strength)
        self._training.pull += strength

    def track_gradients(self) -> None:
        """Call this in `prepare` to be able to ask for `mean_gradient` in `reply`."""
        optimiser = self._training.optimiser
        if not (optimiser.is_sgd and all(group["lr"] * optimiser.factor for group in optimiser.groups)):
            self._training.gradient_sum = torch.zeros_like(self._working.weights)

    def mean_gradient(self) -> Tensor:
        """The mean corrected gradient of the visit. Under SGD it is read off the distance travelled."""
        training, layout = self._training, self._working.tensors.weights
        if training.gradient_sum is not None:
            return training.gradient_sum / max(self.steps, 1)
        optimiser = training.optimiser
        reach = {
            p: value for group, value in zip(optimiser.groups, optimiser.reach, strict=True) for p in group["params"]
        }
        mean = self.update.clone()
        for parameter, part in zip(layout.tensors, layout.views(mean), strict=True):
            part /= -(reach.get(parameter) or 1.0)
        return mean

    @property
    def update(self) -> Tensor:
        """The trained weights less those received. For `reply`; it is overwritten by the next visit."""
        return self._working.update

    @property
    def steps(self) -> int:
        return int(self._training.steps)

    def effective_steps(self, *, with_pull: bool = False) -> float:
        """The summed weight of all gradients in the update: more than `steps` under momentum, less under a pull."""
        optimiser = self._training.optimiser
        shrink = optimiser.lr * self._training.pull if with_pull and optimiser.is_sgd else 0.0
        total = inertia = 0.0
        for _ in range(self.steps):
            inertia = optimiser.momentum * inertia + 1 - shrink * total
            total += inertia
        return total
