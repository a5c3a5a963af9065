"""The server, as a method's hooks see it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_callbacks.maths.wide_head import WideHead
from fl_common.errors import UserError
from fl_common.probe import Probe
from fl_common.steps import map_tensors
from fl_lightning.core.messages import Answers, Message, Visit
from fl_lightning.core.publication import Kind

if TYPE_CHECKING:
    from fl_lightning.core.secret import Secret
    from fl_lightning.server.current_round import CurrentRound
    from fl_lightning.server.federation import Federation


class Server:
    """The `server` that a method's hooks receive.

    A flat vector holds all the trainable parameters that clients share, one after another.

    Attributes:
        model: The global model, which is a LightningModule.
        device: The device that the model is on.
        clients: The ids of the clients that have data.
        sizes: Each client's number of training samples, as a list by id.
        plan: The run's `Plan`, with settings such as `rounds`, `clients_per_round`, `local_epochs` and `seed`.
    """

    def __init__(
        self, federation: "Federation", current: Callable[[], "CurrentRound"], method: str, suits_privacy: bool
    ) -> None:
        """A method may keep this object from round to round, so it asks for the round each time."""
        self._federation, self._working, self._current = federation, federation.model.working, current
        self._method, self._suits_privacy = method, suits_privacy
        self.model: LightningModule = federation.model.module
        self.plan, self.device = federation.plan, self._working.device
        self.clients, self.sizes = self.plan.with_data, self.plan.sizes

    @property
    def _answers(self) -> Answers:
        return self._current().answers.get(self._method) or Answers([], {})

    @property
    def visits(self) -> list[Visit]:
        """In `aggregate` and `refine`, a `Visit` for each client that answered in this round, in order of their ids."""
        return self._answers.visits

    @property
    def summed(self) -> Message:
        """In `aggregate` and `refine`, the `summed` entries of this round's replies, added up over the clients."""
        return self._answers.summed

    @property
    def round(self) -> int:
        """The round, counted from 1. It is 0 before the first."""
        return self._current().result.round

    @property
    def lr(self) -> float:
        """The clients' learning rate in this round. From `aggregate` on, it is the mean of those that they used."""
        return self._current().lr

    @property
    def update(self) -> Tensor:
        """In `aggregate`, the aggregated update as a flat vector, about to be applied. Change it in place."""
        self._current().update_reads += 1
        return self._current().change.update

    @update.setter
    def update(self, value: Tensor) -> None:
        self.update.copy_(value)

    @property
    def statistics_update(self) -> Tensor:
        """In `aggregate`, the aggregated change of the float buffers, such as BatchNorm's statistics."""
        return self._current().change.statistics

    @property
    def probe(self) -> Probe:
        """A `Probe` of the global model, which has `features(batch)` and `logits(batch)`."""
        return self._working.probe

    @property
    def head(self) -> nn.Linear:
        """The global model's last Linear layer, whose input is the features."""
        return self.probe.head

    @property
    def example(self) -> Any:
        """A batch of zeros in the clients' format, from which to read shapes."""
        return map_tensors(self._working.example, torch.zeros_like)

    @property
    def eval_batch_size(self) -> int:
        """The size of the batches in which features are computed."""
        return self._working.inference_batch_size

    @property
    def left_out(self) -> frozenset[int]:
        """The ids of the clients whose last upload was left out because it held NaN or overflowed."""
        return frozenset(self._current().result.left_out)

    @property
    def local_names(self) -> list[str]:
        """The names of the tensors that never leave a client."""
        return self._working.tensors.local

    def secret(self, key: int | str | None, noise_multiplier: float) -> "Secret":
        """In `setup`, return a `Secret`: random numbers that cannot be derived from the run's seed.

        They come from `key`, or from the operating system if that is None. A resumed run draws the same numbers. A run
        with other settings, other data or another `noise_multiplier` draws new ones.
        """
        return self._federation.secrets.of(self._method, key, noise_multiplier)

    @property
    def row(self) -> Mapping[str, float]:
        """This round's metrics so far."""
        return self._current().result.metrics

    @property
    def history(self) -> Sequence[dict[str, float]]:
        """The rows of metrics.csv so far."""
        return self._current().state.history

    @property
    def folder(self) -> Path | None:
        """The run's folder, or None if it has none. PNG files in its figures/ go to the loggers."""
        return self._federation.out

    def weights(self) -> Tensor:
        """Return the global model's trainable parameters, as a flat vector."""
        return self._working.tensors.weights.read()

    def by_name(self, vector: Tensor) -> dict[str, Tensor]:
        """Return the parts of a flat `vector` by parameter name, as views in the parameters' shapes."""
        return self._working.tensors.by_name(vector)

    def statistics(self) -> Tensor:
        """Return the global model's float buffers, such as BatchNorm's statistics, as one vector."""
        return self._working.tensors.read_statistics()

    def base_weights(self, clients: Iterable[int]) -> dict[int, float]:
        """Return the weights of the ids in `clients` under the trainer's `weighting`. They add up to 1."""
        return self.plan.base_weights(clients)

    def stop(self) -> None:
        """End the run after this round."""
        self._current().result.should_stop = True

    def skip_round(self) -> None:
        """In `revise_uploads` or `combine_uploads`, leave the global model as it is in this round.

        As in a round in which no client answers, no method's `aggregate` or `refine` runs.
        """
        self._current().is_skipped = True

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context in which forward passes have the run's precision."""
        return self._working.autocast()

    def batches(self, dataset: Any, size: int) -> Callable[[Sequence[int]], Iterator[Any]]:
        """Return a function that takes indices into a `dataset` on the server, and yields batches of this `size`."""
        read = self._federation.own_work.batches(dataset, size)

        def counted(order: Sequence[int]) -> Iterator[Any]:
            for index, batch in enumerate(read(order)):
                self._count("rank 0", min(size, len(order) - index * size))
                yield batch

        return counted

    def _count(self, where: str, samples: int) -> None:
        if self.round:
            self._current().result.costs.samples[where] += samples

    def frozen_model(self, weights: Tensor, statistics: Tensor) -> Probe:
        """Return a new copy of the model with these flat `weights` and `statistics`, in eval mode, as a `Probe`."""
        working = self._working
        twin = working.copied()
        working.tensors.on(twin.module).write(weights, statistics)
        return twin

    def log(self, name: str, value: float, *, prefix: str | None = None) -> None:
        """Add `value` to this round's metrics, in the column `prefix/name`.

        By default `prefix` is the method's name, so that `name` alone is enough.
        """
        column = f"{prefix or self._method}/{name}"
        self._current().result.metrics |= self._published("column", {column: float(value)})

    def summarise(self, **entries: float | None) -> None:
        """In `finish`, add the keyword arguments `entries` to summary.json."""
        self._current().result.summary |= self._published("summary", entries)

    def _published(self, kind: Kind, values: dict[str, Any]) -> dict[str, Any]:
        if self._suits_privacy:
            return values
        published = self.plan.publication.only(kind, values)
        for name in values.keys() - published.keys():
            self._federation.notice(
                [f"The run is private, so {name} is withheld. Its method does not set suits_privacy = True."]
            )
        return published

    def survey(
        self, message: Message | None = None, *, clients: Iterable[int] | None = None, embedded: bool = False
    ) -> Answers:
        """Run the method's `survey` hook on clients, without training, and return their `Answers`.

        Args:
            message: A dict of tensors, which arrives as `client.message`.
            clients: The ids of the clients to ask. By default it is all that have data.
            embedded: Whether `client.features()` reads the features that `embed` has computed.
        """
        asked = self.clients if clients is None else sorted(set(map(int, clients)))
        if strays := set(asked) - set(self.clients):
            raise UserError(f"{self._method} surveys the client {min(strays)}, which has no data.")
        return self._current().survey(self._method, message or {}, asked, embedded=embedded)

    def evaluate(self) -> dict[str, float]:
        """Return the global model's present metrics on the server's data, or none if there is no global model."""
        with self._current().result.costs.timed("evaluation"):
            return dict(self._federation.own_work.evaluate(self.round, self.row).metrics)

    def share(self, dataset: Any, samples: int) -> Callable[[], list[tuple[Tensor, Tensor]]]:
        """Give the workers a fixed sample of a `dataset` on the server, so that they can compute its features together.

        `samples` is the size of the sample. The returned function gives the features under the current model, with
        their labels, batch by batch.
        """
        own_work = self._federation.own_work
        own_work.share(self._method, dataset, samples)

        def features() -> list[tuple[Tensor, Tensor]]:
            batches = own_work.shared_features(self._method)
            self._count("workers", sum(len(labels) for _, labels in batches))
            return list(move_data_to_device(batches, self.device))

        return features

    def embed(self, wide: WideHead | None = None) -> None:
        """Compute the features of all data in one pass, or read them from the cache, for `survey(embedded=True)`.

        If `wide` is a `WideHead`, they include the outputs of its stages.
        """
        with self._current().result.costs.timed("clients"):
            self._federation.model.embed_with(wide)
            self._federation.own_work.embed()

    def evaluate_with(self, wide: WideHead) -> None:
        """From now on, evaluate with the `WideHead` given as `wide`, in place of the model's head."""
        self._federation.model.predict_with(wide)

    def keep(self, key: str, value: Any) -> None:
        """Store a `value` on disk under a `key`, as part of the checkpoint.

        Use it for state that grows with the number of clients.
        """
        self._federation.store.put(f"{self._method}-{key}", self.round, value)

    def recall(self, key: str) -> Any:
        """Return the value that `keep` stored under this `key`, on the server's device."""
        return move_data_to_device(self._federation.store.get(f"{self._method}-{key}"), self.device)
