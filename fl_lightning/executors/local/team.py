"""The processes of a run, and the one call that runs a function on all of them."""

import pickle
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from torch import Tensor

from fl_common.errors import UserError
from fl_common.torch_internals import default_process_group
from fl_lightning.core.failures import ClientError, WorkerLost
from fl_lightning.executors.local.interrupts import StopLine

# Workers wait for their next call for as long as the server may work.
CALL_TIMEOUT = timedelta(days=7)
SIGNS_OF_DEATH = ("closed by peer", "reset by peer", "broken pipe", "connection closed", "remote process exited")
DIED = "A process of this run has died or cannot be reached: it was killed, ran out of memory or lost its link."
LINK_FAILED = "The run's processes failed to communicate."
P = ParamSpec("P")
R = TypeVar("R")
W = TypeVar("W")


@dataclass
class Failure:
    """An exception on its way to another rank."""

    kind: type[Exception]
    message: str
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        kind = next((kind for kind in (UserError, ClientError) if isinstance(error, kind)), RuntimeError)
        message = str(error) if kind is not RuntimeError else f"{type(error).__name__}: {error}"
        return cls(kind, message, "".join(traceback.format_exception(error)))

    def exception(self) -> Exception:
        error = self.kind(self.message)
        if self.kind is not UserError:
            error.add_note(f"\nIn another process:\n{self.trace}")
        return error


class Team:
    """Calls and answers go over gloo; weights and sums over Fabric's group, which is NCCL on GPUs."""

    def __init__(self, fabric: Fabric) -> None:
        self.device, self.rank, self.size = fabric.device, fabric.global_rank, fabric.world_size
        self.local_size = self.size // getattr(fabric.strategy, "num_nodes", 1)
        self.backend = getattr(fabric.strategy, "process_group_backend", None)
        self._world = dist.group.WORLD
        self._control: Any = None
        self._in_step = True  # whether the other ranks are waiting for a call
        self._failed_together = False  # whether all ranks raise rank 0's exception
        self.is_broken_up = False
        if self.size > 1:
            with self._connected():
                self._control = dist.new_group(backend="gloo", timeout=CALL_TIMEOUT)

    @contextmanager
    def ending_together(self, status: int) -> Iterator[None]:
        """If rank 0 leaves the block alone, as after a signal, the other processes exit at once with `status`."""
        with self._connected():
            line = StopLine(self.rank, self.size, status)
        try:
            yield
        except BaseException:
            if self._failed_together:
                line.release()
            else:
                self.is_broken_up = True
                line.stop()
                if self.backend == "nccl" and self._world is not None:
                    # Lightning destroys the group at exit. Unless it is aborted, that waits for all the other ranks.
                    self._world.abort()
            raise
        line.release()
        dist.destroy_process_group(self._control)

    def release_groups(self) -> None:
        """Left to the garbage collector, a group would hang a later fork that collects it, such as a loader's."""
        self._world = self._control = None

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """Outside this block, the process group is hidden from the user's code."""
        try:
            with default_process_group(self._world):
                yield
        except WorkerLost:
            raise
        except RuntimeError as error:
            cause = DIED if any(sign in str(error).lower() for sign in SIGNS_OF_DEATH) else LINK_FAILED
            raise WorkerLost(f"{cause} `fl-lightning doctor` checks NCCL and gloo. torch says: {error}") from error

    def is_on_first_node(self, rank: int) -> bool:
        """Such a rank reads and writes rank 0's disk."""
        return rank < self.local_size

    def run(self, worker: W, function: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """On rank 0: run the function on each rank's worker and return the answers. Any rank's exception is raised."""
        self._in_step = False
        self.announce((function, args, kwargs))
        try:
            own = function(worker, *args, **kwargs)
        except WorkerLost:
            raise
        except Exception:
            self._report(None)
            self._in_step = True
            raise
        answers = self._report(own)
        self._in_step = True
        for answer in answers:
            if isinstance(answer, Failure):
                raise answer.exception()
        return answers

    def follow(self, worker: object) -> None:
        """On the other ranks: answer calls until dismissed."""
        while isinstance(call := self.announce(), tuple):
            function, args, kwargs = call
            try:
                answer = function(worker, *args, **kwargs)
            except WorkerLost:
                raise
            except Exception as error:
                answer = Failure.of(error)
            self._report(answer)
        self._report(None)
        if call is not None:
            failure = call.kind(call.message)
            failure.from_rank_zero = self._failed_together = True
            raise failure

    def dismiss(self, error: BaseException | None = None) -> None:
        """End `follow` on the other ranks, which raise `error` too. A signal is left to `ending_together`."""
        if self._in_step and isinstance(error, Exception | None):
            self.announce(None if error is None else Failure.of(error))
            self._report(None)
            self._failed_together = error is not None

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

    def _report(self, message: Any) -> list[Any]:
        """Every rank's message, on rank 0."""
        if self.size == 1:
            return [message]
        with self._connected():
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
        with self._connected():
            dist.send(torch.tensor(len(payload)), rank, self._control)
            dist.send(payload, rank, self._control)

    def receive(self, rank: int) -> Any:
        with self._connected():
            length = torch.tensor(0)
            dist.recv(length, rank, self._control)
            payload = torch.empty(int(length), dtype=torch.uint8)
            dist.recv(payload, rank, self._control)
        return pickle.loads(payload.numpy().data)

    def broadcast(self, tensor: Tensor) -> None:
        if self.size > 1 and tensor.numel():
            with self._connected():
                dist.broadcast(tensor, 0, self._group_for(tensor))

    def add_up(self, tensor: Tensor) -> None:
        """Sum in place. Only rank 0 is sure to hold the result."""
        if self.size > 1 and tensor.numel():
            with self._connected():
                dist.reduce(tensor, 0, group=self._group_for(tensor))

    def add_up_everywhere(self, tensor: Tensor) -> None:
        if self.size > 1:
            with self._connected():
                dist.all_reduce(tensor, group=self._group_for(tensor))

    def _group_for(self, tensor: Tensor) -> Any:
        return None if tensor.is_cuda else self._control


def _packed(message: Any) -> Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(message, protocol=5)), dtype=torch.uint8)
