"""A client, as a method's hooks see it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_callbacks.maths.gradients import add_proximal_gradient, dense_gradient
from fl_common.attributes import restoring_attributes
from fl_common.errors import UserError
from fl_common.isolation import Values, derive_seed, evaluating, own_randomness, unobserved
from fl_common.probe import Probe
from fl_common.steps import labels_of, step_loss
from fl_common.training_data import spread
from fl_lightning.core.logged import weighted_mean
from fl_lightning.core.messages import Message
from fl_lightning.core.progress import Progress
from fl_lightning.core.working_model import WorkingModel

if TYPE_CHECKING:
    from fl_lightning.data.shard import Shard

LONE_BLOCK = 256


class Client:
    """One client in one round: the `client` that a method's hooks receive.

    A flat vector holds all the trainable parameters that clients share, one after another.

    Attributes:
        id: The client's position among all clients.
        round: The round, counted from 1. It is 0 before the first.
        samples: The number of its training samples.
        batch_size: Its batch size in local training.
        model: The LightningModule that it trains.
        device: The device that the model is on.
        message: What the method's `broadcast` sent, or the message of a survey.
        state: A dict in which this method keeps what this client must remember. It follows the client to any worker,
            and is checkpointed.
    """

    def __init__(
        self,
        client_id: int,
        round_number: int,
        method: str,
        *,
        working: WorkingModel,
        shard: "Shard",
        message: Message,
        state: dict[str, Any],
        progress: Progress,
        embedded: "Shard | None" = None,
        train: Callable[..., None] | None = None,
    ) -> None:
        self.id, self.round, self.samples = client_id, round_number, len(shard)
        self.message, self.state, self.device = message, state, working.device
        self.model: LightningModule = working.module
        self.batch_size = shard.batch_size(working.plan.batch_size)
        self._method, self._working, self._shard, self._embedded = method, working, shard, embedded
        self._progress, self._train = progress, train

    @cached_property
    def generator(self) -> torch.Generator:
        """A CPU generator for the method's random numbers. Drawing from it does not affect dropout or augmentation."""
        return torch.Generator().manual_seed(derive_seed(self._working.plan.seed, self.round, self.id, self._method))

    @property
    def head(self) -> nn.Linear:
        """The model's last Linear layer, whose input is the features."""
        return self._working.probe.head

    @property
    def population(self) -> int:
        """The number of clients that have data."""
        return self._working.plan.population

    @property
    def is_masked(self) -> bool:
        """Whether the run has secure aggregation. A reply may then hold only `summed` entries."""
        return self._working.plan.masks_uploads

    @property
    def share(self) -> float:
        """This client's weight among all clients, under the trainer's `weighting`. All shares add up to 1."""
        plan = self._working.plan
        return plan.weight_of(self.id) / plan.total_weight if plan.weighting == "size" else 1 / plan.population

    def weights(self) -> Tensor:
        """Return the trainable parameters as they are now, as a flat vector."""
        return self._working.tensors.weights.read()

    def by_name(self, vector: Tensor) -> dict[str, Tensor]:
        """Return the parts of a flat `vector` by parameter name, as views in the parameters' shapes."""
        return self._working.tensors.by_name(vector)

    def statistics(self) -> Tensor:
        """Return the float buffers, such as BatchNorm's statistics, as one vector."""
        return self._working.tensors.read_statistics()

    def label_counts(self) -> Tensor:
        """Return the number of the client's training samples in each class."""
        working, shard = self._working, self._shard
        if not working.transfer_hooks_for(shard):
            return shard.labels().bincount(minlength=self.head.out_features)
        with own_randomness(0, self.device):  # a hook may change the labels
            labels = [labels_of(batch).cpu() for batch in working.batches(shard, working.inference_batch_size)]
        return torch.cat(labels).bincount(minlength=self.head.out_features)

    def features(self, samples: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the head's inputs and the labels of the training data, batch by batch, in eval mode.

        With `samples`, only a fixed sample of that size is read.
        """
        order = spread(self.samples, samples)
        if self._embedded is not None:
            yield from self._embedded.batches(4096, self.device, order)
            return
        working = self._working
        for batch in working.batches(self._shard, working.inference_batch_size, order):
            with torch.no_grad(), evaluating(self.model):
                features = working.probe.features(batch)
            yield features, labels_of(batch)

    def lone_features(self) -> Iterator[tuple[Tensor, Tensor]]:
        """As `features`, but each sample is read and run alone, from the same seed.

        Padding and random transforms then cannot tie a sample to the others. Features that `server.embed` has computed
        are yielded as they are.
        """
        if self._embedded is not None:
            yield from self.features()
            return
        working, shard = self._working, self._shard
        for start in range(0, self.samples, LONE_BLOCK):
            rows = []
            for position in range(start, min(start + LONE_BLOCK, self.samples)):
                with own_randomness(0, self.device), torch.no_grad(), evaluating(self.model):
                    batch = working.read(shard, [position])
                    rows.append((working.probe.features(batch), labels_of(batch)))
            features, labels = zip(*rows, strict=True)
            yield torch.cat(features), torch.cat(labels)

    def task_loss(self, samples: int | None = None) -> float | None:
        """Return the mean loss of `training_step` at the present weights, or None if the step returns no loss.

        With `samples`, only a fixed sample of that size is read. The step runs in eval mode if it can. Nothing is
        logged, and the model does not change.
        """
        working, order, losses = self._working, spread(self.samples, samples), []
        size = self.batch_size  # as in training, since a loss may be a sum, or compare the samples of a batch
        with ExitStack() as stack:
            stack.enter_context(restoring_attributes(self.model))
            stack.callback(Values(working.tensors.buffers).restore)
            stack.enter_context(own_randomness(derive_seed(working.plan.seed, self.id, "task loss"), self.device))
            stack.enter_context(unobserved(self.model))
            stack.enter_context(working.autocast())
            stack.enter_context(torch.set_grad_enabled(working.probe.step_needs_gradients))
            if working.probe.step_runs:
                stack.enter_context(evaluating(self.model))
            elif len(order) % size == 1 < len(order):
                order.pop()  # BatchNorm cannot train on one sample
            for index, batch in enumerate(working.batches(self._shard, size, order)):
                if (loss := step_loss(self.model, batch)) is not None:
                    losses.append((loss.detach(), min(size, len(order) - index * size)))
        return weighted_mean([(float(loss), count) for loss, count in losses]) if losses else None

    def frozen_model(self, weights: Tensor | None = None, statistics: Tensor | None = None) -> Probe:
        """Return a copy of the model in eval mode, as a `Probe`, which has `features(batch)` and `logits(batch)`.

        It has the values that the client received, unless both `weights` and `statistics` are given.
        """
        working = self._working
        if weights is None or statistics is None:
            return working.twin("received", working.start.weights, working.start.statistics)
        return working.twin(self._method, weights, statistics)

    def snapshot(self) -> dict[str, Tensor]:
        """Return a copy of the model's tensors by name, for `load`. Frozen base weights are left out."""
        return self._working.start.snapshot(self._working.tensors.names)

    def load(self, snapshot: Mapping[str, Tensor]) -> None:
        """Restore the model's tensors from a `snapshot`."""
        self._working.start.write_with(snapshot)

    def freeze(self, names: Collection[str]) -> None:
        """In `prepare`, keep the parameters and buffers with these `names` fixed in this round's local training."""
        self._progress.freeze([self._working.tensors[name] for name in names])

    def train(
        self,
        epochs: int | None = None,
        *,
        only: Collection[str] | None = None,
        methods: Sequence[Any] = (),
        lr_factor: float = 1.0,
    ) -> None:
        """In `prepare` or `personalise`, train the model from its present weights, with a new optimiser.

        Nothing is logged, and the round's local training gets the same random numbers as it would without this call.

        Args:
            epochs: The passes over the client's data. By default it trains for as long as in a round.
            only: The names of the tensors that may change. By default all may.
            methods: The methods whose client hooks act on this training. Those of the run do not.
            lr_factor: Multiplies the round's learning rate.
        """
        if self._train is None:
            raise UserError(f"{self._method} calls client.train, which works only in prepare and personalise.")
        self._train(epochs, only, methods, lr_factor)

    def _being_stepped(self, parts: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters of the optimiser that is about to step, and their parts of a vector."""
        parameters, progress = self._working.tensors.weights.tensors, self._progress
        if len(progress.optimisers) < 2 or progress.stepping is None:
            return parameters, parts
        own = set(progress.stepping.parameters())
        positions = [index for index, parameter in enumerate(parameters) if parameter in own]
        return [parameters[index] for index in positions], [parts[index] for index in positions]

    @torch.no_grad()
    def add_to_gradients(self, vector: Tensor) -> None:
        """In `adjust_gradients`, add a flat `vector` to the gradients. A parameter without a gradient is skipped."""
        if self._progress.additions is not None:
            self._progress.additions.append(vector)
            return
        with self._progress.adding():
            for parameter, part in zip(*self._being_stepped(self._working.tensors.weights.views(vector)), strict=True):
                if (gradient := dense_gradient(parameter)) is not None:
                    gradient += part

    def pull_to_start(self, strength: float) -> None:
        """In `adjust_gradients`, add the proximal term `strength * (w - x)`, where x is the model as received."""
        if self._progress.additions is None:
            with self._progress.adding():
                add_proximal_gradient(*self._being_stepped(self._working.start.weight_views), strength)
        self._progress.pull += strength

    def recompute_gradients(self) -> Tensor | None:
        """In `adjust_gradients`, run the forward and backward pass again at the present weights, and return the loss.

        The new gradients replace the old. Nothing is logged, and BatchNorm's statistics do not change.
        """
        if self._progress.recompute_gradients is None or self._progress.stepping is None:
            raise UserError(
                f"{self._method} calls client.recompute_gradients, which works only in adjust_gradients, under "
                "automatic optimisation, and with an optimiser that is not wrapped."
            )
        return self._progress.recompute_gradients()

    def track_gradients(self) -> None:
        """Call this in `prepare` to be able to ask for `mean_gradient` in `reply`."""
        self._progress.tracks_gradients = True

    def mean_gradient(self) -> Tensor:
        """In `reply`, return the mean gradient of local training with all corrections, as a flat vector.

        Call `track_gradients` in `prepare` first. Under SGD, the result is derived from the update.
        """
        progress, layout = self._progress, self._working.tensors.weights
        summed = progress.gradient_sum
        if summed is None and not all(record.is_sgd for record in progress.optimisers):
            raise UserError(f"{self._method} asks for mean_gradient, so its prepare hook must call track_gradients.")
        divisors = {
            parameter: -record.reach.get(index, 0.0) if summed is None else record.steps
            for record in progress.optimisers
            for index, group in enumerate(record.groups)
            for parameter in group["params"]
        }
        mean = (self.update if summed is None else summed).clone()
        for parameter, part in zip(layout.tensors, layout.views(mean), strict=True):
            part /= divisors.get(parameter) or -1.0
        return mean

    @property
    def update(self) -> Tensor:
        """In `reply`, the trained weights minus those that were received. Copy it to keep it, since it is reused."""
        return self._working.update

    @contextmanager
    def as_sent(self) -> Iterator[None]:
        """In `reply`, a context in which the weights and `update` are as the server gets them.

        That is after faults and compression. Copy what you keep. If you use it, read all of the reply's `from_model`
        entries inside it.
        """
        progress, weights = self._progress, self._working.tensors.weights
        progress.read_as_sent.add(self._method)
        if progress.sent_update is None:
            yield
            return
        with ExitStack() as stack:
            stack.callback(weights.write, weights.read())
            stack.callback(self.update.copy_, self.update.clone())
            weights.write(self._working.start.weights + progress.sent_update)
            self.update.copy_(progress.sent_update)
            yield

    def compress(self, vector: Tensor) -> tuple[Tensor, int]:
        """In `reply`, compress a flat `vector` as the update was. Return it, and its bytes for `Reply.compressed`.

        If the stack has no compressor, the vector is returned as it is.
        """
        return self._progress.compress(vector) if self._progress.compress else (vector, vector.nbytes)

    @property
    def steps(self) -> int:
        """The optimiser steps taken so far in this round; with several optimisers, the most that one has taken."""
        return max((record.steps for record in self._progress.optimisers), default=0)

    def effective_steps(self, *, with_pull: bool = False) -> float:
        """Return the total weight of all gradients in the update. Under momentum, this is more than `steps`.

        `with_pull` allows for the proximal term of `pull_to_start`, which lowers it.
        """
        optimiser = self._progress.only_optimiser()
        shrink = optimiser.lr * self._progress.pull if with_pull and optimiser.is_sgd else 0.0
        total = inertia = 0.0
        for _ in range(self.steps):
            inertia = optimiser.momentum * inertia + 1 - shrink * total
            total += inertia
        return total
