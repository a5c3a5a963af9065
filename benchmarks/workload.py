"""What every simulator is given: one file with the network, the data, the clients and each round's cohort."""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load() -> dict[str, Any]:
    # run.py has just written this file; it holds a whole module, which weights_only would refuse.
    return dict(torch.load(sys.argv[1], DEVICE, weights_only=False, mmap=True))


def now() -> float:
    """The clock, once the device has caught up."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def train_locally(network: torch.nn.Module, task: dict[str, Any], client: int) -> int:
    """One shuffled epoch of plain SGD."""
    rows = task["clients"][client]
    optimizer = torch.optim.SGD(network.parameters(), task["lr"])
    for batch in rows[torch.randperm(len(rows))].split(task["batch_size"]):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(task["images"][batch]), task["labels"][batch]).backward()
        optimizer.step()
    return len(rows)


def report(seconds: Sequence[float], state: dict[str, torch.Tensor], capture: float = 0.0) -> None:
    Path(sys.argv[2], "seconds.json").write_text(json.dumps({"rounds": list(seconds), "capture": capture}))
    torch.save(state, Path(sys.argv[2], "weights.pt"))
