"""Krum and Multi-Krum: Blanchard, El Mhamdi, Guerraoui and Stainer, NeurIPS 2017."""

from dataclasses import dataclass

from torch import Tensor

from fl_lightning.authoring import Server, UserError, check_count
from fl_lightning.methods.robust.rule import Rule, by_coordinate, squared_distances


def scores(updates: list[Tensor], faulty: int) -> Tensor:
    """Each update's summed squared distance to its n - faulty - 2 nearest others."""
    return squared_distances(updates).sort(1).values[:, 1 : len(updates) - faulty - 1].sum(1)


@dataclass
class Krum(Rule):
    """Of n updates, takes the one with the least summed squared distance to its n - faulty - 2 nearest neighbours.

    A tie goes to the lower client id. Buffers do not count in the distances, and get their median. The time grows with
    the square of the cohort's size. What Median says of all robust rules applies.

    Args:
        faulty: The most faulty clients that one cohort may hold. A cohort needs at least 2 * faulty + 3 clients.
        keep: Above 1, this is Multi-Krum: the mean of so many best updates. None keeps n - faulty.
    """

    paper = "Blanchard et al., NeurIPS 2017"

    keep: int | None = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("krum.keep", 1 if self.keep is None else self.keep)

    def _least_cohort(self, faulty: int) -> int:
        return 2 * faulty + 3

    def setup(self, server: Server) -> None:
        super().setup(server)
        if (self.keep or 0) > (honest := server.plan.clients_per_round - self.faulty):
            raise UserError(f"krum.keep is {self.keep}, but a cohort may hold only {honest} honest clients.")

    def _of_updates(self, updates: list[Tensor], faulty: int) -> Tensor:
        count = min(self.keep or len(updates), len(updates) - faulty)
        best = scores(updates, faulty).argsort(stable=True)[:count]
        return by_coordinate(lambda rows: rows.mean(0), [updates[index] for index in best.tolist()])
