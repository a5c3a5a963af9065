"""How torch and the allocator are set up for the length of a run."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fl_common.isolation import patched
from fl_common.torchmetrics_internals import counting_without_a_mesh


@contextmanager
def repeatable_kernels(accelerator: str) -> Iterator[None]:
    """One thread a worker, and deterministic kernels on GPUs: results must not depend on the worker count."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        if accelerator == "cpu":
            # Adam and Lightning would start CUDA to ask it something, which fails on a GPU that torch cannot use.
            stack.enter_context(patched(torch.cuda, is_available=lambda: False))
        else:
            stack.enter_context(counting_without_a_mesh())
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


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so every step would fault its gradients in page by page."""
    trim_threshold, mmap_threshold = -1, -3
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(mmap_threshold, 64 << 20)
        mallopt(trim_threshold, 256 << 20)


def _precision_owners() -> list[Any]:
    backends: Any = torch.backends
    return [backends, backends.cuda.matmul, backends.cudnn, backends.cudnn.conv, backends.cudnn.rnn]


def read_switches() -> dict[str, Any]:
    """torch's global settings on which the bits depend, for `write_switches` in a new process."""
    is_strict = (
        torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    switches: dict[str, Any] = {"dtype": torch.get_default_dtype(), "deterministic": is_strict}
    switches["precisions"] = [owner.fp32_precision for owner in _precision_owners()]
    with suppress(RuntimeError):  # the older switches refuse to be read once the newer have been set apart from them
        switches["matmul"] = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        switches["cudnn"] = torch.backends.cudnn.allow_tf32
    return switches


def write_switches(switches: dict[str, Any]) -> None:
    torch.set_default_dtype(switches["dtype"])
    if switches["deterministic"]:
        torch.use_deterministic_algorithms(True)
    if "matmul" in switches:
        torch.set_float32_matmul_precision(switches["matmul"])
    if "cudnn" in switches:
        torch.backends.cudnn.allow_tf32 = switches["cudnn"]
    for owner, precision in zip(_precision_owners(), switches["precisions"], strict=True):
        if owner.fp32_precision != precision:
            owner.fp32_precision = precision
