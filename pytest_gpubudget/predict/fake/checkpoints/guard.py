"""Keeping a run without data from harming the checkpoints of a real one.

A trainer overwrites its last checkpoint and the configuration beside it, and deletes older ones.
Here a real checkpoint is never deleted, and what would overwrite it goes to a temporary file, from
which this run can load it again. The real file is not touched, so a crash cannot harm it either.
"""

import errno
import logging
import os
import pathlib
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, update_wrapper
from typing import Any

from pytest_gpubudget.model.errors import CannotPredict
from pytest_gpubudget.predict.fake.checkpoints import stubs
from pytest_gpubudget.predict.fake.rebinding import Pair
from pytest_gpubudget.predict.fake.storages import Storages
from pytest_gpubudget.system.patching import added
from pytest_gpubudget.tracking import frames

__tracebackhide__ = True

#: Beside a real checkpoint, such files describe it.
_COMPANIONS = (".json", ".jinja", ".model", ".yaml", ".md", ".metadata", "merges.txt", "vocab.txt")
_Function = Callable[..., Any]


class Guard:
    """Stands between one test and the checkpoints that it has not written itself."""

    def __init__(self) -> None:
        self._began_ns = time.time_ns()
        self._is_watching = False
        self._scratch: str | None = None
        #: By the path that was meant: where it was written.
        self._diverted: dict[str, str] = {}
        #: Real files, and their folders, that the code meant to delete or to move away.
        self._spared: set[str] = set()
        #: Files and folders that this test has made.
        self._made: set[str] = set()

    def for_saving(self, file: Any, is_stub: bool) -> Any:
        """Where a checkpoint is to be written. A stub replaces nothing but a stub."""
        if (path := _path_of(file)) is None:
            if is_stub:
                self._refuse_to_edit(file)
            return file
        is_occupied = is_stub and path not in self._made and _holds_something_real(path)
        if is_occupied or path in self._diverted or self._is_real(path):
            return self._divert(path)
        self._note_new(path)
        return file

    def for_loading(self, file: Any) -> Any:
        """What this test has last saved there."""
        return self._diverted.get(_path_of(file) or "", file) if self._diverted else file

    def _refuse_to_edit(self, opened: Any) -> None:
        """A file that was opened to be appended to, or changed in place, is the real one."""
        path = _path_of(getattr(opened, "name", None))
        if path is not None and self._is_real(path):
            line = frames.users_line()
            raise CannotPredict(f"fake=True does not write into the checkpoint {path}, at {line}")

    def _is_real(self, path: str) -> bool:
        """Whether it is a checkpoint, or describes one, that is not of this test's making."""
        if path in self._made or not os.path.isfile(path):
            return False
        is_companion = path.endswith(_COMPANIONS) and self._has_real(os.path.dirname(path))
        return is_companion or stubs.is_real_checkpoint(path)

    def _has_real(self, folder: str) -> bool:
        paths = filter(stubs.has_a_checkpoints_name, _inside(folder))
        return any(path not in self._made and stubs.is_real_checkpoint(path) for path in paths)

    def _must_stay(self, path: str) -> bool:
        """One that was written since the test began may move, as a download does."""
        if not self._is_real(path):
            return False
        return not self._began_ns <= os.stat(path).st_mtime_ns <= time.time_ns()

    def _note_new(self, path: str) -> None:
        if not os.path.lexists(path):
            self._made.add(path)

    def _divert(self, path: str) -> str:
        if path not in self._diverted:
            self._scratch = self._scratch or tempfile.mkdtemp(prefix="gpubudget-fake-")
            folder = os.path.realpath(tempfile.mkdtemp(dir=self._scratch))
            self._diverted[path] = os.path.join(folder, os.path.basename(path))
            self._made.add(self._diverted[path])
        return self._diverted[path]

    def _open(self, real: _Function, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "w" in mode:
            return real(self.for_saving(file, is_stub=False), mode, *args, **kwargs)
        if ("x" in mode or "a" in mode) and (path := _path_of(file)) is not None:
            self._note_new(path)
        return real(self.for_loading(file), mode, *args, **kwargs)

    def _open_descriptor(
        self, real: _Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None
    ) -> Any:
        if flags & (os.O_CREAT | os.O_TRUNC) and (whole := _path_of(path, dir_fd)) is not None:
            if flags & os.O_TRUNC and (written := self.for_saving(whole, is_stub=False)) != whole:
                return real(written, flags | os.O_CREAT, mode)
            self._note_new(whole)
        return real(path, flags, mode, dir_fd=dir_fd)

    def _remove(self, real: _Function, path: Any, *, dir_fd: int | None = None) -> None:
        whole = _path_of(path, dir_fd) or ""
        if whole in self._diverted or whole in self._spared or self._is_real(whole):
            self._spared.add(whole)
        else:
            real(path, dir_fd=dir_fd)
            self._made.discard(whole)

    def _rmdir(self, real: _Function, path: Any, *, dir_fd: int | None = None) -> None:
        try:
            real(path, dir_fd=dir_fd)
        except OSError as error:
            inside = f"{_path_of(path, dir_fd)}{os.sep}"
            is_explained = any(spared.startswith(inside) for spared in self._spared)
            if error.errno != errno.ENOTEMPTY or not is_explained:
                raise

    def _rmtree(self, real: _Function, path: Any, *args: Any, **kwargs: Any) -> None:
        """A folder with a real checkpoint stays whole."""
        top = _path_of(path, kwargs.get("dir_fd")) or ""
        if top in self._spared or any(map(self._is_real, _files_under(top))):
            self._spared.add(top)
        else:
            real(path, *args, **kwargs)

    def _rename(self, real: _Function, src: Any, dst: Any, **kwargs: Any) -> None:
        source = _path_of(src, kwargs.get("src_dir_fd"))
        target = _path_of(dst, kwargs.get("dst_dir_fd"))
        if source is None or target is None or source == target:
            real(src, dst, **kwargs)
        elif os.path.isdir(source):
            self._move_folder(real, source, target)
        else:
            self._move_file(real, source, target)

    def _move_file(self, rename: _Function, source: str, target: str) -> None:
        if source in self._diverted:
            self._move_file(shutil.move, self._diverted.pop(source), target)
        elif self._must_stay(source) or (source in self._spared and not os.path.lexists(source)):
            self._spared |= {source, target}
        else:
            was_made = source in self._made
            written = self.for_saving(target, stubs.is_stub(source))
            (rename if written == target else shutil.move)(source, written)
            self._made.discard(source)
            if not was_made:
                self._made.discard(target)

    def _move_folder(self, rename: _Function, source: str, target: str) -> None:
        files = _files_under(source)
        moves = {path: target + path.removeprefix(source) for path in files}
        if any(map(self._must_stay, files)):
            self._spared |= {source, target}
        elif target in self._spared and os.path.isdir(target):  # The code takes it to be gone.
            for path in files:
                os.makedirs(os.path.dirname(moves[path]), exist_ok=True)
                self._move_file(rename, path, moves[path])
            shutil.rmtree(source)
        else:
            rename(source, target)
            moves[source] = target
            self._made = {moves.get(path, path) for path in self._made - {*moves.values()}}

    def _mkdir(self, real: _Function, path: Any, *args: Any, **kwargs: Any) -> None:
        whole = _path_of(path, kwargs.get("dir_fd")) or ""
        if whole not in self._spared or not os.path.isdir(whole):
            real(path, *args, **kwargs)
            self._made.add(whole)

    def _standing_in(self, real: _Function, method: _Function) -> _Function:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if self._is_watching and Storages.current is not None:
                return method(real, *args, **kwargs)
            return real(*args, **kwargs)

        # Like a built-in function, a partial does not become a method of a class that holds it.
        return update_wrapper(partial(guarded), real)

    @contextmanager
    def watching(self) -> Iterator[list[Pair]]:
        """Gives the stand-ins for the functions that write, move and delete files."""
        methods: dict[_Function, _Function] = {
            **dict.fromkeys((os.remove, os.unlink), self._remove),
            **dict.fromkeys((os.rename, os.replace), self._rename),
            open: self._open,
            os.open: self._open_descriptor,
            os.rmdir: self._rmdir,
            os.mkdir: self._mkdir,
            shutil.rmtree: self._rmtree,
        }
        stand_ins = {real: self._standing_in(real, method) for real, method in methods.items()}
        with ExitStack() as stack:
            stack.callback(self._settle)
            accessor = getattr(pathlib, "_NormalAccessor", None)  # Python 3.10 keeps its own here.
            for name, real in list(vars(accessor).items()) if accessor else ():
                if callable(real) and real in stand_ins:
                    stack.enter_context(added(accessor, name, stand_ins[real]))
            self._is_watching = True
            yield list(stand_ins.items())

    def _settle(self) -> None:
        """Leaves real checkpoints as they were, with no stub that a later run could prefer."""
        self._is_watching = False
        for path in sorted(filter(self._would_mislead, self._made), reverse=True):
            with suppress(OSError):
                (shutil.rmtree if os.path.isdir(path) else os.remove)(path)
        if kept := sorted(filter(os.path.exists, {*self._spared, *self._diverted})):
            more = f" and {len(kept) - 1} more" if kept[1:] else ""
            logging.getLogger("gpubudget").warning(
                "fake=True neither replaces nor deletes a real checkpoint: kept %s%s", kept[0], more
            )
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch, self._diverted, self._spared = None, {}, set()

    def _would_mislead(self, path: str) -> bool:
        """A stub or its index among real shards, or a folder of stubs in a series of real ones."""
        parent = os.path.dirname(path)
        if not os.path.isdir(path):
            return (stubs.is_stub(path) or _lists_stubs(path)) and self._has_real(parent)
        series, files = _series_of(path), _files_under(path)
        if series == os.path.basename(path) or not any(map(stubs.is_stub, files)):
            return False
        others = [other for other in _inside(parent) if _series_of(other) == series]
        return any(map(self._has_real, others)) and not any(map(self._is_real, files))


def _lists_stubs(path: str) -> bool:
    return path.endswith(".index.json") and any(map(stubs.is_stub, _inside(os.path.dirname(path))))


def _series_of(path: str) -> str:
    """`checkpoint-500` and `checkpoint-3` are of one."""
    return re.sub(r"\d+", "#", os.path.basename(path))


def _inside(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in os.listdir(folder)]
    except OSError:
        return []


def _files_under(folder: str) -> list[str]:
    return [os.path.join(at, name) for at, _, names in os.walk(folder) for name in names]


def _holds_something_real(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0 and not stubs.is_stub(path)


def _path_of(file: Any, dir_fd: int | None = None) -> str | None:
    """The absolute path, with the links in its folder followed; None for an open file."""
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    folder, name = os.path.split(os.fsdecode(file).rstrip(os.sep))
    if name in (os.curdir, os.pardir):
        folder, name = os.path.split(os.path.realpath(os.path.join(folder, name)))
    start = "" if dir_fd is None else f"/proc/self/fd/{dir_fd}"
    return os.path.join(os.path.realpath(os.path.join(start, folder)), name)
