"""Make CPU step times steadier by reusing freed memory, as CUDA's caching allocator does."""

import ctypes
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Stop glibc from returning freed tensors to the kernel, for the rest of the process.

    Otherwise a step faults its activations in again page by page, which can take longer than the
    arithmetic and varies from run to run. Tensor bytes, which the budgets count, do not change.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
