"""The work tree's pool and the revision's, each made when it is first needed."""

from __future__ import annotations

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from pytest_gpubudget.errors import RunError, SettingError
from pytest_gpubudget.runs import revision as git
from pytest_gpubudget.runs.pool import Launch, Pool


class Sides:
    def __init__(self, launch: Launch, revision: git.Revision | None) -> None:
        self._launch = launch
        self._launches = {False: launch}
        self._revision = revision
        self._pools: dict[bool, Pool] = {}
        self._folder: Path | None = None

    def pool(self, of_revision: bool) -> Pool:
        if of_revision not in self._pools:
            self._pools[of_revision] = Pool(self.launch(of_revision))
        return self._pools[of_revision]

    def launch(self, of_revision: bool) -> Launch:
        if of_revision not in self._launches:
            self._launches[of_revision] = self._check_out()
        return self._launches[of_revision]

    def _check_out(self) -> Launch:
        assert self._revision is not None
        top, launch = self._revision.top, self._launch
        self._folder = self._folder or Path(tempfile.mkdtemp(prefix="gpubudget-")).resolve()
        checkout = self._folder / top.name
        try:
            shutil.rmtree(checkout, ignore_errors=True)
            git.check_out(top, self._revision.commit, checkout)
            ignored = git.ignored_paths(top)
        except (SettingError, OSError) as error:
            raise RunError(f"it could not be checked out: {error}") from None

        def moved(path: Path) -> Path:
            real = path.resolve()
            return checkout / real.relative_to(top) if real.is_relative_to(top) else path

        def moved_argument(argument: str) -> str:
            option, equals, value = (
                argument.partition("=") if argument[:1] == "-" else ("", "", argument)
            )
            path = value.partition("::")[0]
            # From a directory inside the work tree, a relative path is right as it is.
            if not path or not (Path(path).is_absolute() or directory == launch.directory):
                return argument
            original = launch.directory / path
            if (counterpart := moved(original)) == original or not os.path.exists(counterpart):
                return argument
            return f"{option}{equals}{counterpart}"

        directory, root = moved(launch.directory), moved(launch.root)
        for folder in (directory, root):
            folder.mkdir(parents=True, exist_ok=True)
        return replace(
            launch,
            args=[f"--rootdir={root}", *map(moved_argument, launch.args)],
            directory=directory,
            root=root,
            modules=[module for module in map(moved, launch.modules) if module.exists()],
            revision={"top": str(top), "checkout": str(checkout), "ignored": ignored},
        )

    def close(self) -> None:
        try:
            while self._pools:
                self._pools.popitem()[1].close()
        finally:
            if self._folder is not None:
                shutil.rmtree(self._folder, ignore_errors=True)
