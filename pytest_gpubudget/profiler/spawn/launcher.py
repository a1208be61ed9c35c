"""The process between a test and its ranks. It imports torch once, forks them, and watches them."""

import multiprocessing
import os
import pickle
import re
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from pytest_gpubudget.profiler.spawn import rank
from pytest_gpubudget.profiler.spawn.job import Ending, Job
from pytest_gpubudget.runs import whereabouts
from pytest_gpubudget.system import processes, roles
from pytest_gpubudget.tracking.internals import load_compiler

#: A rank that dies makes the others raise, and the first cause is the one to report.
_SETTLE_S = 0.3


def main(folder_name: str) -> None:
    folder = Path(folder_name)
    job: Job = pickle.loads((folder / "job").read_bytes())
    os.environ[roles.ROOT_VARIABLE] = str(os.getpid())
    if job.new_backend is not None:
        load_compiler()
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pipes = [context.Pipe(duplex=False) for _ in job.devices]
    ranks = [
        context.Process(target=rank.main, args=(job, number, folder, outgoing))
        for number, (_, outgoing) in enumerate(pipes)
    ]
    try:
        for process in ranks:
            process.start()
        threading.Thread(target=_end_with_the_test, args=(folder,), daemon=True).start()
        result = _watch(ranks, [incoming for incoming, _ in pipes], job.timeout_s, folder)
    finally:
        processes.kill_descendants(os.getpid())
        for process in multiprocessing.active_children():
            process.join()
    (folder / "result").write_bytes(pickle.dumps(result))
    os._exit(0)


def _watch(
    ranks: Sequence[Any], pipes: Sequence[Any], timeout_s: float, folder: Path
) -> list[Ending] | str:
    deadline = time.monotonic() + timeout_s
    heard: dict[int, Ending | str] = {}
    failure = None
    while (left := [n for n in range(len(ranks)) if n not in heard]) and (
        left_s := deadline - time.monotonic()
    ) > 0:
        # A loader's worker may keep a dead rank's end of the pipe open, hence the short wait.
        wait([pipes[n] for n in left] + [ranks[n].sentinel for n in left], min(left_s, 1))
        for number in left:
            status = ranks[number].exitcode
            if pipes[number].poll():
                heard[number] = pipes[number].recv()
            elif status is not None:
                return f"Rank {number} of {len(ranks)} died with {processes.cause_of_death(status)}"
            if isinstance(ending := heard.get(number), Ending) and ending.unmeasured:
                return [ending]
            if isinstance(ending, str) and failure is None:
                failure, deadline = ending, time.monotonic() + _SETTLE_S
    if failure is not None:
        return failure
    if not left:
        return [ending for _, ending in sorted(heard.items()) if isinstance(ending, Ending)]
    for number in left if hasattr(signal, "SIGUSR1") else ():
        with suppress(OSError):
            os.kill(ranks[number].pid, signal.SIGUSR1)
    time.sleep(_SETTLE_S)
    places = [_where(folder, n) if n in left else "had finished" for n in range(len(ranks))]
    return whereabouts.hung(timeout_s, "spawn's timeout=", places)


def _where(folder: Path, number: int) -> str:
    path = rank.stack_file(folder, number)
    main_thread = path.read_text(errors="replace").split("\n\n")[-1] if path.exists() else ""
    places = re.findall(r'File "(.*)", line (\d+)', main_thread)
    stack = [(file.encode().decode("unicode_escape"), int(line)) for file, line in places]
    return whereabouts.describe(stack) if stack else "does not answer"


def _end_with_the_test(folder: Path) -> None:
    os.read(0, 1)
    processes.end_with_the_parent([folder])
