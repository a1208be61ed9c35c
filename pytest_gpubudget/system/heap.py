"""Keeping glibc's allocator from deciding how long a step takes.

glibc adapts to what a process has freed so far. Depending on that history, the same step either
reuses its memory or has the kernel map and zero it anew each time, at a very different speed.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from pytest_gpubudget.model.units import MIB

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
MAPPED_BYTES = 32 * MIB

# glibc's settings cannot be read back. These are the ones that it adapts to by itself.
_ORDINARY = {_TRIM_THRESHOLD: 64 * MIB, _MMAP_THRESHOLD: MAPPED_BYTES, _MMAP_MAX: 65536}


def reset() -> None:
    """The same settings, and no free memory kept resident, whatever ran before."""
    if libc := _glibc():
        for parameter, value in _ORDINARY.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)


@contextmanager
def retaining(large_too: bool = False) -> Iterator[None]:
    """Freed memory is kept for the next step, as a GPU's caching allocator would keep it.

    But not buffers that glibc always maps: small objects split their gaps, and the heap grows.
    """
    if libc := _glibc():
        settings = _ORDINARY | {_TRIM_THRESHOLD: -1} | ({_MMAP_MAX: 0} if large_too else {})
        for parameter, value in settings.items():
            libc.mallopt(parameter, value)
    try:
        yield
    finally:
        reset()


class _Usage(ctypes.Structure):
    """struct mallinfo2."""

    _fields_ = (("figures", ctypes.c_size_t * 10),)


def used_bytes() -> int | None:
    """What malloc has handed out. Resident memory also moves when nothing is allocated."""
    read = getattr(_glibc(), "mallinfo2", None)
    if read is None:
        return None
    read.restype = _Usage
    figures = read().figures
    return int(figures[4] + figures[7])  # In mappings of their own, and in the arenas.


@cache
def _glibc() -> ctypes.CDLL | None:
    """None on other C libraries, and where the user has tuned the allocator."""
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_TRIM", "MALLOC_MMAP")) for name in os.environ
    )
    return None if tuned or platform.libc_ver()[0] != "glibc" else ctypes.CDLL(None)
