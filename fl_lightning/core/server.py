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
    """The server, as a method's server hooks see it. Flat vectors run over the trainable parameters.

    Attributes:
        model (LightningModule): The global model.
        device (torch.device): Where the model is.
        clients (list[int]): The ids of the clients that have data.
        sizes (list[int]): Each client's number of training samples, by id.
        plan (Plan): The run's settings, such as `rounds`, `clients_per_round`, `local_epochs` and `seed`.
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
        """In `aggregate` and `refine`: a record for each client that answered in this round, by client id."""
        return self._answers.visits

    @property
    def summed(self) -> Message:
        """In `aggregate` and `refine`: the `summed` entries of this round's replies, added up over the clients."""
        return self._answers.summed

    @property
    def round(self) -> int:
        """Counted from 1; 0 before the first."""
        return self._current().result.round

    @property
    def lr(self) -> float:
        """The clients' learning rate in this round. From `aggregate` on, it is the mean of those that they used."""
        return self._current().lr

    @property
    def update(self) -> Tensor:
        """In `aggregate`: the aggregated client update, about to be added to the weights. Change it in place."""
        self._current().update_reads += 1
        return self._current().change.update

    @update.setter
    def update(self, value: Tensor) -> None:
        self.update.copy_(value)

    @property
    def statistics_update(self) -> Tensor:
        """In `aggregate`: the aggregated change of the float buffers, such as BatchNorm's statistics."""
        return self._current().change.statistics

    @property
    def probe(self) -> Probe:
        """Reads `features` and `logits` off the global model."""
        return self._working.probe

    @property
    def head(self) -> nn.Linear:
        """The global model's `Linear` layer whose input is the features."""
        return self.probe.head

    @property
    def example(self) -> Any:
        """A batch in the clients' format, for its shapes. Its tensors hold zeros."""
        return map_tensors(self._working.example, torch.zeros_like)

    @property
    def left_out(self) -> frozenset[int]:
        """The clients whose last upload held NaN or overflowed."""
        return frozenset(self._current().result.left_out)

    @property
    def local_names(self) -> list[str]:
        """The tensors that clients keep for themselves."""
        return self._working.tensors.local

    def secret(self, key: int | str | None, noise_multiplier: float) -> "Secret":
        """Randomness that the seed does not give away: from the key, or else from the operating system. Ask for it in
        `setup`. A resumed run draws the same; a run with other settings, data or noise draws anew."""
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
        """The run's folder. PNG files in its figures/ go to the loggers."""
        return self._federation.out

    def weights(self) -> Tensor:
        """The global model's trainable parameters, as one vector."""
        return self._working.tensors.weights.read()

    def by_name(self, vector: Tensor) -> dict[str, Tensor]:
        """The parts of a flat vector, such as an update, as views in the shapes of their parameters."""
        return self._working.tensors.by_name(vector)

    def statistics(self) -> Tensor:
        """The global model's float buffers, such as BatchNorm's, as one vector."""
        return self._working.tensors.read_statistics()

    def base_weights(self, clients: Iterable[int]) -> dict[int, float]:
        """The clients' weights under the trainer's `weighting`, adding up to 1."""
        return self.plan.base_weights(clients)

    def stop(self) -> None:
        """End the run after this round."""
        self._current().result.should_stop = True

    def autocast(self) -> AbstractContextManager[Any]:
        """A context for forward passes in the run's precision."""
        return self._working.autocast()

    def batches(self, dataset: Any, size: int) -> Callable[[Sequence[int]], Iterator[Any]]:
        """A function from indices to batches of a dataset of the server's own."""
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
        """A new copy of the model with these values, in eval mode."""
        working = self._working
        twin = working.copied()
        working.tensors.on(twin.module).write(weights, statistics)
        return twin

    def log(self, name: str, value: float, *, prefix: str | None = None) -> None:
        """Add `<prefix>/<name>` to this round's row. By default the prefix is the method's name."""
        column = f"{prefix or self._method}/{name}"
        self._current().result.metrics |= self._published("column", {column: float(value)})

    def summarise(self, **entries: float | None) -> None:
        """In `finish`: add entries to summary.json."""
        self._current().result.summary |= self._published("summary", entries)

    def _published(self, kind: Kind, values: dict[str, Any]) -> dict[str, Any]:
        if self._suits_privacy:
            return values
        published = self.plan.publication.only(kind, values)
        for name in values.keys() - published.keys():
            self._federation.notice([f"The run is private, so {name} is withheld: its method has no suits_privacy."])
        return published

    def survey(
        self, message: Message | None = None, *, clients: Iterable[int] | None = None, embedded: bool = False
    ) -> Answers:
        """Put a question to these clients, or to all. With `embedded`, `client.features()` reads what `embed` made."""
        asked = self.clients if clients is None else sorted(set(map(int, clients)))
        if strays := set(asked) - set(self.clients):
            raise UserError(f"{self._method} surveys the client {min(strays)}, which has no data.")
        return self._current().survey(self._method, message or {}, asked, embedded=embedded)

    def evaluate(self) -> dict[str, float]:
        """The metrics of the global model as it is now, on the server's data; none if there is no such model."""
        with self._current().result.costs.timed("evaluation"):
            return dict(self._federation.own_work.evaluate(self.round, self.row).metrics)

    def share(self, dataset: Any, samples: int) -> Callable[[], list[tuple[Tensor, Tensor]]]:
        """Hand a fixed sample of a dataset of the server's own to the workers. The function that is returned has them
        compute its features with the model as it is then, and gives these with the labels, batch by batch."""
        own_work = self._federation.own_work
        own_work.share(self._method, dataset, samples)

        def features() -> list[tuple[Tensor, Tensor]]:
            batches = own_work.shared_features(self._method)
            self._count("workers", sum(len(labels) for _, labels in batches))
            return list(move_data_to_device(batches, self.device))

        return features

    def embed(self, wide: WideHead | None = None) -> None:
        """Have the features of all data computed in one pass, or read from the cache."""
        with self._current().result.costs.timed("clients"):
            self._federation.model.embed_with(wide)
            self._federation.own_work.embed()

    def evaluate_with(self, wide: WideHead) -> None:
        """From now on, evaluate with this head in place of the model's own."""
        self._federation.model.predict_with(wide)

    def keep(self, key: str, value: Any) -> None:
        """Store a value on disk, under the checkpoint's care: for state that grows with the number of clients."""
        self._federation.store.put(f"{self._method}-{key}", self.round, value)

    def recall(self, key: str) -> Any:
        """The value that `keep` stored under this key, on the server's device."""
        return move_data_to_device(self._federation.store.get(f"{self._method}-{key}"), self.device)
