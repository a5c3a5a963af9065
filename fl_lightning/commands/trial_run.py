"""The doctor's work on devices: kernels on each GPU, sums over the workers, and a tiny run."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import TensorDataset

from fl_common.errors import UserError
from fl_common.isolation import own_randomness
from fl_lightning.executors.local.gpus import check_gpu
from fl_lightning.executors.local.hardware import launcher, local_rank
from fl_lightning.experiment.models import Classifier
from fl_lightning.trainer import FederatedTrainer

Report = Callable[[Any], None]
SUMMED_VALUES = 1 << 20  # NCCL takes other paths for a few bytes


def gpus_to_check(gpus: int, devices: str) -> Sequence[int]:
    """Under a launcher, each process checks its own."""
    if gpus and launcher():
        return [local_rank() % gpus]
    return range(min(gpus, int(devices)) if devices.isdecimal() else gpus)


def describe_gpu(index: int, report: Report) -> None:
    check_gpu(index)
    images = torch.ones(1, 2, 4, 4, device=torch.device("cuda", index))
    if float((F.conv2d(images, images).flatten(1) @ images[0, 0, :1]).sum()) != 4 * 32:  # cuDNN, then cuBLAS
        raise UserError("This GPU gives wrong results. Have it checked, or leave it out with CUDA_VISIBLE_DEVICES.")
    free, total = torch.cuda.mem_get_info(index)
    report(f"It runs torch's kernels, cuDNN and cuBLAS; {free / 1e9:.0f} of {total / 1e9:.0f} GB are free.")


def layout(gpus: int, devices: str) -> dict[str, Any]:
    """The trainer's arguments for all devices. One device is shared by two workers, to have something to compare."""
    options: dict[str, Any] = {"accelerator": "gpu" if gpus else "cpu", "devices": devices, "num_nodes": 1}
    if outside := launcher():
        return options | {"num_nodes": outside.size // (outside.per_node or outside.size)}
    options["devices"] = (gpus or 2) if devices == "auto" else devices
    return options | {"workers_per_device": 2 if str(options["devices"]) == "1" else 1}


def on_all_workers(options: dict[str, Any], report: Report) -> None:
    report(("weights", _train(options, [_Sums(report)])))


def on_one_worker(options: dict[str, Any], report: Report) -> None:
    # This process is on its own now.
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "SLURM_STEP_NUM_TASKS", "PMI_SIZE"):
        os.environ.pop(name, None)
    report(_train({"accelerator": options["accelerator"], "devices": 1}, []))


def _train(options: dict[str, Any], callbacks: list[Callback]) -> str:
    with own_randomness(0):
        layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(144, 3)
        clients = [TensorDataset(torch.randn(16, 1, 8, 8), torch.arange(16) % 3) for _ in range(16)]
    trainer = FederatedTrainer(2, strategy="ddp_fork", callbacks=callbacks, enable_progress_bar=False, **options)
    trainer.fit(Classifier(nn.Sequential(*layers), lr=0.1), clients)
    return str(trainer.summary["weights_sha256"])


class _Sums(Callback):
    """On rank 0, before the rounds."""

    def __init__(self, report: Report) -> None:
        self.report = report

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        for backend in ("gloo", "NCCL"):
            self.report((backend, trainer.run_on_workers(_add_up, backend)[0]))


def _add_up(worker: Any, backend: str) -> int:
    """Returns the number of workers, or 0 if they do not use this backend."""
    team, count = worker.team, int(worker.world_size)
    if backend == "NCCL" and team.backend != "nccl":
        return 0
    values = torch.full([SUMMED_VALUES], worker.rank + 1, device=team.device if backend == "NCCL" else "cpu")
    team.add_up_everywhere(values)
    if not bool((values == count * (count + 1) // 2).all()):
        raise UserError(f"A sum over {backend} is wrong.")
    return count
