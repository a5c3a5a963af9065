"""Nearest-neighbour mixing: Allouah, Farhadkhani, Guerraoui, Gupta, Pinot and Stephan, AISTATS 2023."""

import torch
from torch import Tensor

from fl_lightning.authoring import Server, Upload
from fl_lightning.methods.robust.rule import Robust, blocks, changes_of, squared_distances


def mix(updates: list[Tensor], faulty: int) -> None:
    nearest = squared_distances(updates).argsort(stable=True)[:, : len(updates) - faulty]
    chosen = torch.zeros(len(updates), len(updates), dtype=torch.float64).scatter_(1, nearest, 1)
    for block in blocks(updates):
        for part, mixed in zip(block, chosen @ torch.stack(block).double() / nearest.shape[1], strict=True):
            part.copy_(mixed)


class NNM(Robust):
    """Nearest-neighbour mixing: each of n updates becomes the mean of its n - faulty nearest, itself included.

    Stack it with a robust rule, which then gets the mixed updates. The time grows with the square of the cohort's size.
    """

    paper = "Allouah et al., AISTATS 2023"

    def revise_uploads(self, server: Server, uploads: list[Upload]) -> None:
        faulty = self._faulty_among(server, uploads)
        if faulty is not None:
            mix([change.update for change in changes_of(uploads)], faulty)
