"""Starting a run's processes through Fabric."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import lightning.fabric
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    KubeflowEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.utilities import rank_zero_only

from fl_common.console import quiet_lightning
from fl_common.errors import UserError
from fl_common.isolation import patched
from fl_common.lightning_internals import DDPWithoutLauncher, sparing_plugin_search
from fl_common.torch_internals import default_process_group
from fl_lightning.executors.local import children, spawning
from fl_lightning.executors.local.gpus import forks_work
from fl_lightning.executors.local.hardware import PARENT_VARIABLE, Hardware, launcher
from fl_lightning.executors.local.kernels import keep_freed_memory, repeatable_kernels
from fl_lightning.executors.local.network import choose_interface
from fl_lightning.executors.local.team import Team

_workers_are_gone = False  # rank 0 has ended workers that it cannot start again


@contextmanager
def launched(hardware: Hardware, join: Callable[[], None]) -> Iterator[Team]:
    """Enter the block in every process of the run. Processes that rank 0 has started end with it.

    Where they cannot be forked, each calls a copy of `join`, which must lead here again.
    """
    global _workers_are_gone
    with ExitStack() as stack:
        stack.enter_context(repeatable_kernels(hardware.accelerator))
        stack.enter_context(quiet_lightning())
        keep_freed_memory()
        # A forked worker that collected an earlier run's process group would wait for threads that it does not
        # have. It also spares every collection the objects of all the imports.
        gc.freeze()
        stack.callback(gc.unfreeze)
        if hardware.start == "single":
            team = Team(_fabric(hardware, plugins=LightningEnvironment()))
            with _blind_to_other_ranks():
                yield team
            return
        if _workers_are_gone:
            raise UserError("An earlier fit was stopped, which ended this script's workers. Run the script again.")
        size = hardware.local_workers * hardware.num_nodes
        if dist.is_initialized() and (hardware.start == "fork" or dist.get_world_size() != size):
            raise UserError(
                f"This process is already one of {dist.get_world_size()} in a process group, so it cannot start a run "
                f'on {size} processes. Use the same devices for every fit in a script, or strategy="ddp_fork" for all '
                "of them."
            )
        environment: ClusterEnvironment
        if hardware.start == "fork":
            environment = stack.enter_context(_own_workers(hardware, join))
        elif hardware.start == "rerun":
            environment = LightningEnvironment()
            _forget_preset_rank()
            if (parent := int(os.environ.setdefault(PARENT_VARIABLE, str(os.getpid())))) != os.getpid():
                stack.enter_context(children.tied_to(parent))
        else:
            environment = _launchers_environment(hardware)
        team = Team(_joined(hardware, environment))
        stack.callback(team.release_groups)
        if team.rank:
            stack.enter_context(children.leaving_signals_to_rank_zero())
        # Fabric would kill rank 0 for a worker's bad status. A launcher must not take a stopped run for a success.
        is_rank_zeros = hardware.start != "external" and hardware.num_nodes == 1
        try:
            with team.ending_together(status=0 if is_rank_zeros else 1), _blind_to_other_ranks():
                yield team
        finally:
            _workers_are_gone = team.is_broken_up and hardware.start != "fork"


def _forget_preset_rank() -> None:
    """A Kubeflow pod has RANK=0 and WORLD_SIZE=1. Fabric's workers would inherit that rank."""
    os.environ.pop("RANK", None)
    if os.environ.get("WORLD_SIZE") == "1":
        os.environ.pop("LOCAL_RANK", None)  # Fabric would wait for someone else to start the workers


def _launchers_environment(hardware: Hardware) -> ClusterEnvironment:
    outside = launcher()
    assert outside is not None
    if outside.name == "SLURM":
        return _SlurmTasks(hardware.local_workers)
    return KubeflowEnvironment() if outside.name == "Kubeflow" else TorchElasticEnvironment()


class _SlurmTasks(SLURMEnvironment):
    def __init__(self, per_node: int) -> None:
        # Lightning insists on this variable, which --ntasks does not set. `Hardware.choose` has checked the number.
        os.environ["SLURM_NTASKS_PER_NODE"] = str(per_node)
        super().__init__(auto_requeue=False)
        self._per_node = per_node

    def global_rank(self) -> int:
        """The first node has the first ranks, even where SLURM deals out its tasks in turn."""
        return self.node_rank() * self._per_node + self.local_rank()


def _own_workers(hardware: Hardware, join: Callable[[], None]) -> AbstractContextManager[ClusterEnvironment]:
    if place := spawning.own_place():
        return children.as_child(*place)
    if forks_work(hardware.accelerator):
        return children.forked(hardware.local_workers)
    return children.spawned(hardware.local_workers, join)


@contextmanager
def _blind_to_other_ranks() -> Iterator[None]:
    """A module that syncs its metrics or gathers its features would wait for ranks that train other clients."""
    with default_process_group(None), patched(rank_zero_only, rank=0):
        yield


def _fabric(hardware: Hardware, **options: Any) -> Fabric:
    with sparing_plugin_search(lightning.fabric):
        return Fabric(accelerator=hardware.accelerator, devices=hardware.devices, **options)


def _joined(hardware: Hardware, environment: ClusterEnvironment) -> Fabric:
    on_gpus = hardware.accelerator == "cuda"
    devices = [
        torch.device("cuda", index % hardware.devices) if on_gpus else torch.device("cpu")
        for index in range(hardware.local_workers)
    ]
    choose_interface(hardware.num_nodes, environment.main_address)
    kind = DDPWithoutLauncher if hardware.start == "fork" else DDPStrategy
    strategy = kind(parallel_devices=devices, cluster_environment=environment, process_group_backend=hardware.backend)
    fabric = _fabric(hardware, strategy=strategy, num_nodes=hardware.num_nodes)
    fabric.launch()
    torch.set_num_threads(1)  # Fabric has just shared out the cores
    return fabric
