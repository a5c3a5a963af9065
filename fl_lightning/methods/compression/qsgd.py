"""QSGD: Alistarh, Grubic, Li, Tomioka and Vojnovic, NeurIPS 2017."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_lightning.authoring import Method, check_count, check_range
from fl_lightning.methods import roles


def quantised(vector: Tensor, levels: int, bucket: int, generator: torch.Generator) -> Tensor:
    """Each entry goes at random to one of the two nearest multiples of its bucket's length / levels, without bias."""
    bucket = min(bucket, len(vector))
    rows = F.pad(vector, (0, -len(vector) % bucket)).view(-1, bucket)
    lengths = rows.double().norm(dim=1, keepdim=True).to(rows.dtype)
    exact = levels * (rows.abs() / lengths.clamp(min=torch.finfo(rows.dtype).tiny))
    rounded = exact.floor() + (torch.rand(rows.shape, generator=generator).to(rows) < exact.frac())
    return (rows.sign() * rounded * (lengths / levels)).flatten()[: len(vector)]


@dataclass
class QSGD(Method):
    """Clients send each entry of their update as a sign and a level, rounded at random without bias.

    An entry costs `bits` bits, and each bucket 4 bytes for its norm. Buffers, and the model on its way down, are not
    compressed.

    Args:
        bits: The bits for an entry, including its sign. They give 2^(bits - 1) - 1 levels above zero.
        bucket: The number of entries that share one norm. The error grows with it.
    """

    paper = "Alistarh et al., NeurIPS 2017"
    order = roles.COMPRESSING

    bits: int = 8
    bucket: int = 512

    def __post_init__(self) -> None:
        check_count("qsgd.bits", self.bits, 2)
        check_range("qsgd.bits", self.bits, 2, 16)
        check_count("qsgd.bucket", self.bucket)

    def compress(self, vector: Tensor, memory: dict[str, Any], generator: torch.Generator) -> tuple[Tensor, int]:
        size = math.ceil(len(vector) * self.bits / 8) + math.ceil(len(vector) / self.bucket) * vector.element_size()
        return quantised(vector, 2 ** (self.bits - 1) - 1, self.bucket, generator), size
