"""`fl-lightning doctor`: checks of a machine, each failure with its cure."""

import multiprocessing
import os
import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import psutil
from packaging.requirements import Requirement

from fl_common.errors import UserError

OK, NOTE, FAILED = "ok", "note", "FAILED"
SHOWN_VERSIONS = ("fl-lightning", "torch", "lightning", "wandb")
LEAST_SHARED_MEMORY, LEAST_DISK = 1e9, 3e9
GPU_SECONDS, WANDB_SECONDS, RUN_SECONDS = 20, 8, 30
GLOO_CURE = "Set GLOO_SOCKET_IFNAME to an interface that all nodes reach, and open the firewall between them."
NCCL_CURE = "Run again with NCCL_DEBUG=INFO, and try NCCL_P2P_DISABLE=1, NCCL_IB_DISABLE=1 or NCCL_SOCKET_IFNAME."


@dataclass(frozen=True)
class Finding:
    status: str
    subject: str
    text: str


def run_doctor(accelerator: str, devices: str) -> None:
    failed = []
    is_first = not int(os.environ.get("RANK") or os.environ.get("SLURM_PROCID") or 0)
    for finding in _findings(accelerator, devices):
        if is_first or finding.status == FAILED:
            where = "" if is_first else f"On {platform.node()}: "
            print(f"{finding.status:<7}{finding.subject:<15}{where}{finding.text}", flush=True)
        failed += [finding.subject] * (finding.status == FAILED)
    if failed:
        print(f"Failed: {', '.join(failed)}.", flush=True)
        sys.exit(1)
    if is_first:
        print("This machine is ready.")


def _findings(accelerator: str, devices: str) -> Iterator[Finding]:
    yield _versions()
    try:
        import_module("fl_lightning.commands.trial_run")
    except Exception as error:
        cure = "Install torch and torchvision again, in one pip command, so that their builds match."
        yield Finding(FAILED, "imports", f"{type(error).__name__}: {error}. {cure}")
        return
    from lightning.fabric.accelerators.cuda import num_cuda_devices

    from fl_lightning.commands import trial_run

    gpus = 0 if accelerator == "cpu" else num_cuda_devices()
    yield _driver(gpus, accelerator)
    on_gpus = [_gpu(index) for index in trial_run.gpus_to_check(gpus, devices)]
    yield from on_gpus
    yield _shared_memory(gpus)
    yield _cache()
    yield _wandb()
    if any(finding.status == FAILED for finding in on_gpus):
        yield Finding(NOTE, "workers", "Not checked, since a GPU has failed.")
    else:
        yield from _workers(trial_run.layout(gpus, devices))


def _versions() -> Finding:
    faults = []
    for wanted in map(Requirement, metadata.requires("fl-lightning") or ()):
        with suppress(metadata.PackageNotFoundError):
            if wanted.marker or wanted.specifier.contains(metadata.version(wanted.name), prereleases=True):
                continue
        faults.append(f'"{wanted}"')
    if faults:
        return Finding(FAILED, "versions", f"Missing or too old. Run: pip install {' '.join(faults)}")
    shown = ", ".join(f"{name} {metadata.version(name)}" for name in SHOWN_VERSIONS)
    return Finding(OK, "versions", f"Python {platform.python_version()}, {shown}")


def _driver(gpus: int, accelerator: str) -> Finding:
    import torch

    build = f"torch is built for CUDA {torch.version.cuda}" if torch.version.cuda else "torch is built without CUDA"
    if gpus:
        return Finding(OK, "driver", f"It lists {gpus} GPU{'s' * (gpus > 1)}; {build}.")
    if accelerator == "cpu":
        return Finding(NOTE, "driver", "Not checked, under --accelerator cpu.")
    cure = "If there is one, check nvidia-smi and CUDA_VISIBLE_DEVICES, and install a CUDA build of torch."
    return Finding(FAILED if accelerator == "gpu" else NOTE, "driver", f"No GPU is visible; {build}. {cure}")


def _gpu(index: int) -> Finding:
    from fl_lightning.commands.trial_run import describe_gpu

    answers, fault = _apart(partial(describe_gpu, index), GPU_SECONDS)
    return Finding(FAILED, f"GPU {index}", fault) if fault else Finding(OK, f"GPU {index}", answers[0])


def _shared_memory(gpus: int) -> Finding:
    if not Path("/dev/shm").is_dir():
        return Finding(NOTE, "shared memory", "This system has no /dev/shm.")
    text = f"{(free := shutil.disk_usage('/dev/shm').free) / 1e9:.2f} GB free in /dev/shm."
    if free >= LEAST_SHARED_MEMORY:
        return Finding(OK, "shared memory", text)
    cure = "NCCL needs about 1 GB there for several GPUs: start the container with --shm-size=2g."
    return Finding(FAILED if gpus > 1 else NOTE, "shared memory", f"{text} {cure}")


