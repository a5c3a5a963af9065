"""What the robust rules share. They take no weights, since a faulty client could lie about its size."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import pdist, squareform
from torch import Tensor

from fl_common.console import in_bytes
from fl_lightning.authoring import Change, Method, Server, Upload, UserError, check_count, uses
from fl_lightning.methods import roles

log = logging.getLogger("fl_lightning")
BLOCK_VALUES = 1 << 22  # of all clients together, taken at a time in float64


def changes_of(uploads: Sequence[Upload]) -> list[Change]:
    return [upload.change for upload in uploads if upload.change is not None]


def blocks(vectors: Sequence[Tensor]) -> "zip[tuple[Tensor, ...]]":
    return zip(*(vector.flatten().split(max(1, BLOCK_VALUES // len(vectors))) for vector in vectors), strict=True)


def by_coordinate(rule: Callable[[Tensor], Tensor], vectors: Sequence[Tensor]) -> Tensor:
    """`rule` takes a float64 matrix with a row for each client, and gives a value for each column."""
    parts = [rule(torch.stack(block).double()).to(block[0].dtype) for block in blocks(vectors)]
    return torch.cat(parts).view(vectors[0].shape)


def squared_distances(vectors: Sequence[Tensor]) -> Tensor:
    """From differences: a Gram matrix would cancel to noise beside one huge update."""
    pairs = sum(pdist(torch.stack(block).double().numpy(), "sqeuclidean") for block in blocks(vectors))
    return torch.from_numpy(squareform(pairs))


def trimmed_mean(rows: Tensor, trimmed: int) -> Tensor:
    ordered = torch.from_numpy(np.sort(rows.numpy(), axis=0))  # several times as fast as torch's sort
    return ordered[trimmed : len(rows) - trimmed].mean(0)


def median(rows: Tensor) -> Tensor:
    """Of an even number, the mean of the middle two, where `torch.median` takes the lower."""
    return trimmed_mean(rows, (len(rows) - 1) // 2)


@dataclass
class Robust(Method):
    """The base of the robust methods.

    Args:
        faulty: The most faulty clients that one cohort may hold. A cohort needs at least 2 * faulty + 1 clients.
    """

    weighting = "uniform"

    faulty: int = 1

    def __post_init__(self) -> None:
        check_count(f"{self.name}.faulty", self.faulty, 0)

    def _least_cohort(self, faulty: int) -> int:
        return 2 * faulty + 1

    def conflict_with(self, other: Method) -> str | None:
        name = type(other).__name__
        if uses(other, "weigh"):
            return f"a robust rule counts all clients equally, so {name}'s weights would be ignored"
        if {roles.CORRECTS_DRIFT, roles.RESCALES_UPDATES, roles.MIXES_MODELS} & set(other.roles):
            return (
                f"{name} moves the model by a mean that bypasses the robust rule, so one faulty client could steer it"
            )
        return None

    def setup(self, server: Server) -> None:
        cohort, least = min(server.plan.clients_per_round, len(server.clients)), self._least_cohort(self.faulty)
        if cohort < least:
            raise UserError(
                f"{type(self).__name__} with faulty={self.faulty} needs a cohort of at least {least}, not {cohort}."
            )
        size = cohort * (server.weights().nbytes + server.statistics().nbytes)
        log.info(f"For {type(self).__name__}, the server holds {cohort} whole updates at once: {in_bytes(size)}.")

    def _faulty_among(self, server: Server, uploads: Sequence[Upload]) -> int | None:
        """A client that was left out for its NaN is one of the faulty. If too few have answered, the round is skipped,
        and this returns None."""
        faulty = max(0, self.faulty - int(server.row.get("clients/left_out", 0)))
        are_too_few = len(uploads) < self._least_cohort(faulty)
        server.log("skipped", are_too_few)
        if not are_too_few:
            return faulty
        log.warning(
            f"In round {server.round}, {len(uploads)} usable updates are too few for {self.name}, so the model stays "
            f"as it is. The column {self.name}/skipped marks such rounds."
        )
        server.skip_round()
        return None


class Rule(Robust):
    """Buffers stay out of distances, so that they cannot decide who is chosen. They get the median of each value."""

    def _of_updates(self, updates: list[Tensor], faulty: int) -> Tensor:
        raise NotImplementedError

    def _of_buffers(self, rows: Tensor, faulty: int) -> Tensor:
        return median(rows)

    def combine_uploads(self, server: Server, uploads: list[Upload]) -> Change:
        changes, faulty = changes_of(uploads), self._faulty_among(server, uploads)
        if faulty is None:
            return Change(torch.zeros_like(changes[0].update), torch.zeros_like(changes[0].statistics))

        def of_buffers(values: list[Tensor]) -> Tensor:
            return by_coordinate(lambda rows: self._of_buffers(rows, faulty), values)

        moved = {name: part for change in changes for name, part in change.frozen.items()}
        return Change(
            self._of_updates([change.update for change in changes], faulty),
            of_buffers([change.statistics for change in changes]),
            {name: of_buffers([own.frozen.get(name, 0 * part) for own in changes]) for name, part in moved.items()},
        )
