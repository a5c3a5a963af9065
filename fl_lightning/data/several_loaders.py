"""Several loaders for one stage, as Lightning takes them: in a list, a dict or a CombinedLoader."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from lightning_utilities import apply_to_collection
from torch.utils.data import DataLoader, Dataset

from fl_common.errors import UserError
from fl_common.isolation import CPU, derive_seed
from fl_common.lightning_internals import mode_of
from fl_lightning.data.shard import Shard

CYCLING = "max_size_cycle"  # Lightning's mode for training, unless a CombinedLoader names another


def read_loaders(data: Any, name: str, collate: Callable[..., Any] | None, *, training: bool) -> Shard:
    """A dataset or a loader, or several."""
    mode = CYCLING if training else "sequential"
    if type(data).__name__ == "CombinedLoader":  # of either package
        data, mode = data.iterables, mode_of(data)
    if not _holds_datasets(data):
        return Shard.of(data, name, collate)
    if training == (mode == "sequential"):
        stage = "Training" if training else "Evaluation"
        raise UserError(f"{name} is a CombinedLoader with mode={mode!r}. {stage} does not take that mode.")
    members = [Shard.of(own, name, collate) for own in _leaves(data)]
    if len(members) == 1 and not (training and isinstance(data, Mapping)):
        return members[0]
    if training and any(member.loader is None for member in members):
        raise UserError(f"{name} holds several datasets. Give a DataLoader for each, or one ConcatDataset.")
    if not all(member.batches_an_epoch(1) for member in members):
        raise UserError(
            f"{name} holds a loader that makes no batch. Remove it, turn drop_last off, or lower the batch size."
        )
    source = _SideBySide(data, members)
    return SeveralLoaders(source, np.arange(len(source)), _as_it_is, mode=mode, is_complete=False)


def _holds_datasets(data: Any) -> bool:
    """A list may also be a dataset, of samples."""
    if not isinstance(data, list | tuple | Mapping) or isinstance(data, Dataset) or not data:
        return False
    first = next(iter(data.values())) if isinstance(data, Mapping) else data[0]
    return isinstance(first, Dataset | DataLoader) or _holds_datasets(first)


def _leaves(data: Any) -> Iterator[Any]:
    if _holds_datasets(data):
        for member in data.values() if isinstance(data, Mapping) else data:
            yield from _leaves(member)
    else:
        yield data


def _as_it_is(batch: Any) -> Any:
    return batch


class _SideBySide:
    """Its batches have a batch of each member, in the form in which the members were given."""

    def __init__(self, form: Any, members: list[Shard]) -> None:
        self.form, self.members = form, members

    def in_form(self, values: Sequence[Any]) -> Any:
        waiting = iter(values)
        return apply_to_collection(self.form, (Dataset, DataLoader), lambda _: next(waiting))

    def __len__(self) -> int:
        return sum(map(len, self.members))

    def __getitems__(self, rows: Sequence[int]) -> Any:
        return self.in_form([member.batch(np.asarray(rows) % len(member), CPU) for member in self.members])


class _Cycled(DataLoader[Any]):
    """Each time that it is begun again within an epoch, it draws anew."""

    def __iter__(self) -> Any:
        return self._one_pass()

    def _one_pass(self) -> Iterator[Any]:
        yield from super().__iter__()
        self.batch_sampler.begin_another_pass()  # type: ignore[union-attr]


@dataclass(eq=False)
class SeveralLoaders(Shard):
    """Its size is that of all its members together."""

    mode: str = field(default=CYCLING, kw_only=True)

    @property
    def members(self) -> list[Shard]:
        return list(self.source.members)

    def batch_size(self, default: int) -> int:
        return sum(member.batch_size(default) for member in self.members)

    def size_of_batch(self, index: int) -> int:
        """That of the first loader's, by which Lightning too weighs what a step logs."""
        sizes = self.members[0].loader_batch_sizes
        return sizes[index % len(sizes)]

    def batches_an_epoch(self, batch_size: int) -> int:
        counts = [member.batches_an_epoch(batch_size) for member in self.members]
        return min(counts) if self.mode == "min_size" else max(counts)

    def seeded_loader(self, seed: int, *, order_seed: int | None = None, first_epoch: int = 0) -> Any:
        """The copies of the loaders, in the form in which they were given."""
        loaders = []
        for number, member in enumerate(self.members):
            own_order = None if order_seed is None else derive_seed(order_seed, number)
            loader = member.seeded_loader(derive_seed(seed, number), order_seed=own_order, first_epoch=first_epoch)
            loader.__class__ = _Cycled
            loaders.append(loader)
        return self.source.in_form(loaders)
