"""Starting a run's processes through Fabric, and making sure that none outlives the others."""

import _thread
import ctypes
import gc
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.utilities import rank_zero_only
from torch.nn.attention import SDPBackend, sdpa_kernel

from fl_callbacks._helpers.errors import UserError
from fl_callbacks._helpers.isolation import patched
from fl_callbacks._helpers.lightning_internals import DDPWithoutLauncher
from fl_callbacks._helpers.torch_internals import default_process_group
from fl_lightning.core.errors import WorkerLost
from fl_lightning.runtime.hardware import PARENT_VARIABLE, Hardware, launcher
from fl_lightning.runtime.interrupts import handling
from fl_lightning.runtime.team import Team

LIGHTNING_LOGGERS = ("lightning.fabric", "lightning.pytorch", "lightning_fabric", "pytorch_lightning")
POLL_SECONDS = 0.2
GRACE_SECONDS = 20  # for rank 0 to save before the rest is cut off


@contextmanager
def launched(hardware: Hardware) -> Iterator[Team]:
    """Enter the block in every process of the run. Forked processes end with it."""
    with ExitStack() as stack:
        stack.enter_context(_repeatable_kernels(hardware))
        stack.enter_context(_quiet_lightning())
        _keep_freed_memory()
        # A forked worker that collected an earlier run's process group would wait for threads that it does not
        # have. It also spares every collection the objects of all the imports.
        gc.freeze()
        stack.callback(gc.unfreeze)
        if hardware.start == "single":
            team = Team(_fabric(hardware, plugins=LightningEnvironment()))
            with _blind_to_other_ranks():
                yield team
            return
        size = hardware.local_workers * hardware.num_nodes
        if dist.is_initialized() and (hardware.start == "fork" or dist.get_world_size() != size):
            raise UserError(
                f"This process is already one of {dist.get_world_size()}, and cannot start a run on {size}. "
                'Use the same devices for every fit in a script, or strategy="ddp_fork" for all of them.'
            )
        environment: ClusterEnvironment
        if hardware.start == "fork":
            environment = stack.enter_context(_forked(size))
        elif hardware.start == "rerun":
            environment = LightningEnvironment()
            if (parent := int(os.environ.setdefault(PARENT_VARIABLE, str(os.getpid())))) != os.getpid():
                stack.enter_context(_tied_to(parent))
        else:
            is_slurm = (launcher() or ("",))[0] == "SLURM"
            environment = SLURMEnvironment(auto_requeue=False) if is_slurm else TorchElasticEnvironment()
        team = Team(_joined(hardware, environment))
        if team.rank:
            stack.enter_context(_leaving_signals_to_rank_zero())
        with _blind_to_other_ranks():
            yield team
        team.close()  # not after a failure, when it would wait for ranks that are still busy


@contextmanager
def _blind_to_other_ranks() -> Iterator[None]:
    """A module that syncs its metrics or gathers its features would wait for ranks that train other clients."""
    with default_process_group(None), patched(rank_zero_only, rank=0):
        yield


def _fabric(hardware: Hardware, **options: Any) -> Fabric:
    return Fabric(accelerator=hardware.accelerator, devices=hardware.devices, **options)


def _joined(hardware: Hardware, environment: ClusterEnvironment) -> Fabric:
    on_gpus = hardware.accelerator == "cuda"
    devices = [
        torch.device("cuda", index % hardware.devices) if on_gpus else torch.device("cpu")
        for index in range(hardware.local_workers)
    ]
    if hardware.num_nodes == 1 and sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # NCCL refuses two ranks on one GPU.
    backend = "nccl" if on_gpus and hardware.workers_per_device == 1 else "gloo"
    kind = DDPWithoutLauncher if hardware.start == "fork" else DDPStrategy
    strategy = kind(parallel_devices=devices, cluster_environment=environment, process_group_backend=backend)
    fabric = _fabric(hardware, strategy=strategy, num_nodes=hardware.num_nodes)
    fabric.launch()
    torch.set_num_threads(1)  # Fabric has just shared out the cores
    return fabric


class _ForkedEnvironment(LightningEnvironment):
    def __init__(self, rank: int, port: int) -> None:
        super().__init__()
        self._rank, self._port = rank, port

    creates_processes_externally = property(lambda self: True)
    main_address = property(lambda self: "127.0.0.1")
    main_port = property(lambda self: self._port)

    def local_rank(self) -> int:
        return self._rank

    def node_rank(self) -> int:
        return 0


