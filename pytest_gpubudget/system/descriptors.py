"""Parting a forked process from the open files that it shares with its parent. Linux only."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path


def send_output_to(log: Path) -> None:
    """The standard streams, and the copies of them that pytest keeps."""
    streams = [os.fstat(descriptor) for descriptor in (1, 2)]
    _replace(0, os.open(os.devnull, os.O_RDONLY))
    for descriptor, status in _open_files():
        if descriptor and any(os.path.samestat(status, stream) for stream in streams):
            _replace(descriptor, os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT))


def open_anew(keep: Path) -> None:
    """Reading then moves no other process's position, and logs and captured output get nothing."""
    import fcntl

    for descriptor, status in _open_files():
        name = f"/proc/self/fd/{descriptor}"
        if not stat.S_ISREG(status.st_mode) or Path(os.readlink(name)) == keep:
            continue
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
        if flags & os.O_WRONLY:
            _replace(descriptor, os.open(os.devnull, os.O_WRONLY))
        elif not (status.st_nlink or status.st_size):
            with tempfile.TemporaryFile() as empty:
                _replace(descriptor, os.dup(empty.fileno()))
        else:
            with suppress(OSError):  # It may no longer be readable.
                position = os.lseek(descriptor, 0, os.SEEK_CUR)
                _replace(descriptor, os.open(name, flags))
                os.lseek(descriptor, position, os.SEEK_SET)


def _open_files() -> list[tuple[int, os.stat_result]]:
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # The listing's own.
            found.append((descriptor, os.fstat(descriptor)))
    return found


def _replace(descriptor: int, new: int) -> None:
    if new != descriptor:
        os.dup2(new, descriptor, inheritable=os.get_inheritable(descriptor))
        os.close(new)
