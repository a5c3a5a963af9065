"""The processes of a run, and the messages between them."""

import pickle
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from torch import Tensor

# Workers wait for their next command for as long as the server may work.
COMMAND_TIMEOUT = timedelta(days=7)


class WorkerLost(RuntimeError):
    """Another process of the run has died."""


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise WorkerLost(
            "A process of this run has died: it was killed, ran out of memory or lost its link."
        ) from error


class Team:
    """Commands and reports go over gloo; weights and sums over Fabric's group, which is NCCL on GPUs."""

    def __init__(self, fabric: Fabric) -> None:
        self.fabric, self.device = fabric, fabric.device
        self.rank, self.size = fabric.global_rank, fabric.world_size
        self.local_size = self.size // getattr(fabric.strategy, "num_nodes", 1)
        self._mixed = isinstance(fabric.strategy.precision, MixedPrecision)
        self._control: Any = None
        if self.size > 1:
            with _connected():
                self._control = dist.new_group(backend="gloo", timeout=COMMAND_TIMEOUT)

    def close(self) -> None:
        dist.destroy_process_group(self._control)
        self._control = None

    def autocast(self) -> AbstractContextManager[Any]:
        return self.fabric.autocast() if self._mixed else nullcontext()

    def shares_disk(self, rank: int) -> bool:
        """Whether a rank runs on rank 0's machine."""
        return rank < self.local_size

    def announce(self, message: Any = None) -> Any:
        """Rank 0's message, on every rank."""
        if self.size == 1:
            return message
        if self.rank:
            return self.receive(0)
        payload = _packed(message)
        for rank in range(1, self.size):
            self._send_bytes(payload, rank)
        return message

    def report(self, message: Any) -> list[Any]:
        """Every rank's message, on rank 0."""
        if self.size == 1:
            return [message]
        with _connected():
            arrival = dist.barrier(self._control, async_op=True)
            assert arrival is not None
            began = time.perf_counter()
            # Polled, since Python handles no signal inside a blocking call.
            while self.rank == 0 and not arrival.is_completed():
                time.sleep(min(0.05, 1e-4 + (time.perf_counter() - began) / 100))
            arrival.wait()
        if self.rank:
            self.send(message, 0)
            return []
        return [message, *(self.receive(rank) for rank in range(1, self.size))]

    def send(self, message: Any, rank: int) -> None:
        self._send_bytes(_packed(message), rank)

    def _send_bytes(self, payload: Tensor, rank: int) -> None:
        with _connected():
            dist.send(torch.tensor(len(payload)), rank, self._control)
            dist.send(payload, rank, self._control)

    def receive(self, rank: int) -> Any:
        with _connected():
            length = torch.tensor(0)
            dist.recv(length, rank, self._control)
            payload = torch.empty(int(length), dtype=torch.uint8)
            dist.recv(payload, rank, self._control)
        return pickle.loads(payload.numpy().data)

    def broadcast(self, tensor: Tensor) -> None:
        if self.size > 1 and tensor.numel():
            with _connected():
                dist.broadcast(tensor, 0, self._group_for(tensor))

    def add_up(self, tensor: Tensor) -> None:
        """Sum in place. Only rank 0 is sure to hold the result."""
        if self.size > 1 and tensor.numel():
            with _connected():
                dist.reduce(tensor, 0, group=self._group_for(tensor))

    def add_up_everywhere(self, tensor: Tensor) -> None:
        if self.size > 1:
            with _connected():
                dist.all_reduce(tensor, group=self._group_for(tensor))

    def _group_for(self, tensor: Tensor) -> Any:
        return None if tensor.is_cuda else self._control


def _packed(message: Any) -> Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(message, protocol=5)), dtype=torch.uint8)
