"""The baseline folder: one file for each kind, environment and test module."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pytest_gpubudget.baselines.format import LIMITS, BaselineFile, decode, encode
from pytest_gpubudget.model.baseline import KINDS, Entry, FileKind
from pytest_gpubudget.model.errors import BaselineError, NotWritten
from pytest_gpubudget.system import jsonfile
from pytest_gpubudget.system.files import locked, write_atomically

#: What tells the cases of one test apart: their parameters, or else their last number.
_CASE = re.compile(r"\[.*|\d+(?=[^\d\[:]*$)", re.DOTALL)


class Key(NamedTuple):
    kind: FileKind
    #: The GPU model for memory, the hardware for times.
    environment: str
    nodeid: str


#: By path inside the folder: a file's bytes, or why they cannot be had.
Contents = Mapping[str, bytes | str]


class Store:
    """Reads and writes the baseline folder; with `contents`, reads those, for a remote worker."""

    def __init__(self, root: Path, contents: Contents | None = None) -> None:
        self.root = root
        self._contents = contents
        self._cache: dict[Path, BaselineFile] = {}

    def path(self, key: Key) -> Path:
        module = key.nodeid.partition("::")[0]
        *folders, name = map(_safe, module.removesuffix(".py").split("/"))
        return self.root.joinpath(key.kind, _safe(key.environment), *folders, f"{name}.json")

    def get(self, key: Key) -> Entry:
        """One test's baselines. Each file is read once."""
        return self._file(self.path(key), key.kind).tests.get(key.nodeid.partition("::")[2], {})

    def cases(self, key: Key) -> dict[str, Entry]:
        """By node id, those of all the cases of its test."""
        module, _, test = key.nodeid.partition("::")
        tests, stem = self._file(self.path(key), key.kind).tests, without_its_case(test)
        return {f"{module}::{n}": each for n, each in tests.items() if without_its_case(n) == stem}

    def entries(self, kind: FileKind, environment: str) -> dict[str, Entry]:
        """By node id, from the files that can be read."""
        folder = self.root / kind / _safe(environment)
        found: dict[str, Entry] = {}
        sent = self._contents
        for path in self._files(kind) if sent is None else (self.root / name for name in sent):
            with suppress(BaselineError):
                if path.is_relative_to(folder):
                    file = self._file(path, kind)
                    found |= {f"{file.module}::{test}": each for test, each in file.tests.items()}
        return found

    def _file(self, path: Path, kind: FileKind) -> BaselineFile:
        if path not in self._cache:
            self._cache[path] = _decoded(path, self._content(path), kind)
        return self._cache[path]

    def _content(self, path: Path) -> bytes | str | None:
        if self._contents is None:
            return _content(path)
        return self._contents.get(path.relative_to(self.root).as_posix())

    def contents(self) -> Contents:
        return {
            path.relative_to(self.root).as_posix(): content
            for kind in KINDS
            for path in self._files(kind)
            if (content := _content(path)) is not None
        }

    def _files(self, kind: FileKind) -> list[Path]:
        return sorted((self.root / kind).glob("*/**/*.json"))

    def other_environments(self, key: Key) -> list[str]:
        """Where else this test's module has baselines of this kind."""
        if self._contents is None:
            names = {folder.name for folder in (self.root / key.kind).glob("*")}
        else:
            names = {path.split("/")[1] for path in self._contents}
        paths = {name: self.path(key._replace(environment=name)) for name in names}
        exists = Path.exists if self._contents is None else self._content
        return sorted(n for n, path in paths.items() if n != key.environment and exists(path))

    def save(self, entries: Mapping[Key, Entry], like: Store | None = None) -> list[BaselineError]:
        """Replaces these tests' baselines and keeps all others. Returns what went wrong.

        With `like`, the others are that store's, so the files can be copied over its own.
        """
        by_file: dict[Path, list[Key]] = defaultdict(list)
        for key in entries:
            by_file[self.path(key)].append(key)
        errors = []
        for path, keys in by_file.items():
            try:
                with self._editing(path, keys[0].kind) as file:
                    if like is not None:
                        original = like.path(keys[0])
                        file.tests = _decoded(original, _content(original), keys[0].kind).tests
                    for key in keys:
                        file.module, _, test = key.nodeid.partition("::")
                        file.tests[test] = entries[key]
            except BaselineError as error:
                errors.append(error)
        return errors

    def prune(self, is_gone: Callable[[Key], bool]) -> tuple[list[str], list[BaselineError]]:
        """Drops the baselines that `is_gone` picks. Returns their tests, and what went wrong."""
        dropped: set[str] = set()
        errors = []
        for kind in KINDS:
            for path in self._files(kind):
                environment = path.relative_to(self.root / kind).parts[0]
                try:
                    with self._editing(path, kind) as file:
                        keys = {
                            t: Key(kind, environment, f"{file.module}::{t}") for t in file.tests
                        }
                        gone = [test for test, key in keys.items() if is_gone(key)]
                        file.tests.update({test: {} for test in gone})
                    dropped.update(keys[test].nodeid for test in gone)
                except BaselineError as error:
                    errors.append(error)
        return sorted(dropped), errors

    @contextmanager
    def _editing(self, path: Path, kind: FileKind) -> Iterator[BaselineFile]:
        """Reads the file afresh under a lock, and writes it back only if it was changed."""
        self._cache.pop(path, None)
        try:
            with locked(path.parent):
                file = _decoded(path, _content(path), kind)
                before = dict(file.tests)
                yield file
                file.tests = {test: entry for test, entry in file.tests.items() if entry}
                if file.tests == before:
                    return
                if file.tests:
                    write_atomically(path, _within_limits(path, encode(file)))
                else:
                    path.unlink()
        except OSError as error:
            raise NotWritten(f"Cannot write the baseline {path}: {error.strerror}") from None


def _content(path: Path) -> bytes | str | None:
    try:
        return jsonfile.read(path, LIMITS)
    except FileNotFoundError:
        return None
    except OSError as error:
        return f"Cannot read the baseline {path}: {error.strerror}"
    except ValueError as error:
        return _unusable(path, error)


def _decoded(path: Path, content: bytes | str | None, kind: FileKind) -> BaselineFile:
    if isinstance(content, str):
        raise BaselineError(content)
    try:
        return BaselineFile("") if content is None else decode(content, kind)
    except BaselineError as error:
        raise BaselineError(_unusable(path, error)) from None


def _unusable(path: Path, cause: Exception) -> str:
    return (
        f"Cannot use the baseline {path}: {cause}.\n"
        "The file was left as it is. Repair or restore it, or delete it and record it again."
    )


def _within_limits(path: Path, data: bytes) -> bytes:
    try:
        LIMITS.check_size(len(data))
    except ValueError as error:
        raise BaselineError(
            f"Cannot write the baseline {path}: {error}; split the module"
        ) from None
    return data


def _safe(part: str) -> str:
    """A path component that stays inside its folder, and differs for different text."""
    if re.fullmatch(r"\w[\w.-]{0,99}", part, re.ASCII):
        return part
    digest = hashlib.sha256(part.encode(errors="backslashreplace")).hexdigest()[:10]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', part)[:60]}+{digest}"


def without_its_case(test: str) -> str:
    """Of a test's name inside its file."""
    return _CASE.sub("", test)
