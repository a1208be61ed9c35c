"""The pytest-xdist workers of one machine, which share the project's files."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class Company:
    """Lets workers wait for each other, by record locks, which a death frees and no fork has."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._testing, self._running = (
            os.open(folder / name, os.O_RDWR | os.O_CREAT) for name in ("testing", "running")
        )
        _lock(self._testing, fcntl.LOCK_SH)

    def end_testing(self) -> None:
        _lock(self._testing, fcntl.LOCK_UN)

    @contextmanager
    def after_all_tests(self, if_last: Callable[[], None]) -> Iterator[None]:
        """Begins once no worker is at its tests. The last one to leave calls `if_last`."""
        for operation in (fcntl.LOCK_UN, fcntl.LOCK_EX, fcntl.LOCK_UN):
            _lock(self._testing, operation)
        _lock(self._running, fcntl.LOCK_SH)
        try:
            yield
        finally:
            _lock(self._running, fcntl.LOCK_UN)
            if _lock(self._running, fcntl.LOCK_EX | fcntl.LOCK_NB):
                if_last()
            _lock(self._running, fcntl.LOCK_UN)


def _lock(descriptor: int, operation: int) -> bool:
    """False if another has it. Some network file systems have no locks."""
    with suppress(OSError):
        try:
            fcntl.lockf(descriptor, operation)
        except (BlockingIOError, PermissionError):
            return False
    return True
