"""New pytest processes that make fresh runs, started when the first is needed."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_gpubudget.errors import RunError
from pytest_gpubudget.runs.channel import SESSION_VARIABLE, WORKER_VARIABLE, Channel
from pytest_gpubudget.runs.forking import kill_descendants
from pytest_gpubudget.runs.line import Line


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
        self._workers: dict[int, Worker] = {}
        self._forks = True
        #: By test, the index of its latest run.
        self._served: dict[str, int] = {}
        self._cannot_start: str | None = None

    @contextmanager
    def worker(self, test: str, index: int) -> Iterator[Worker]:
        """A test's runs with different `index` share no process. An exception kills the worker."""
        if self._cannot_start is not None:
            raise RunError(self._cannot_start)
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
            self._workers[slot] = Worker(self._launch)
            self._forks = self._workers[slot].ask(
                self._launch.may_fork, self._launch.start_timeout_s
            )
        except (RunError, OSError) as error:
            self._cannot_start = f"pytest could not be started: {error}"
            raise RunError(self._cannot_start) from None

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].kill()


class Worker(Line):
    def __init__(self, launch: Launch) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="gpubudget-"))
        self._log = self._folder / "log"
        plan = {
            "args": launch.args,
            "path": launch.path,
            "device": launch.device,
            "modules": [str(module) for module in launch.modules],
            "revision": launch.revision,
        }
        (self._folder / "plan.json").write_text(json.dumps(plan))
        environ = {
            # The layout of dicts and sets changes a step's speed by a few percent.
            "PYTHONHASHSEED": "0",
            # Lets torch.cuda.is_available() answer without spoiling later forks.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            **launch.environ,
            WORKER_VARIABLE: json.dumps({"folder": str(self._folder)}),
            SESSION_VARIABLE: str(os.getpid()),
        }
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, str(Path(__file__).with_name("bootstrap.py"))],
                cwd=launch.directory,
                env=environ,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        assert self._process.stdout is not None and self._process.stdin is not None
        super().__init__(Channel(self._process.stdout, self._process.stdin), self._log)

    def kill(self) -> None:
        kill_descendants(self._process.pid)
        if hasattr(os, "killpg"):  # Reaches the processes whose parent has already gone.
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        self.close()
        shutil.rmtree(self._folder, ignore_errors=True)
