"""Weights in a memory-mapped file, as transformers loads them, of which torch can make no copy on write."""

import ctypes
import mmap
import sys

from torch import Tensor, nn

from fl_common.isolation import is_large_and_frozen
from fl_common.torch_internals import copy_on_write

PAGE_OUT = 21  # Linux's MADV_PAGEOUT


def move_into_own_memory(module: nn.Module) -> None:
    for parameter in filter(is_large_and_frozen, module.parameters()):
        if copy_on_write(parameter) is None:
            mapped, parameter.data = parameter.data, parameter.data.clone()
            _page_out(mapped)


def _page_out(tensor: Tensor) -> None:
    """The file stays mapped until its last tensor goes, and would be a second copy until then. No value is lost."""
    if sys.platform == "linux" and tensor.is_cpu:
        offset = tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() - offset), ctypes.c_size_t(tensor.nbytes + offset)
        ctypes.CDLL(None).madvise(start, length, PAGE_OUT)
