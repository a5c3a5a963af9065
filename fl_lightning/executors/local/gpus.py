"""Whether a GPU that the driver lists can run torch's kernels, and whether this process can still fork workers."""

import os
import signal

import torch
from lightning.fabric.accelerators.cuda import num_cuda_devices

from fl_common.errors import UserError

PATIENCE_SECONDS = 60
OTHER_BUILD = "Install a build of torch for an older CUDA (see pytorch.org/get-started)"
CURES = {
    "no kernel image": (
        "This build of torch has no kernels for it. Install one for an older CUDA if the GPU is old, as a V100 is, "
        "or the newest if it is new (see pytorch.org/get-started)"
    ),
    "Error 802": "Install and start nvidia-fabricmanager, in the driver's version",
    "Error 803": "The driver's parts do not match: restart the machine, or install the driver again",
    "Error 804": "Update the NVIDIA driver",
    "too old": f"{OTHER_BUILD}, or update the NVIDIA driver",
    "insufficient": f"{OTHER_BUILD}, or update the NVIDIA driver",
    "not compiled": "Install a CUDA build of torch",
    "out of memory": "Another process fills its memory; see nvidia-smi, or choose others with CUDA_VISIBLE_DEVICES",
    "busy or unavailable": "Another process holds it; see nvidia-smi, or choose others with CUDA_VISIBLE_DEVICES",
}


def check_gpu(index: int) -> None:
    """Run a kernel on it. This process can then no longer fork workers that use CUDA."""
    try:
        torch.cuda.set_device(device := torch.device("cuda", index))
        torch.ones(2, device=device).sum().item()
    except Exception as error:  # torch raises four kinds here
        text = str(error).strip().partition("\n")[0]
        cure = next((cure for sign, cure in CURES.items() if sign in text), "Check the NVIDIA driver with nvidia-smi")
        raise UserError(
            f"GPU {index} is listed, but torch {torch.__version__} cannot use it ({text}). {cure}. "
            "To train without it, use --accelerator cpu."
        ) from error


def forks_work(accelerator: str) -> bool:
    """Where torch sees a GPU, a fork fails once the process has used CUDA or run a backward pass. Only a trial shows
    the latter."""
    if not num_cuda_devices():
        return True
    if accelerator == "cuda" and torch.cuda.is_initialized():
        return False
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    status = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE_SECONDS)
        with torch.enable_grad():
            torch.ones((), requires_grad=True).exp().backward()
        if accelerator == "cuda":
            check_gpu(0)
        status = 0
    finally:
        os._exit(status)
