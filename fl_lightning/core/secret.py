"""Randomness that a run's published seed does not give away."""

import hashlib

import numpy as np
import torch
from torch import Tensor


class Secret:
    """Random numbers that cannot be guessed from the run's seed. `server.secret` returns one.

    Each draw is SHAKE-256 of a key and a label, since the seeds of torch's generators are short enough to guess.
    """

    def __init__(self, key: bytes) -> None:
        self._key = key

    def uniform(self, count: int, *label: object) -> Tensor:
        """Return `count` float64 numbers strictly between 0 and 1, on the CPU. They are fixed by the `label`."""
        stream = hashlib.shake_256(self._key + repr(label).encode()).digest(8 * count)
        return torch.from_numpy(((np.frombuffer(stream, "<u8") >> np.uint64(12)) + 0.5) / 2.0**52)

    def normal(self, count: int, *label: object) -> Tensor:
        """Return `count` standard normal numbers, as `uniform` does for this `label`."""
        return torch.special.ndtri(self.uniform(count, *label))
