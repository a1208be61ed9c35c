"""Writing files so that a kill or a second writer cannot damage them."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def write_atomically(path: Path, data: bytes) -> None:
    """Whatever happens, `path` holds either its old content or all of `data`."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        # Renaming would replace a pipe or a device such as /dev/stdout.
        path.write_bytes(data)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".gpubudget-{os.getpid()}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Keeps other processes' writers out of `directory`, where the system can lock one."""
    directory.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no such locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            for left_by_a_kill in directory.glob(".gpubudget-*.tmp"):
                left_by_a_kill.unlink()
        yield
    finally:
        os.close(descriptor)
