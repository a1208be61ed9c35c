"""Runs jobs in other processes, so that one that raises, hangs or crashes costs only itself."""

import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch

from pytest_gpubudget.tracking import internals

Record = dict[str, Any]

OUT_OF_TIME = "the time for this part ran out"
_POLL_S = 0.2
_FOLDERS = re.compile(r"(?<![\w.])(?:[A-Z]:|\.\.)?[/\\](?:[\w.@+~-]+[/\\])+")
_UUID = re.compile(r"(?:GPU-|MIG-)?[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass(frozen=True)
class Job:
    #: Takes what `work` returns, or else `error` or `not_run`, and `took_s`.
    record: Record
    work: Callable[[], Record]
    timeout_s: float = 60
    environ: Mapping[str, str] = field(default_factory=dict)


#: Jobs that share a process. After one has failed, the rest get a new one.
Batch = Sequence[Job]


class Runner:
    def __init__(self, folder: Path, deadline: float, may_fork: bool = True) -> None:
        #: For temporary files.
        self.folder = folder
        #: By `time.monotonic`. It ends the jobs that are under way too.
        self.deadline = deadline
        if os.name == "posix":  # A job that is killed leaves its semaphores to this process.
            with patch.dict(os.environ, PYTHONWARNINGS="ignore:resource_tracker"):
                resource_tracker.ensure_running()
        self._context: Any = multiprocessing.get_context("spawn")
        if may_fork and "forkserver" in multiprocessing.get_all_start_methods():
            self._context = multiprocessing.get_context("forkserver")
            # Neither import starts CUDA, and together they take longer than most jobs.
            self._context.set_forkserver_preload(["torch", internals.COMPILER])

    def run(self, *queues: tuple[Sequence[Batch], int]) -> None:
        """Works off the queues side by side, each with its number of processes at a time."""
        pools = [ThreadPoolExecutor(max(1, width)) for _, width in queues]
        try:
            futures = [
                pool.submit(self._run_batch, batch)
                for pool, (batches, _) in zip(pools, queues, strict=True)
                for batch in batches
            ]
            for future in futures:
                future.result()
        except BaseException:
            self.deadline = 0
            raise
        finally:
            for pool in pools:
                pool.shutdown()

    def in_turn(self, *batches: Batch) -> None:
        self.run((batches, 1))

    def _run_batch(self, batch: Batch) -> None:
        left = list(batch)
        while left and time.monotonic() < self.deadline:
            self._run_process(left)
        for job in left:
            job.record["not_run"] = OUT_OF_TIME

    def _run_process(self, left: list[Job]) -> None:
        """Takes jobs off the list, up to the first that fails."""
        reader, writer = self._context.Pipe(duplex=False)
        with reader, tempfile.NamedTemporaryFile(dir=self.folder) as log:
            tasks = [(job.work, job.environ) for job in left]
            process = self._context.Process(target=_serve, args=(tasks, writer, log.name))
            with writer:
                process.start()
            try:
                while left:
                    job, began = left.pop(0), time.monotonic()
                    try:
                        job.record.update(self._receive(reader, job.timeout_s))
                    except EOFError:
                        process.join(5)
                        said = " ".join(log.read().decode(errors="replace").splitlines()[-3:])
                        cause = f"its process ended with status {process.exitcode}. {said}"
                        job.record["error"] = anonymous(cause)
                    job.record["took_s"] = round(time.monotonic() - began, 2)
                    if why_missing(job.record):
                        return
            finally:
                _kill(process.pid if process.is_alive() else None)
                process.join(10)

    def _receive(self, reader: Connection, timeout_s: float) -> Record:
        limit = time.monotonic() + timeout_s
        while not reader.poll(_POLL_S):
            if time.monotonic() > self.deadline:
                return {"not_run": OUT_OF_TIME}
            if time.monotonic() > limit:
                return {"error": f"it hung, and was stopped after {timeout_s:g} s"}
        return dict(reader.recv())


def why_missing(record: Record) -> str | None:
    return record.get("error") or record.get("not_run")


def anonymous(message: str) -> str:
    """One short line, without the folders and the card's UUID that would identify the machine."""
    return " ".join(_UUID.sub("", _FOLDERS.sub("", message)).split())[:500]


def _serve(
    tasks: list[tuple[Callable[[], Record], Mapping[str, str]]], pipe: Connection, log: str
) -> None:
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.set_num_threads(1)
    for work, environ in tasks:
        os.environ.update(environ)
        try:
            pipe.send(work())
        except Exception as error:  # A CUDA error may outlast it, so this process is done.
            pipe.send({"error": anonymous(f"{type(error).__name__}: {error}")})
            break
    # Waits to be killed with its children, which an exit would leave behind.
    if parent := multiprocessing.parent_process():
        parent.join()


def _kill(pid: int | None) -> None:
    if pid is None:
        return
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        for each in (*process.children(recursive=True), process):
            with suppress(psutil.Error):
                each.kill()
