"""Top-k with error feedback: Stich, Cordonnier and Jaggi, NeurIPS 2018."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fl_lightning.authoring import Method, Plan, check_range, refuse_memory
from fl_lightning.methods import roles


def largest(vector: Tensor, count: int) -> Tensor:
    """Zero but for its `count` largest magnitudes; of equal ones, those with the lower index."""
    magnitudes = vector.abs()
    least = magnitudes.topk(count, sorted=False).values.min()
    above, level = magnitudes > least, magnitudes == least
    return torch.where(above | (level & (level.cumsum(0) <= count - above.sum())), vector, 0)


@dataclass
class TopK(Method):
    """Clients send only the largest entries of their update, and add the rest to their next update.

    An entry costs 8 bytes with its index, and an update never costs more than a dense one. Buffers, and the model on
    its way down, are not compressed.

    - State: with `feedback`, a vector as large as the model on each client. It goes stale if the client is seldom
      sampled.

    Args:
        fraction: The share of the entries that is sent.
        feedback: Whether a client keeps what it did not send, for its next update (error feedback).
    """

    paper = "Stich et al., NeurIPS 2018"
    order = roles.COMPRESSING

    fraction: float = 0.01
    feedback: bool = True

    def __post_init__(self) -> None:
        check_range("topk.fraction", self.fraction, 0, 1, exclusive=True)

    def arrange(self, plan: Plan) -> Plan:
        if self.feedback:
            refuse_memory(plan, "TopK remembers what it has not sent, unless topk.feedback is false")
        return plan

    def compress(self, vector: Tensor, memory: dict[str, Any], generator: torch.Generator) -> tuple[Tensor, int]:
        count = max(1, math.ceil(round(self.fraction * len(vector), 6)))
        wanted = vector + memory.get("error", 0)
        sent = largest(wanted, count)
        if self.feedback:
            memory["error"] = wanted - sent
        index_bytes = 4 if len(vector) <= 2**32 else 8
        # From about half of the entries on, the dense vector is the shorter message.
        return sent, min(count * (vector.element_size() + index_bytes), vector.nbytes)
