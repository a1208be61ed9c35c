"""Taking turns on a card, among all the processes of a machine. A process that dies lets go."""

import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from pytest_gpubudget.model.errors import GpuBudgetError

#: What an ancestor holds for this process, which would otherwise wait for it for ever.
HELD_VARIABLE = "GPUBUDGET_HELD"
LONGEST_WAIT_S = 3600.0
_POLL_S = 0.01
_EVERYONES = 0o1777


def machine_folder() -> Path:
    """Not TMPDIR, which CI jobs and users each have their own of."""
    return Path(os.environ.get("GPU_LOCK_DIR") or "/tmp")


class Locks:
    """Holds named locks: directories, which every user can open. Windows has no such locks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._inherited = os.environ.get(HELD_VARIABLE, "").split()
        self._descriptors: list[int] = []
        self._entries: set[Path] = set()
        self.held: list[str] = []
        _ALL.add(self)

    def hold(
        self, names: Iterable[str], shared: bool = False, waiting: Callable[[], None] | None = None
    ) -> None:
        """In place of what it holds. Taking them afresh and in order rules out a deadlock."""
        self.release()
        names = sorted(set(names))
        deadline = time.monotonic() + LONGEST_WAIT_S
        try:
            for name in names if sys.platform != "win32" else ():
                if name not in self._inherited:
                    self._take(name, shared, deadline, waiting)
        except BaseException:
            self.release()
            raise
        self.held = names
        os.environ[HELD_VARIABLE] = " ".join([*self._inherited, *names])

    def _take(
        self, name: str, shared: bool, deadline: float, waiting: Callable[[], None] | None
    ) -> None:
        import fcntl

        lock = _path(self._folder, name)
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            for folder in (lock, lock / "queue"):
                with suppress(FileExistsError):
                    folder.mkdir(parents=True)
                    folder.chmod(_EVERYONES)
            with suppress(OSError):
                (entry := lock / "queue" / _identity(psutil.Process())).touch()
                self._entries.add(entry)
            # Whoever waits holds the queue, so that the one who lets go cannot come back first.
            for folder, kind in ((lock / "queue", fcntl.LOCK_EX), (lock, mode)):
                self._descriptors.append(os.open(folder, os.O_RDONLY))
                while not _tried(self._descriptors[-1], kind):
                    if time.monotonic() > deadline:
                        raise GpuBudgetError(
                            f"Another test has held {name} for over {LONGEST_WAIT_S:.0f} s. "
                            f"The processes that use it are listed in {lock / 'queue'}"
                        )
                    if waiting is not None:
                        waiting()
                    time.sleep(_POLL_S)
            os.close(self._descriptors.pop(-2))
        except OSError as error:
            raise GpuBudgetError(
                f"Cannot lock {lock}: {error.strerror}. Set GPU_LOCK_DIR to a local directory "
                "that all users of the GPU can write to"
            ) from None

    def release(self) -> None:
        self._let_go()
        if self.held:
            os.environ.pop(HELD_VARIABLE, None)
            os.environ.update({HELD_VARIABLE: " ".join(self._inherited)} if self._inherited else {})
        self.held = []

    def _let_go(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())

    def close(self) -> None:
        self.release()
        while self._entries:
            self._entries.pop().unlink(missing_ok=True)


def takers(name: str) -> list[psutil.Process]:
    """The processes that take turns on this card. Their CUDA contexts idle while one measures."""
    found = []
    for entry in (_path(machine_folder(), name) / "queue").glob("*-*"):
        with suppress(psutil.Error, ValueError):
            if _identity(process := psutil.Process(int(entry.name.split("-")[0]))) == entry.name:
                found.append(process)
    return found


def _path(folder: Path, name: str) -> Path:
    return folder / f"gpubudget-{name}.lock"


def _identity(process: psutil.Process) -> str:
    return f"{process.pid}-{process.create_time() - psutil.boot_time():.0f}"


def _tried(descriptor: int, kind: int) -> bool:
    import fcntl

    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _let_go_in_a_fork() -> None:
    """A loader's worker that outlived a crashed test would keep its card locked."""
    for locks in _ALL:
        locks._let_go()


_ALL: weakref.WeakSet[Locks] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_in_a_fork)
