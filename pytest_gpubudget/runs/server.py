"""A worker's side: answering requests, each in a process of its own where that is safe."""

from __future__ import annotations

import ctypes
import gc
import os
import random
import shutil
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from pytest_gpubudget.errors import RunError
from pytest_gpubudget.runs.channel import TURN, Channel

# Not 0, which a test could exit with.
_DONE = 77
_PROBE_TIMEOUT_S = 30


class Server:
    def __init__(self, pipes: tuple[int, int], folders: Sequence[Path]) -> None:
        self._folders = folders
        # A forked run has no reader thread, so its turns reach it through a pipe.
        self._turns, grant = os.pipe()
        self._channel = Channel(
            os.fdopen(pipes[0], "rb"),
            os.fdopen(pipes[1], "wb"),
            on_turn=lambda: os.write(grant, b"."),
            on_close=self._die,
        )

    def wait_for_turn(self) -> None:
        self._channel.send(TURN)
        os.read(self._turns, 1)

    def _die(self) -> NoReturn:
        """pytest has gone, perhaps by SIGKILL: take this worker's processes and folders along."""
        with suppress(psutil.Error):
            for child in psutil.Process().children(recursive=True):
                child.kill()
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)
        if hasattr(os, "killpg"):
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    def serve(self, answer: Callable[[Any], object], probe: Callable[[], None]) -> NoReturn:
        """`probe` does a little of all that could hang or fail in a forked process."""
        try:
            may_fork = self._channel.receive()
            gc.collect()
            forks = may_fork and _can_fork(probe)
            self._channel.send(forks)
            while True:
                self._answer(answer, self._channel.receive(), forks)
        except (EOFError, BrokenPipeError):
            self._die()

    def _answer(self, answer: Callable[[Any], object], request: Any, forks: bool) -> None:
        if not forks:
            self._channel.send(answer(request))
        elif (status := _in_fork(lambda: self._channel.send(answer(request)))) != _DONE:
            how = f"signal {-status}" if status < 0 else f"exit status {status}"
            self._channel.send(RunError(f"a fresh process died with {how}"))


def _can_fork(probe: Callable[[], None]) -> bool:
    if sys.platform != "linux" or any(map(_is_users, threading.enumerate())):
        return False
    with suppress(AttributeError):
        # A fork would wait for ever on the OpenMP threads that imports have started.
        ctypes.CDLL(None).omp_pause_resource_all(1)

    def probe_with_deadline() -> None:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PROBE_TIMEOUT_S)
        probe()

    return _in_fork(probe_with_deadline) == _DONE


def _is_users(thread: threading.Thread) -> bool:
    """A fork loses threads, which the user's code would miss and pytest's plugins do not."""
    module = getattr(getattr(thread, "_target", None), "__module__", None) or ""
    return thread is not threading.current_thread() and not module.startswith("pytest_")


def _in_fork(work: Callable[[], None]) -> int:
    seeded = random.getstate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
        pid = os.fork()
    if pid:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 1
    try:
        random.setstate(seeded)  # A fork reseeds it, which undoes a seed set on import.
        work()
        status = _DONE
    finally:
        os._exit(status)
