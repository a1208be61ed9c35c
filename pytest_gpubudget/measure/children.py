"""Whether processes that the test starts have tensors on the device, which no figure counts."""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil
from torch.utils.data import get_worker_info

from pytest_gpubudget.devices.backend import Backend
from pytest_gpubudget.system import clock
from pytest_gpubudget.system.patching import patched

_UNCOUNTED = "a child process used torch, and its memory is not counted (profiler.spawn counts it)"
#: A loader's workers fill the host's memory, and the others compile.
_HARMLESS = re.compile(rb"pt_data_worker|compile_worker|cdll\.LoadLibrary")
_IDLE_S = 0.05
_SLOTS = 2**15


class Children:
    """Notices tensors in child processes: a fork says so itself, others are judged from outside."""

    _current: Children | None = None

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        library = rb"libcuda\.so" if backend.device.type == "cuda" else rb"libtorch_python"
        self._has_library = re.compile(rb"^\S+ r-x.*" + library, re.MULTILINE)
        #: Shared with the forks: a mark for each, and in the last byte whether one has allocated.
        self._forks = mmap.mmap(-1, _SLOTS + 1)
        self._cpu_before_s = {pid: _cpu_s(pid) for pid in clock.descendants(os.getpid())}
        self._working: set[int] = set()
        self._loaders: set[int] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        start = BaseProcess.start

        def start_and_note(process: Any) -> None:
            module = getattr(process._target, "__module__", None) or ""
            start(process)
            if module.startswith(("torch.utils.data.", "torchdata.")):
                self._loaders.add(process.pid)

        _follow_forks()
        with patched(Children, "_current", self), patched(BaseProcess, "start", start_and_note):
            yield

    def look(self) -> None:
        for pid in set(clock.descendants(os.getpid())) - self._working - self._loaders:
            with suppress(OSError):
                if _cpu_s(pid) - self._cpu_before_s.get(pid, 0) > _IDLE_S and self._uses_torch(pid):
                    self._working.add(pid)

    def _uses_torch(self, pid: int) -> bool:
        folder = Path("/proc", str(pid))
        if self._forks[pid % _SLOTS] or not self._has_library.search(
            (folder / "maps").read_bytes()
        ):
            return False
        return not any(_HARMLESS.search((folder / n).read_bytes()) for n in ("comm", "cmdline"))

    def uncounted(self) -> str | None:
        self.look()
        return _UNCOUNTED if self._forks[_SLOTS] or self._working - self._loaders else None

    @classmethod
    def _after_fork(cls) -> None:
        if (self := cls._current) is None:
            return
        self._forks[os.getpid() % _SLOTS] = 1
        if (tracker := self._backend.tracker) is None:  # CUDA does not work in a fork.
            return
        tracker.backlog.clear()
        tracker.backlog.limit, enter = 0, tracker.ledger.enter

        def enter_and_tell(*allocation: Any) -> None:
            enter(*allocation)
            if get_worker_info() is None:
                self._forks[_SLOTS] = 1

        tracker.ledger.enter = enter_and_tell  # type: ignore[method-assign,assignment]


@cache
def _follow_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=Children._after_fork)


def _cpu_s(pid: int) -> float:
    with suppress(psutil.Error):
        return float(sum(psutil.Process(pid).cpu_times()[:2]))
    return 0.0
