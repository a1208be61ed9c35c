"""The workers of one pytest session, started when the first fresh run is needed."""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from pytest_gpubudget.errors import RunError
from pytest_gpubudget.runs.channel import SESSION_VARIABLE, WORKER_VARIABLE, Channel

START_TIMEOUT_S = 600

# Moves the pipes off the standard streams before pytest captures those.
_BOOTSTRAP = f"""
import json, os, sys
setup = json.loads(os.environ["{WORKER_VARIABLE}"])
setup["pipes"] = os.dup(0), os.dup(1)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
sys.path[:] = setup.pop("path")
os.environ["{WORKER_VARIABLE}"] = json.dumps(setup)
import pytest
sys.exit(pytest.main(sys.argv[1:]))
"""


@dataclass(frozen=True)
class Launch:
    """How the session itself was started, so that a worker collects the same tests."""

    args: Sequence[str]
    directory: Path
    environ: Mapping[str, str]
    path: Sequence[str]


class Pool:
    """One worker that forks a process for each run or, where it cannot, a worker for each run.

    Either way, imports and collection are paid once for the suite.
    """

    def __init__(self, launch: Launch, device: str) -> None:
        self._launch = launch
        self._device = device
        self._workers: dict[int, _Worker] = {}
        self._forks = True
        self._cannot_start: RunError | None = None

    def run(self, request: object, index: int, timeout_s: float) -> Any:
        """Runs with different `index` never share a process."""
        if self._cannot_start is not None:
            raise RunError(str(self._cannot_start))
        slot = 0 if self._forks else index
        try:
            if slot not in self._workers:
                self._start(slot)
            reply = self._workers[slot].ask(request, timeout_s)
        except BaseException:
            if slot in self._workers:
                self._workers.pop(slot).kill()
            raise
        if isinstance(reply, RunError):
            raise reply
        return reply

    def _start(self, slot: int) -> None:
        try:
            self._workers[slot] = _Worker(self._launch, self._device)
            self._forks = self._workers[slot].ask(None, START_TIMEOUT_S)
        except (RunError, OSError) as error:
            self._cannot_start = RunError(f"pytest could not be started again: {error}")
            raise self._cannot_start from None

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].kill()


class _Worker:
    def __init__(self, launch: Launch, device: str) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="gpubudget-"))
        self._log = self._folder / "log"
        setup = {"folder": str(self._folder), "device": device, "path": list(launch.path)}
        environ = {
            # The layout of dicts and sets changes a step's speed by a few percent.
            "PYTHONHASHSEED": "0",
            # Lets torch.cuda.is_available() answer without spoiling later forks.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
            **launch.environ,
            WORKER_VARIABLE: json.dumps(setup),
            SESSION_VARIABLE: str(os.getpid()),
        }
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *launch.args],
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
        try:
            self._channel.send(request)
            return self._channel.receive(timeout_s)
        except TimeoutError:
            raise RunError(f"a fresh process gave no answer within {timeout_s:.0f} s") from None
        except (EOFError, OSError):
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
