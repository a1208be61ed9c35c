"""Resident host memory of this process and its children."""

import itertools
import re
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import psutil

from pytest_gpubudget.system import clock
from pytest_gpubudget.system.processes import in_background

_EXACT_INTERVAL_S = 0.005
_ROUGH_INTERVAL_S = 0.1
#: Children are slow to list and to read, so only one sample in this many includes them.
_CHILDREN_EVERY = 4


class HostMemory:
    """The peak growth of resident memory since this object was made.

    With `exact`, for a test that has a ceiling on it, samples are frequent and the kernel's own
    high-water mark is used, which misses no spike.
    """

    def __init__(self, exact: bool, look_at_children: Callable[[], None]) -> None:
        self._look_at_children = look_at_children
        self._exact = exact
        self._process = psutil.Process()
        self._has_mark = False
        self._children_at_start = self._read_children()
        self._children_bytes = 0
        self._peak_bytes = 0
        self._start_bytes = self._read_own()
        self.paused = False

    def sampling(self) -> AbstractContextManager[None]:
        return in_background("host", self._sample_until)

    def _sample_until(self, done: threading.Event) -> None:
        interval_s = _EXACT_INTERVAL_S if self._exact else _ROUGH_INTERVAL_S
        for count in itertools.count(1):
            if done.wait(interval_s):
                return
            if not self.paused:
                self.sample(children=count % _CHILDREN_EVERY == 0)

    def sample(self, children: bool) -> None:
        if children:
            self._look_at_children()
            self._children_bytes = sum(
                max(0, size - self._children_at_start.get(pid, 0))
                for pid, size in self._read_children().items()
            )
        growth = self._read_own() - self._start_bytes + self._children_bytes
        self._peak_bytes = max(self._peak_bytes, growth)

    def peak_bytes(self) -> int:
        self.sample(children=self._exact)
        if self._has_mark:
            marked = _kernel_figure("VmHWM") - _kernel_figure("RssFile") - self._start_bytes
            self._peak_bytes = max(self._peak_bytes, marked)
        return self._peak_bytes

    def reset_peak(self) -> None:
        self._peak_bytes = 0
        if self._exact:
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")
                self._has_mark = True

    def _read_own(self) -> int:
        """Leaves out mapped files: library code is paged in by whichever test needs it first."""
        return int(self._process.memory_info().rss) - _kernel_figure("RssFile")

    def _read_children(self) -> dict[int, int]:
        """Unique memory only, since a forked loader shares most of its pages with this process."""
        sizes = {}
        for pid in clock.descendants(self._process.pid):
            with suppress(psutil.Error):
                child = psutil.Process(pid)
                try:
                    sizes[child.pid] = child.memory_full_info().uss
                except psutil.AccessDenied:
                    sizes[child.pid] = child.memory_info().rss
        return sizes


def _kernel_figure(name: str) -> int:
    """Bytes, from Linux's account of this process; 0 elsewhere."""
    try:
        status = Path("/proc/self/status").read_bytes()
    except OSError:
        return 0
    match = re.search(rb"^%b:\s*(\d+) kB" % name.encode(), status, re.MULTILINE)
    return int(match[1]) * 1024 if match else 0
