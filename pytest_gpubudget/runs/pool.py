"""The workers of one pytest session, started when the first fresh run is needed."""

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

import psutil

from pytest_gpubudget.errors import RunError
from pytest_gpubudget.runs.channel import SESSION_VARIABLE, WORKER_VARIABLE, Channel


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


class Worker:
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
        self._channel = Channel(self._process.stdout, self._process.stdin)

    def ask(self, request: object, timeout_s: float) -> Any:
        self.send(request)
        return self.receive(timeout_s)

    def send(self, request: object) -> None:
        with suppress(OSError):  # The worker has ended, which `receive` explains.
            self._channel.send(request)

    def receive(self, timeout_s: float) -> Any:
        try:
            return self._channel.receive(timeout_s)
        except TimeoutError:
            raise RunError(
                f"a fresh process hung, and was stopped after {timeout_s:.0f} s "
                "(--gpu-budget-timeout sets the limit)"
            ) from None
        except EOFError:
            lines = self._log.read_text(errors="replace").strip().splitlines()
            said = f", saying: {' '.join(lines[-3:])[-300:]}" if lines else ""
            raise RunError(f"a fresh process ended early{said}") from None

    def kill(self) -> None:
        with suppress(psutil.Error):
            for child in psutil.Process(self._process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        if hasattr(os, "killpg"):  # Reaches the processes whose parent has already gone.
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            assert self._process.stdin is not None
            self._process.stdin.close()
        self._channel.reader.join(timeout=1)
        shutil.rmtree(self._folder, ignore_errors=True)
