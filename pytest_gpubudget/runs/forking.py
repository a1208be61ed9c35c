"""When a process can be forked, and doing it."""

from __future__ import annotations

import ctypes
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress

import psutil

#: The status of a fork whose work has returned. Not 0, which a test could exit with.
DONE = 77


def prepare() -> bool:
    """Whether this process may be forked now."""
    if sys.platform != "linux" or any(map(_is_users, threading.enumerate())):
        return False
    with suppress(AttributeError):
        # A fork would wait for ever on the OpenMP threads that imports have started.
        ctypes.CDLL(None).omp_pause_resource_all(1)
    return True


def _is_users(thread: threading.Thread) -> bool:
    """A fork loses threads, which the user's code would miss, and plugins and tqdm do not."""
    module = getattr(getattr(thread, "_target", None) or thread, "__module__", None) or ""
    is_foreign = isinstance(thread, threading._DummyThread)  # As pytest-xdist's.
    return not (
        thread is threading.current_thread()
        or is_foreign
        or module.startswith(("pytest_", "tqdm."))
    )


def in_fork(work: Callable[[], None]) -> tuple[int, int]:
    """The fork's process id and its exit status."""
    seeded = random.getstate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
        pid = os.fork()
    if pid:
        return pid, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 1
    try:
        random.setstate(seeded)  # A fork reseeds it, which undoes a seed set on import.
        work()
        status = DONE
    finally:
        os._exit(status)


def kill_descendants(pid: int) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
