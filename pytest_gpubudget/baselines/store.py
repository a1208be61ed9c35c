"""The baseline folder: one file for each kind, environment and test module."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pytest_gpubudget.baselines.format import BaselineFile, Entry, FileKind, decode, encode
from pytest_gpubudget.errors import BaselineError
from pytest_gpubudget.files import locked, write_atomically


class Key(NamedTuple):
    kind: FileKind
    #: The GPU model for memory, the hardware for times.
    environment: str
    nodeid: str


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._cache: dict[Path, BaselineFile] = {}

    def path(self, key: Key) -> Path:
        module = key.nodeid.partition("::")[0]
        *folders, name = map(_safe, module.removesuffix(".py").split("/"))
        return self.root.joinpath(key.kind, _safe(key.environment), *folders, f"{name}.json")

    def get(self, key: Key) -> Entry:
        """One test's baselines. Each file is read once."""
        path = self.path(key)
        if path not in self._cache:
            self._cache[path] = _read(path, key.kind) or BaselineFile("")
        return self._cache[path].tests.get(key.nodeid.partition("::")[2], {})

    def other_environments(self, key: Key) -> list[str]:
        """Where else this test's module has baselines of this kind."""
        names = sorted(folder.name for folder in (self.root / key.kind).glob("*"))
        elsewhere = (key._replace(environment=name) for name in names if name != key.environment)
        return [other.environment for other in elsewhere if self.path(other).exists()]

    def save(self, entries: Mapping[Key, Entry]) -> list[BaselineError]:
        """Replaces these tests' baselines and keeps all others. Returns what went wrong."""
        by_file: dict[Path, list[Key]] = defaultdict(list)
        for key in entries:
            by_file[self.path(key)].append(key)
        errors = []
        for path, keys in by_file.items():
            try:
                with self._editing(path, keys[0].kind) as file:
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
        kinds: tuple[FileKind, ...] = ("memory", "time")
        for kind in kinds:
            for path in sorted((self.root / kind).glob("*/**/*.json")):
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
                file = _read(path, kind) or BaselineFile("")
                before = dict(file.tests)
                yield file
                file.tests = {test: entry for test, entry in file.tests.items() if entry}
                if file.tests == before:
                    return
                if file.tests:
                    write_atomically(path, encode(file))
                else:
                    path.unlink()
        except OSError as error:
            raise BaselineError(f"Cannot write the baseline {path}: {error.strerror}") from None


def _read(path: Path, kind: FileKind) -> BaselineFile | None:
    try:
        return decode(path.read_bytes(), kind)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise BaselineError(f"Cannot read the baseline {path}: {error.strerror}") from None
    except BaselineError as error:
        raise BaselineError(
            f"Cannot use the baseline {path}: {error}.\n"
            "The file was left as it is. Repair or restore it, or delete it and record it again."
        ) from None


def _safe(part: str) -> str:
    """A path component that stays inside its folder, and differs for different text."""
    if re.fullmatch(r"\w[\w.-]{0,99}", part, re.ASCII):
        return part
    digest = hashlib.sha256(part.encode(errors="backslashreplace")).hexdigest()[:10]
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', part)[:60]}+{digest}"
