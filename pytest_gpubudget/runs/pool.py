"""New pytest processes that make fresh runs, of the work tree or of a revision."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_gpubudget.model.errors import RunError, SettingError, ShutOut
from pytest_gpubudget.runs.channel import WORKER_VARIABLE, Channel, Connection
from pytest_gpubudget.system import git
from pytest_gpubudget.system.processes import Supervised
from pytest_gpubudget.system.roles import SESSION_VARIABLE


@dataclass(frozen=True)
class Launch:
    """How the session itself was started, so that a worker collects the same tests."""

    args: Sequence[str]
    directory: Path
    root: Path
    environ: Mapping[str, str]
    path: Sequence[str]
    device: str = "cpu"
    start_timeout_s: float = 600
    #: The test files, which a worker collects in place of the paths in `args`.
    modules: Sequence[Path] = ()
    #: For the revision's side: the arguments of a RevisionFinder.
    revision: Mapping[str, Any] | None = None
    may_fork: bool = True


class Pool:
    """One worker that forks a process for each run or, where it cannot, a worker for each run.

    On a CPU those stay, so that imports and collection are paid once for the suite. On a GPU each
    holds a context, so only the latest stays.
    """

    def __init__(self, launch: Launch) -> None:
        #: Whether the GPU has refused its workers a context.
        self.is_shut_out = False
        self._launch = launch
        self._workers: dict[int, WorkerProcess] = {}
        self._forks = True
        #: By test, the index of its latest run.
        self._served: dict[str, int] = {}
        self._cannot_start: RunError | None = None

    @contextmanager
    def worker(self, test: str, index: int) -> Iterator[WorkerProcess]:
        """A test's runs with different `index` share no process. An exception kills the worker."""
        if self._cannot_start is not None:
            raise self._cannot_start.with_traceback(None)
        on_gpu = self._launch.device != "cpu"
        if on_gpu and not self._forks and self._served.get(test, index) != index:
            self.close()
        self._served[test] = index
        slot = 0 if self._forks or on_gpu else index
        try:
            if slot not in self._workers:
                self._start(slot)
            yield self._workers[slot]
        except BaseException:
            if slot in self._workers:
                self._workers.pop(slot).kill()
            raise

    def shut_out(self) -> None:
        self.is_shut_out = True
        self.close()

    def _start(self, slot: int) -> None:
        try:
            self._workers[slot] = WorkerProcess(self._launch)
            self._forks = self._workers[slot].ask(
                self._launch.may_fork, self._launch.start_timeout_s
            )
        except (RunError, OSError) as error:
            kind = ShutOut if isinstance(error, ShutOut) else RunError
            self._cannot_start = kind(f"pytest could not be started: {error}")
            raise self._cannot_start from None

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].kill()


class WorkerProcess(Connection):
    """A new pytest, started as the session was."""

    def __init__(self, launch: Launch) -> None:
        self._child = child = Supervised()
        plan = {
            "args": launch.args,
            "path": launch.path,
            "device": launch.device,
            "modules": [str(module) for module in launch.modules],
            "revision": launch.revision,
        }
        (child.folder / "plan.json").write_text(json.dumps(plan))
        environ = {
            # The layout of dicts and sets changes a step's speed by a few percent.
            "PYTHONHASHSEED": "0",
            # Lets torch.cuda.is_available() answer without spoiling later forks.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            **launch.environ,
            WORKER_VARIABLE: json.dumps({"folder": str(child.folder)}),
            SESSION_VARIABLE: str(os.getpid()),
        }
        with child.log.open("wb") as log:
            bootstrap = str(Path(__file__).with_name("bootstrap.py"))
            process = child.start(
                bootstrap, cwd=launch.directory, env=environ, stdout=subprocess.PIPE, stderr=log
            )
        assert process.stdout is not None and process.stdin is not None
        super().__init__(Channel(process.stdout, process.stdin), child.log)

    def kill(self) -> None:
        self._child.close()
        self.close()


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
