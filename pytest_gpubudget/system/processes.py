"""The processes and threads that the plugin owns: fresh runs, revisions, ranks and samplers."""

import ctypes
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

#: The status of a fork whose work has returned. Not 0, which a test could exit with.
DONE = 77


class Supervised:
    """A child in a session and a folder of its own, which go when it is closed.

    It should call `end_with_the_parent` once its pipe from this process has closed.
    """

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="gpubudget-")).resolve()
        self.log = self.folder / "log"
        #: The process whose descendants are killed, and the leader of its session.
        self.pid = self._session = 0
        self._process: subprocess.Popen[bytes] | None = None

    def start(self, *args: str, **options: Any) -> subprocess.Popen[bytes]:
        """A new Python, with a pipe for its input."""
        self._process = subprocess.Popen(
            [sys.executable, *args], stdin=subprocess.PIPE, start_new_session=True, **options
        )
        self.pid = self._session = self._process.pid
        return self._process

    def fork(self, prepare: Callable[[], None], work: Callable[[], None]) -> None:
        """A copy of this process, forked twice so that tests find no child. It tells its `pid`."""

        def detach() -> None:
            os.setsid()
            prepare()
            in_fork(work, waits=False)

        self._session, _ = in_fork(detach)

    def close(self) -> None:
        if self.pid:
            kill_descendants(self.pid)
        if self._session and hasattr(os, "killpg"):  # Reaches those whose parent has gone.
            with suppress(OSError):
                os.killpg(self._session, signal.SIGKILL)
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            assert self._process.stdin is not None
            with suppress(OSError):
                self._process.stdin.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def end_with_the_parent(
    folders: Iterable[Path], undo: Callable[[], None] | None = None
) -> NoReturn:
    """In a supervised child whose parent has gone, perhaps by SIGKILL: does what `close` would."""
    try:
        kill_descendants(os.getpid())
        if undo is not None:
            undo()
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
    finally:
        if hasattr(os, "killpg"):
            os.killpg(0, signal.SIGKILL)
        os._exit(1)


def cause_of_death(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    hint = ", as when the machine runs out of memory" if -status == 9 else ""
    return f"signal {-status} ({signal.strsignal(-status)}){hint}"


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def prepare_to_fork() -> bool:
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


def in_fork(work: Callable[[], None], waits: bool = True) -> tuple[int, int]:
    """The fork's process id and its exit status."""
    seeded = random.getstate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
        pid = os.fork()
    if pid:
        return pid, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if waits else DONE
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


@contextmanager
def in_background(name: str, work: Callable[[threading.Event], None]) -> Iterator[None]:
    """`work` has to return once the event is set. The prefix keeps its waits out of step times."""
    done = threading.Event()
    thread = threading.Thread(target=work, args=(done,), name=f"gpubudget-{name}", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
