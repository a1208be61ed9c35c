"""Keeping a run without data from harming the checkpoints of a real one.

A trainer overwrites its last checkpoint and the configuration beside it, and deletes older ones.
Here a real checkpoint is never deleted, and what would overwrite it goes to a temporary file, from
which this run can load it again. The real file is not touched, so a crash cannot harm it either.
"""

import builtins
import errno
import io
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from typing import Any

from pytest_gpubudget.predict.fake.checkpoints import stubs
from pytest_gpubudget.predict.fake.storages import Storages
from pytest_gpubudget.system.patching import added

__tracebackhide__ = True

#: Beside a real checkpoint, such files describe it.
_COMPANIONS = (".json", ".jinja", ".model", ".yaml", ".md", ".metadata", "merges.txt", "vocab.txt")


class Guard:
    """Stands between one test and the files that were there before it."""

    def __init__(self) -> None:
        self._began_ns = time.time_ns()
        self._is_watching = False
        self._scratch: str | None = None
        #: By the path that was meant: where it was written.
        self._diverted: dict[str, str] = {}
        #: Real files that the code meant to delete or to move away.
        self._spared: set[str] = set()
        #: Files and folders that this test has made.
        self._made: set[str] = set()
        self._has_saved_a_stub = False

    def for_saving(self, file: Any, is_stub: bool) -> Any:
        """Where a checkpoint is to be written. A stub replaces nothing but a stub."""
        self._has_saved_a_stub |= is_stub
        if (path := _path_of(file)) is None:
            return file
        if self._is_guarded(path) or (is_stub and _holds_something_real(path)):
            return self._divert(path)
        self._note_new(path)
        return file

    def for_loading(self, file: Any) -> Any:
        """What this test has last saved there."""
        return self._diverted.get(_path_of(file) or "", file)

    def _is_on(self) -> bool:
        return self._is_watching and Storages.current is not None

    def _is_earlier(self, path: str) -> bool:
        with suppress(OSError):
            return path not in self._made and os.stat(path).st_mtime_ns < self._began_ns
        return False

    def _is_guarded(self, path: str) -> bool:
        if path in self._diverted:
            return True
        if not self._is_earlier(path):
            return False
        is_companion = path.endswith(_COMPANIONS) and self._has_real(os.path.dirname(path))
        return is_companion or stubs.is_real_checkpoint(path)

    def _has_real(self, folder: str) -> bool:
        paths = filter(stubs.has_a_checkpoints_name, _inside(folder))
        return any(self._is_earlier(path) and stubs.is_real_checkpoint(path) for path in paths)

    def _note_new(self, path: str) -> None:
        if not os.path.lexists(path):
            self._made.add(path)

    def _divert(self, path: str) -> str:
        if path not in self._diverted:
            self._scratch = self._scratch or tempfile.mkdtemp(prefix="gpubudget-fake-")
            folder = tempfile.mkdtemp(dir=self._scratch)
            self._diverted[path] = os.path.join(folder, os.path.basename(path))
        return self._diverted[path]

    def _open(self, real: Callable[..., Any], file: Any, mode: str = "r", *a: Any, **k: Any) -> Any:
        if ("w" in mode or self._diverted) and (path := _path_of(file)) is not None:
            if "w" in mode:
                file = self.for_saving(file, is_stub=False)
            elif path.endswith(_COMPANIONS):  # It has to describe the stub that is loaded.
                file = self._diverted.get(path, file)
        return real(file, mode, *a, **k)

    def _remove(self, real: Callable[..., Any], path: Any, *, dir_fd: int | None = None) -> None:
        whole = _path_of(path, dir_fd)
        if whole is not None and self._is_guarded(whole):
            self._spared.add(whole)
        else:
            real(path, dir_fd=dir_fd)

    def _rmdir(self, real: Callable[..., Any], path: Any, *, dir_fd: int | None = None) -> None:
        try:
            real(path, dir_fd=dir_fd)
        except OSError as error:
            inside = f"{_path_of(path, dir_fd)}{os.sep}"
            if error.errno != errno.ENOTEMPTY or not any(
                s.startswith(inside) for s in self._spared
            ):
                raise

    def _rmtree(self, real: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        """A folder with a real checkpoint stays whole."""
        top = _path_of(path, kwargs.get("dir_fd"))
        files = (os.path.join(at, name) for at, _, names in os.walk(top or "") for name in names)
        if top is not None and any(map(self._is_guarded, files)):
            self._spared.add(top)
        else:
            real(path, *args, **kwargs)

    def _rename(self, real: Callable[..., Any], src: Any, dst: Any, **kwargs: Any) -> None:
        source = _path_of(src, kwargs.get("src_dir_fd"))
        target = _path_of(dst, kwargs.get("dst_dir_fd"))
        if source is None or target is None or not os.path.isfile(source):
            return real(src, dst, **kwargs)  # type: ignore[no-any-return]
        written = self.for_saving(target, stubs.is_stub(self.for_loading(source)))
        if source in self._diverted:
            shutil.move(self._diverted.pop(source), written)
        elif self._is_guarded(source) and written != target:
            # It would push out another real one, as where the last few are kept.
            self._spared.add(source)
            del self._diverted[target]
        elif written != target:
            shutil.move(source, written)
        else:
            if self._is_earlier(source):
                self._made.discard(target)
            real(src, dst, **kwargs)
        return None

    def _mkdir(self, real: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        real(path, *args, **kwargs)
        self._made.update(filter(None, [_path_of(path, kwargs.get("dir_fd"))]))

    def _standing_in(self, method: Callable[..., Any], real: Callable[..., Any]) -> Any:
        @wraps(real)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            return (partial(method, real) if self._is_on() else real)(*args, **kwargs)

        return guarded

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._settle)
            for owner, name, method in (
                *((owner, "open", self._open) for owner in (builtins, io)),
                *((os, name, self._remove) for name in ("remove", "unlink")),
                *((os, name, self._rename) for name in ("rename", "replace")),
                (os, "rmdir", self._rmdir),
                (os, "mkdir", self._mkdir),
                (shutil, "rmtree", self._rmtree),
            ):
                stand_in = self._standing_in(method, getattr(owner, name))
                stack.enter_context(added(owner, name, stand_in))
            self._is_watching = True
            yield

    def _settle(self) -> None:
        """Leaves real checkpoints as they were, with no stub that a later run could prefer."""
        self._is_watching = False
        if self._has_saved_a_stub:
            for path in sorted(filter(self._would_mislead, self._made), reverse=True):
                with suppress(OSError):
                    (shutil.rmtree if os.path.isdir(path) else os.remove)(path)
        else:  # What was written had real values.
            for path, written in self._diverted.items():
                if os.path.exists(written):
                    shutil.copyfile(written, path)
            self._diverted.clear()
        if kept := sorted({*self._spared, *self._diverted}):
            more = f" and {len(kept) - 1} more" if kept[1:] else ""
            logging.getLogger("gpubudget").warning(
                "fake=True neither replaces nor deletes a real checkpoint: kept %s%s", kept[0], more
            )
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch, self._diverted, self._spared = None, {}, set()

    def _would_mislead(self, path: str) -> bool:
        """A stub or its index among real shards, or a folder of stubs among real checkpoints."""
        parent = os.path.dirname(path)
        if not os.path.isdir(path):
            return (stubs.is_stub(path) or path.endswith(".index.json")) and self._has_real(parent)
        has_a_stub = any(map(stubs.is_stub, _inside(path)))
        return has_a_stub and any(map(self._has_real, [parent, *_inside(parent)]))


def _inside(folder: str) -> list[str]:
    try:
        return [os.path.join(folder, name) for name in os.listdir(folder)]
    except OSError:
        return []


def _holds_something_real(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0 and not stubs.is_stub(path)


def _path_of(file: Any, dir_fd: int | None = None) -> str | None:
    """The absolute path, with the links in its folder followed; None for an open file."""
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    folder, name = os.path.split(os.fsdecode(file).rstrip(os.sep))
    start = "" if dir_fd is None else f"/proc/self/fd/{dir_fd}"
    return os.path.join(os.path.realpath(os.path.join(start, folder)), name)
