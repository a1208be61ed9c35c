"""Putting back the files that further runs of a test have changed.

Python's audit events tell of each change before it happens. The first change to a path saves what
was there, so only the runs' own changes are ever undone.
"""

from __future__ import annotations

import filecmp
import hashlib
import json
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pytest_gpubudget.system import after_import
from pytest_gpubudget.system.files import locked
from pytest_gpubudget.system.patching import patched

#: Tells the processes that a run starts of its journal.
VARIABLE = "GPUBUDGET_JOURNAL"

#: An "output" is a file that the session wrote, and is put back only if it is gone. A path that
#: is "unseen" was written by a run, but not through Python.
Kind = Literal["absent", "file", "link", "folder", "output", "unseen"]

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_NOT_OURS = ("/dev/", "/proc/", "/sys/")
_FOR_GOOD = ExitStack()


@dataclass(frozen=True)
class Journal:
    #: All the processes of one session share it.
    folder: str
    #: The project's folders. Elsewhere, what was added may be a cache or another program's.
    project: Sequence[str]
    #: When the session began, in nanoseconds.
    since_ns: int

    @classmethod
    def inherited(cls) -> Journal | None:
        return cls(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def as_variable(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(vars(self))}

    @classmethod
    def follow_inherited(cls) -> None:
        """For the rest of this process's life."""
        if journal := cls.inherited():
            _FOR_GOOD.enter_context(journal.recording())

    @property
    def _entries(self) -> Path:
        return Path(self.folder, "entries")

    def begin(self) -> None:
        self._entries.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (self._entries / "began").touch(exist_ok=False)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Of this process and its forks."""
        _install_hook()
        with ExitStack() as stack:
            stack.enter_context(patched(_Active, "journal", self))
            stack.enter_context(after_import.watching("torch", lambda: _follow_saving(stack)))
            yield

    def save(self, path: Path, is_append: bool = False) -> None:
        """Before `path`, or anything below it, is changed."""
        if str(path).startswith((*_NOT_OURS, self.folder)) or "__pycache__" in path.parts:
            return
        if not self._entries.exists() or (is_append and not self._is_in_project(path)):
            return
        with locked(self._entries):
            if not any(self._kind(above) == "absent" for above in path.parents):
                self._save(path)

    def _save(self, path: Path) -> None:
        known = self._kind(path)
        if known in (None, "output"):
            self._write(path, self._kind_now(path))
        if known != "absent" and path.is_dir() and not path.is_symlink():
            for below in path.iterdir():
                self._save(below)

    def _kind_now(self, path: Path) -> Kind:
        if not os.path.lexists(path):
            return "absent"
        if path.is_symlink():
            return "link"
        if path.is_dir():
            return "folder"
        is_older = path.stat().st_mtime_ns <= (self._entries / "began").stat().st_mtime_ns
        return "file" if path.is_file() and is_older else "unseen"

    def save_outputs(self) -> None:
        """Before another program is started, whose changes cannot be seen."""
        if not self._entries.exists():
            return
        with locked(self._entries), suppress(FileExistsError):
            (self._entries / "outputs").touch(exist_ok=False)
            for path in self._written_by_the_session():
                if self._kind(path) is None and self._kind_now(path) == "file":
                    self._write(path, "output")

    def _written_by_the_session(self) -> Iterator[Path]:
        for top in self.project:
            for folder, inside, names in os.walk(top):
                inside[:] = [n for n in inside if n not in (".git", "__pycache__")]
                if "pyvenv.cfg" in names or "conda-meta" in inside or folder == self.folder:
                    inside.clear()
                    continue
                with suppress(OSError):
                    if os.stat(folder).st_mtime_ns >= self.since_ns:
                        paths = (Path(folder, name) for name in names)
                        yield from (p for p in paths if p.lstat().st_mtime_ns >= self.since_ns)

    def _entry(self, path: Path) -> Path:
        return self._entries / f"{hashlib.sha256(os.fsencode(path)).hexdigest()}.json"

    def _kind(self, path: Path) -> Kind | None:
        with suppress(FileNotFoundError):
            kind: Kind = json.loads(self._entry(path).read_text())[1]
            return kind
        return None

    def _write(self, path: Path, kind: Kind) -> None:
        """A copy that cannot be made raises, which keeps the run from making its change."""
        entry = self._entry(path)
        if kind == "unseen" and entry.exists():
            return
        if kind in ("file", "link", "output"):
            shutil.copy2(path, entry.with_suffix(""), follow_symlinks=False)
        entry.with_suffix(".new").write_text(json.dumps([str(path), kind]))
        entry.with_suffix(".new").replace(entry)

    def _is_in_project(self, path: Path) -> bool:
        return any(path.is_relative_to(folder) for folder in self.project)

    def restore(self) -> list[str]:
        """Returns what could not be put back. Its copy then stays."""
        with patched(_Active, "journal", None), locked(Path(self.folder)):
            return self._restore_all()

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.folder)

    def close(self) -> None:
        self.restore()
        self.remove_if_empty()

    def _restore_all(self) -> list[str]:
        problems = []
        entries = (json.loads(entry.read_text()) for entry in self._entries.glob("*.json"))
        for name, kind in sorted(entries):  # A folder comes before what is in it.
            copy = self._entry(Path(name)).with_suffix("")
            try:
                self._restore(Path(name), kind, copy)
            except OSError as error:
                kept = f"; it is kept as {copy}" if os.path.lexists(copy) else ""
                problems.append(f"Cannot put back {name}: {error.strerror}{kept}")
        if not problems:
            shutil.rmtree(self._entries, ignore_errors=True)
        return problems

    def _restore(self, path: Path, kind: Kind, copy: Path) -> None:
        if kind == "unseen" or (kind == "output" and os.path.lexists(path)):
            return
        if kind == "absent":
            if self._is_in_project(path):
                _remove(path)
            return
        if kind == "link" or path.is_symlink() or path.is_dir() != (kind == "folder"):
            _remove(path)
        (path if kind == "folder" else path.parent).mkdir(parents=True, exist_ok=True)
        if kind == "folder":
            return
        if path.exists() and filecmp.cmp(copy, path, shallow=False):
            with suppress(OSError):  # Another user's, as a lock may be.
                shutil.copystat(copy, path)
        else:  # In place, as the session may have it open.
            shutil.copy2(copy, path, follow_symlinks=False)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


class _Active:
    journal: Journal | None = None
    is_busy = threading.local()


def _named(name: Any, dir_fd: int | None = -1) -> Path | None:
    """A link itself, and not what it points to."""
    if isinstance(name, int) or (dir_fd not in (-1, None) and not os.path.isabs(name)):
        return None
    folder, last = os.path.split(os.path.abspath(os.fsdecode(name)))
    return Path(os.path.realpath(folder), last)


def _save(journal: Journal, *paths: Path | None) -> None:
    for path in filter(None, paths):
        journal.save(path)


def _opened(journal: Journal, name: Any, mode: object = None, flags: int = _WRITING) -> None:
    if flags & _WRITING and (path := _named(name)) and not path.is_dir():
        journal.save(path.resolve(), is_append=bool(flags & os.O_APPEND))


def _made(journal: Journal, path: Path | None) -> None:
    if path and not os.path.lexists(path):
        journal.save(path)


def _removed(journal: Journal, path: Path | None) -> None:
    if path and os.path.lexists(path):
        journal.save(path)


def _connected(journal: Journal, name: Any) -> None:
    if os.fsdecode(name) not in ("", ":memory:") and (path := _named(name)):
        journal.save(path.resolve(), is_append=True)


_EVENTS: dict[str, Callable[..., None]] = {
    "open": _opened,
    "os.truncate": lambda journal, name, length: _opened(journal, name),
    "os.mkdir": lambda journal, name, mode, fd: _made(journal, _named(name, fd)),
    "os.link": lambda journal, old, new, _, fd: _made(journal, _named(new, fd)),
    "os.symlink": lambda journal, old, new, fd: _made(journal, _named(new, fd)),
    "os.rename": lambda journal, old, new, a, b: _save(journal, _named(old, a), _named(new, b)),
    "sqlite3.connect": _connected,
    **dict.fromkeys(
        ("os.remove", "os.rmdir", "shutil.rmtree"),
        lambda journal, *name: _removed(journal, _named(*name)),
    ),
    **dict.fromkeys(
        ("subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn"),
        lambda journal, *_: journal.save_outputs(),
    ),
}


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or _Active.journal is None or vars(_Active.is_busy):
        return
    _Active.is_busy.now = True
    try:
        _EVENTS[event](_Active.journal, *arguments)
    finally:
        del _Active.is_busy.now


@cache
def _install_hook() -> None:
    """For good: Python has no way to remove one."""
    sys.addaudithook(_hear)


def _follow_saving(stack: ExitStack) -> None:
    """torch.save writes from C++."""
    from pytest_gpubudget.tracking import internals

    open_writer = internals.find("open_zipfile_writer")

    def open_and_tell(target: object) -> object:
        if isinstance(target, str | os.PathLike):
            _hear("open", (target,))
        return open_writer(target)

    stack.enter_context(internals.replaced("open_zipfile_writer", open_and_tell))
