"""The process between a test and its ranks. It imports torch once, forks them, and watches them."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import re
import shutil
import signal
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil

from pytest_gpubudget.measure.meter import load_lazy_modules
from pytest_gpubudget.ranks import launched, rank, whereabouts
from pytest_gpubudget.ranks.spawning import Ending, Job

#: A rank that dies makes the others raise, and the first cause is the one to report.
_SETTLE_S = 0.3


def main(folder_name: str) -> None:
    folder = Path(folder_name)
    job: Job = pickle.loads((folder / "job").read_bytes())
    os.environ[launched.ROOT_VARIABLE] = str(os.getpid())
    if job.new_backend is not None:
        load_lazy_modules()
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
        _kill_all()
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
                return f"Rank {number} of {len(ranks)} died with {_how(status)}"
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


def _how(status: int) -> str:
    if status >= 0:
        return f"exit status {status}"
    hint = ", as when the machine runs out of memory" if -status == 9 else ""
    return f"signal {-status} ({signal.strsignal(-status)}){hint}"


def _where(folder: Path, number: int) -> str:
    path = rank.stack_file(folder, number)
    main_thread = path.read_text(errors="replace").split("\n\n")[-1] if path.exists() else ""
    places = re.findall(r'File "(.*)", line (\d+)', main_thread)
    stack = [(file.encode().decode("unicode_escape"), int(line)) for file, line in places]
    return whereabouts.describe(stack) if stack else "does not answer"


def _kill_all() -> None:
    children = psutil.Process().children(recursive=True)
    for child in children:
        with suppress(psutil.Error):
            child.kill()
    for process in multiprocessing.active_children():
        process.join()


def _end_with_the_test(folder: Path) -> None:
    os.read(0, 1)
    _kill_all()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