def _cache() -> Finding:
    from fl_lightning.data.decoding import cache_folder

    folder, cure = cache_folder(), "Point FL_LIGHTNING_CACHE at another disk."
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return Finding(FAILED, "cache", f"Cannot write to {folder}: {error.strerror}. {cure}")
    text = f"{(free := shutil.disk_usage(folder).free) / 1e9:.1f} GB free in {folder}"
    if free < LEAST_DISK:
        return Finding(FAILED, "cache", f"{text}, and a recipe needs about {LEAST_DISK / 1e9:.0f}. {cure}")
    return Finding(OK, "cache", text)


def _log_in(report: Callable[[Any], None]) -> None:
    import wandb

    wandb.setup(wandb.Settings(silent=True))
    report(wandb.login(prompt=False, verify=True))


def _wandb() -> Finding:
    if (mode := os.environ.get("WANDB_MODE", "online")) != "online":
        return Finding(NOTE, "W&B", f"Not checked, since WANDB_MODE is {mode}.")
    answers, fault = _apart(_log_in, WANDB_SECONDS)
    if fault:
        return Finding(FAILED, "W&B", f"{fault} Check the network, or run `wandb login --relogin`.")
    if not answers[0]:
        return Finding(NOTE, "W&B", "No login, so runs are logged offline. To log them online, run `wandb login`.")
    return Finding(OK, "W&B", "The server accepts the key.")


def _workers(layout: dict[str, Any]) -> Iterator[Finding]:
    from fl_lightning.commands import trial_run

    # Many GPUs, and other nodes, take longer to join.
    is_large = layout["num_nodes"] > 1 or layout["accelerator"] == "gpu"
    answers, fault = _apart(partial(trial_run.on_all_workers, layout), RUN_SECONDS * (3 if is_large else 1))
    done = dict(answers)
    for subject in ("gloo", "NCCL"):
        if done.get(subject):
            yield Finding(OK, subject, f"A sum over {done[subject]} workers is right.")
        elif subject in done:
            yield Finding(NOTE, subject, "Not checked: it is used only between GPUs that have a worker each.")
        elif fault:  # only rank 0 hears of the sums
            # Workers on GPUs join through NCCL first, so that may be what has failed.
            cures = [GLOO_CURE] * (subject == "gloo") + [NCCL_CURE] * (layout["accelerator"] == "gpu")
            yield Finding(FAILED, subject, " ".join([fault, *cures]))
            return
    alone, fault = ([], fault) if fault else _apart(partial(trial_run.on_one_worker, layout), RUN_SECONDS)
    if fault:
        yield Finding(FAILED, "same bits", f"{fault} Try --accelerator cpu, to see whether the GPUs are at fault.")
    elif alone[0] != done["weights"]:
        cure = "Use devices of one kind, with one version of torch; CUDA_VISIBLE_DEVICES chooses among GPUs."
        yield Finding(FAILED, "same bits", f"A tiny run's weights differ between one worker and all. {cure}")
    else:
        yield Finding(OK, "same bits", "A tiny run ends in the same weights on one worker and on all.")


def _apart(check: Callable[[Callable[[Any], None]], None], seconds: float) -> tuple[list[Any], str]:
    """Run a check in a process of its own, since a fault here is often a hang or a crash. Returns what it has
    reported, and why it has failed, if it has."""
    context: Any = multiprocessing.get_context("fork" if hasattr(os, "fork") else "spawn")
    receiving, sending = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(check, sending))
    process.start()
    sending.close()
    answers: list[Any] = []
    deadline = time.monotonic() + seconds
    try:
        while receiving.poll(max(0, deadline - time.monotonic())):
            has_ended, content = receiving.recv()
            if has_ended:
                return answers, content
            answers.append(content)
        return answers, f"No answer within {seconds:.0f} s."
    except EOFError:
        return answers, "The check's process has crashed."
    finally:
        with suppress(psutil.Error):
            for member in psutil.Process(process.pid).children(recursive=True):
                member.kill()
        process.kill()
        process.join()


def _answer(check: Callable[[Callable[[Any], None]], None], pipe: Any) -> None:
    try:
        check(lambda content: pipe.send((False, content)))
    except Exception as error:
        text = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        pipe.send((True, " ".join(text.split())[:600].rstrip(".") + "."))
    else:
        pipe.send((True, ""))
