"""Which devices a run uses, and who starts its processes."""

import os
import re
import sys
from dataclasses import dataclass

import torch.distributed as dist
from lightning.fabric.accelerators.cuda import num_cuda_devices
from lightning.fabric.plugins.environments import SLURMEnvironment

from fl_common.errors import UserError, check_choice, check_count
from fl_common.limits import check_workers, core_count
from fl_lightning.executors.local.gpus import check_gpu, forks_work

PARENT_VARIABLE = "FL_LIGHTNING_PARENT"  # the process that had Fabric start the others
PRECISIONS = {"32-true": "32-true", "32": "32-true", "bf16-mixed": "bf16-mixed", "bf16": "bf16-mixed"}


@dataclass(frozen=True)
class Launcher:
    """The outside program that has started every process of the run."""

    name: str  # "torchrun", "Kubeflow" or "SLURM"
    size: int
    is_first: bool  # whether this process is rank 0
    per_node: int | None  # None if it does not say


def launcher() -> Launcher | None:
    environ = os.environ
    size = int(environ.get("WORLD_SIZE", 1))
    # A lone Kubeflow pod has RANK=0 and WORLD_SIZE=1 too, but is free to start workers.
    if "RANK" in environ and (size > 1 or "TORCHELASTIC_RUN_ID" in environ):
        is_first = int(environ["RANK"]) == 0
        if "LOCAL_RANK" not in environ:
            return Launcher("Kubeflow", size, is_first, per_node=1)
        return Launcher("torchrun", size, is_first, int(environ.get("LOCAL_WORLD_SIZE", 0)) or None)
    # Only srun sets the step's variables. Without it, a batch script is one process, however many tasks it asks for.
    if (size := int(environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1 and SLURMEnvironment.detect():
        return Launcher("SLURM", size, int(environ["SLURM_PROCID"]) == 0, _tasks_per_node())
    if int(environ.get("OMPI_COMM_WORLD_SIZE") or environ.get("PMI_SIZE") or 1) > 1:
        raise UserError("mpirun is not supported, since every process would act as rank 0. Use torchrun or srun.")
    return None


def _tasks_per_node() -> int:
    written = os.environ["SLURM_STEP_TASKS_PER_NODE"]  # such as 4(x2),3
    counts = set(re.sub(r"\(x\d+\)", "", written).split(","))
    if len(counts) > 1:
        raise UserError(
            f"SLURM has spread the tasks unevenly over the nodes ({written}). "
            "Ask for --nodes and --ntasks-per-node instead of --ntasks."
        )
    return int(counts.pop())


def is_follower() -> bool:
    """Whether this process is a rank other than 0, as far as is known before a launch."""
    if outside := launcher():
        return not outside.is_first
    return any(int(os.environ.get(name, 0)) > 0 for name in ("LOCAL_RANK", "NODE_RANK"))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)


def _can_rerun_script() -> bool:
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", "")
    in_test_runner = "pytest" in sys.modules and "PYTEST_CURRENT_TEST" in os.environ and "_pytest.main" in sys.modules
    return os.path.isfile(path) and not (in_test_runner or "ipykernel" in sys.modules or hasattr(sys, "ps1"))


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    devices: int
    workers_per_device: int
    num_nodes: int
    precision: str
    start: str  # "single", "external", "rerun", or "fork", which falls back on new processes

    @classmethod
    def choose(
        cls,
        accelerator: str,
        devices: int | str,
        workers_per_device: int,
        num_nodes: int,
        precision: str | int,
        strategy: str,
    ) -> "Hardware":
        check_choice("accelerator", accelerator, ("auto", "cpu", "gpu", "cuda"))
        if str(precision).startswith("16"):
            raise UserError(
                f"precision {precision} is not supported, since it needs gradient scaling. Give bf16-mixed."
            )
        check_choice("precision", str(precision), PRECISIONS)
        check_choice("strategy", strategy, ("auto", "ddp", "ddp_fork"))
        check_count("workers_per_device", workers_per_device)
        check_count("num_nodes", num_nodes)
        gpus = 0 if accelerator == "cpu" else num_cuda_devices()
        if accelerator in ("gpu", "cuda") and not gpus:
            raise UserError(f"accelerator={accelerator!r}, but this machine has no CUDA GPU. Use --accelerator cpu.")
        outside = launcher()
        if devices in ("auto", -1):
            devices = max(1, outside.size // (num_nodes * workers_per_device)) if outside else gpus or core_count()
        devices = int(devices) if isinstance(devices, str) and devices.isdecimal() else devices
        check_count("devices", devices)
        devices = int(devices)
        local = devices * workers_per_device
        if outside:
            _check_outside_launch(outside, local, num_nodes)
        if gpus and devices > gpus:
            raise UserError(_too_few_gpus(devices, gpus, outside))
        check_workers(local)
        if outside and outside.size > 1:
            start = "external"
        elif num_nodes > 1 and not {"NODE_RANK", "MASTER_ADDR", "MASTER_PORT"} <= set(os.environ):
            raise UserError(
                f"num_nodes={num_nodes}, but nothing tells this process its rank, so each node would act as rank 0. "
                "Start it with torchrun or srun."
            )
        elif local * num_nodes == 1:
            start = "single"
        else:
            forks = strategy == "ddp_fork" or (strategy == "auto" and not _can_rerun_script())
            start = "fork" if forks and num_nodes == 1 else "rerun"
        if start == "fork" and not hasattr(os, "fork"):
            raise UserError(
                "This system cannot fork, so only a script can have several workers. Run your code as a script, or "
                "use devices=1."
            )
        if gpus and not (start == "fork" and forks_work("cuda")):
            check_gpu(local_rank() % devices)
        return cls("cuda" if gpus else "cpu", devices, workers_per_device, num_nodes, PRECISIONS[str(precision)], start)

    @property
    def local_workers(self) -> int:
        return self.devices * self.workers_per_device

    @property
    def backend(self) -> str:
        """NCCL refuses two ranks on one GPU, and Windows has none."""
        takes_nccl = self.accelerator == "cuda" and self.workers_per_device == 1 and dist.is_nccl_available()
        return "nccl" if takes_nccl else "gloo"

    def describe(self) -> str:
        count = self.local_workers * self.num_nodes
        nodes = f" on {self.num_nodes} nodes" if self.num_nodes > 1 else ""
        if self.accelerator == "cpu":
            return f"{count} CPU worker{'s' * (count > 1)}{nodes} (no GPU in use)"
        gpus = self.devices * self.num_nodes
        return f"{count} worker{'s' * (count > 1)} on {gpus} GPU{'s' * (gpus > 1)}{nodes}"


def _check_outside_launch(outside: Launcher, local: int, num_nodes: int) -> None:
    per_node = outside.per_node or max(outside.size // num_nodes, 1)
    if (local, local * num_nodes) != (per_node, outside.size):
        raise UserError(
            f"{outside.name} started {outside.size} processes, {per_node} on each node, but the settings say {local} "
            f"on each of {num_nodes} nodes. Pass --devices {per_node} --num-nodes {outside.size // per_node}."
        )


def _too_few_gpus(devices: int, gpus: int, outside: Launcher | None) -> str:
    if outside and outside.name == "SLURM":
        return (
            f"Each task must see all {devices} GPUs of its node, or NCCL cannot connect them, but SLURM shows this one "
            f"{gpus}. Ask for --gpus-per-node={devices}, without --gpus-per-task or --gpu-bind. "
            "To share GPUs, use --workers-per-device."
        )
    return f"devices={devices}, but this machine has {gpus} GPUs. To share them, use --workers-per-device."