@contextmanager
def _forked(size: int) -> Iterator[ClusterEnvironment]:
    """Unlike Fabric's ddp_fork, the caller stays rank 0, so its module, methods and callbacks hold the results."""
    port, parent, variables = find_free_network_port(), os.getpid(), dict(os.environ)
    children: list[int] = []
    sys.stdout.flush()
    sys.stderr.flush()
    for rank in range(1, size):
        if child := os.fork():
            children.append(child)
            continue
        status = 1
        try:
            os.environ["LOCAL_RANK"] = str(rank)
            with _tied_to(parent):
                yield _ForkedEnvironment(rank, port)
            status = 0
        except (WorkerLost, KeyboardInterrupt):
            pass
        except BaseException as error:
            if getattr(error, "from_rank_zero", False):
                status = 0
            else:
                traceback.print_exc()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)
    try:
        with _supervising(children):
            yield _ForkedEnvironment(0, port)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
        for name in ("MASTER_ADDR", "MASTER_PORT", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME"):
            if name in variables:
                os.environ[name] = variables[name]
            else:
                os.environ.pop(name, None)


@contextmanager
def _supervising(children: list[int]) -> Iterator[None]:
    """If a child dies, end the others and raise `WorkerLost` in the main thread, whatever that is doing."""

    def lost(*_: Any) -> None:
        raise WorkerLost("A worker of this run has died: it was killed or ran out of memory.")

    def end_children() -> None:
        while children:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(child := children.pop(), signal.SIGKILL)
                os.waitpid(child, 0)

    def watch(done: threading.Event) -> None:
        for child in list(children):
            ended, status = os.waitpid(child, os.WNOHANG)
            if ended:
                children.remove(child)
            if ended and status:
                end_children()
                if not done.wait(2):  # the broken connection usually raises first
                    _thread.interrupt_main(signal.SIGUSR2)
                if not done.wait(GRACE_SECONDS):
                    print("A worker of this run has died, and rank 0 does not answer.", file=sys.stderr, flush=True)
                    os._exit(1)
                return

    try:
        with handling(lost, signal.SIGUSR2), _polling(watch):
            yield
        while children:  # a clean end: they are leaving by themselves
            os.waitpid(children.pop(), 0)
    finally:
        end_children()


@contextmanager
def _polling(check: Callable[[threading.Event], None]) -> Iterator[None]:
    done = threading.Event()

    def poll() -> None:
        while not done.wait(POLL_SECONDS):
            check(done)

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _tied_to(parent: int) -> Any:
    return _polling(lambda _: None if os.getppid() == parent else os._exit(1))


def _leaving_signals_to_rank_zero() -> Any:
    def leave_later(*_: Any) -> None:
        timer = threading.Timer(GRACE_SECONDS, os._exit, [128 + signal.SIGTERM])
        timer.daemon = True
        timer.start()

    return handling(leave_later, signal.SIGINT, signal.SIGTERM)


@contextmanager
def _repeatable_kernels(hardware: Hardware) -> Iterator[None]:
    """One thread a worker, and deterministic kernels on GPUs: results must not depend on the worker count."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if hardware.accelerator == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = False
            if not torch.are_deterministic_algorithms_enabled():
                stack.callback(torch.use_deterministic_algorithms, False)
                torch.use_deterministic_algorithms(True, warn_only=True)
                # The fused kernels' backward pass is repeatable only without warn_only, under which much else fails.
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                # Filling every new tensor with NaN is a kernel more for each operation.
                switches: Any = torch.utils.deterministic
                stack.callback(setattr, switches, "fill_uninitialized_memory", switches.fill_uninitialized_memory)
                switches.fill_uninitialized_memory = False
        yield


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    with ExitStack() as stack:
        names = [f"{package}.utilities.rank_zero" for package in LIGHTNING_LOGGERS]
        for logger in map(logging.getLogger, ["lightning.fabric.utilities.distributed", *names]):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so every step would fault its gradients in page by page."""
    trim_threshold, mmap_threshold = -1, -3
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(mmap_threshold, 64 << 20)
        mallopt(trim_threshold, 256 << 20)
