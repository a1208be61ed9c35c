"""Addresses for storages without data, which cost neither memory nor a share of any limit on it.

Each storage needs addresses of its own, since libraries find tied weights by them. On Linux they
are those of a sparse file in memory: `ulimit -d` does not count a shared mapping, and strict
overcommit counts only the pages that are touched. Code that does touch one finds valid memory.
"""

import mmap
import os
import sys
import threading
import weakref
from collections import defaultdict
from contextlib import suppress

from pytest_gpubudget.model.errors import CannotPredict
from pytest_gpubudget.model.units import format_size

#: Each region is as large as all before it, within these bounds, so that there are few.
_LEAST_REGION_BYTES, _MOST_REGION_BYTES = 2**28, 2**40
#: MAP_NORESERVE, without which Linux refuses a mapping that is larger than the machine.
_NO_RESERVE = 0x4000


class _Regions:
    """Hands out pieces of a few large mappings, and takes them back for the next of their size."""

    def __init__(self) -> None:
        self._spare: defaultdict[int, list[tuple[mmap.mmap, int]]] = defaultdict(list)
        self._region: mmap.mmap | None = None
        self._used_bytes = self._mapped_bytes = 0
        self._lock = threading.RLock()

    def take(self, size_bytes: int) -> memoryview:
        """The piece is taken for as long as the view is alive."""
        rounded = _size_class(size_bytes)
        with self._lock:
            spare = self._spare[rounded]
            region, start = spare.pop() if spare else self._cut(rounded)
        piece = memoryview(region)[start : start + size_bytes]
        weakref.finalize(piece, self._give_back, region, start, rounded).atexit = False
        return piece

    def _cut(self, size_bytes: int) -> tuple[mmap.mmap, int]:
        if self._region is None or self._used_bytes + size_bytes > len(self._region):
            usual = min(max(self._mapped_bytes, _LEAST_REGION_BYTES), _MOST_REGION_BYTES)
            self._region, self._used_bytes = _map(max(size_bytes, usual)), 0
            self._mapped_bytes += len(self._region)
        self._used_bytes += size_bytes
        return self._region, self._used_bytes - size_bytes

    def _give_back(self, region: mmap.mmap, start: int, size_bytes: int) -> None:
        if sys.platform == "linux":
            with suppress(OSError):
                region.madvise(mmap.MADV_REMOVE, start, size_bytes)  # Pages that were touched.
        self._spare[size_bytes].append((region, start))


def _size_class(size_bytes: int) -> int:
    """Whole pages, and at most an eighth more than asked, so that similar sizes share pieces."""
    grain = max(mmap.PAGESIZE, 1 << max(0, size_bytes.bit_length() - 4))
    return -(-size_bytes // grain) * grain


def _map(size_bytes: int) -> mmap.mmap:
    try:
        if sys.platform != "linux":
            return mmap.mmap(-1, size_bytes)
        try:
            region = _map_a_sparse_file(size_bytes)
        except (OSError, AttributeError):  # Under `ulimit -f`, or without memfd_create.
            region = mmap.mmap(-1, size_bytes, flags=mmap.MAP_SHARED | _NO_RESERVE)
        region.madvise(mmap.MADV_DONTDUMP)
        return region
    except (OSError, OverflowError) as error:
        raise CannotPredict(
            f"fake=True needs addresses for its tensors, though no memory, and this process was "
            f"refused {format_size(size_bytes)} more ({error}); is `ulimit -v` set?"
        ) from error


def _map_a_sparse_file(size_bytes: int) -> mmap.mmap:
    descriptor = os.memfd_create("gpubudget-no-data")
    try:
        os.ftruncate(descriptor, size_bytes)
        return mmap.mmap(descriptor, size_bytes)
    finally:
        os.close(descriptor)


take = _Regions().take
