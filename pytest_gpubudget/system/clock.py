"""The clocks, and what the scheduler says this process has waited for."""

import os
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import psutil

from pytest_gpubudget.system import roles

# Bound on import, so that a test which mocks the time module does not stop them.
now = time.perf_counter
unix_time = time.time
sleep = time.sleep
_thread_time = time.thread_time

_LIST_THREADS_EVERY_S = 0.1
_POLL_S, _MOST_POLLS = 5e-5, 5000


def cpu_time() -> float:
    """This thread's CPU time; wall time where the system counts that only in coarse ticks."""
    return _thread_time() if has_cpu_time() else now()


@cache
def has_cpu_time() -> bool:
    readings = [_thread_time() for _ in range(100)]
    return len(set(readings)) > 10


def is_traced() -> bool:
    """Whether coverage, a debugger or a profiler is called for this thread's Python code."""
    if sys.gettrace() is not None or sys.getprofile() is not None:
        return True
    monitoring = getattr(sys, "monitoring", None)  # From Python 3.12.
    return monitoring is not None and any(
        monitoring.get_tool(tool) is not None
        for tool in (monitoring.DEBUGGER_ID, monitoring.COVERAGE_ID, monitoring.PROFILER_ID)
    )


class Waits(NamedTuple):
    """Running totals in seconds. Helpers are other threads, child processes and other ranks."""

    own_s: float = 0.0
    helpers_s: float = 0.0
    helpers_cpu_s: float = 0.0
    #: Without torch's thread pool, which spins while the main thread sleeps.
    workers_cpu_s: float = 0.0


class Scheduler:
    """How long threads were ready to run without getting a core. Only Linux tells."""

    def __init__(self) -> None:
        self._own = f"/proc/self/task/{threading.get_native_id()}"
        self._helpers: dict[str, tuple[float, float]] = {}
        self._workers: set[str] = set()
        self._helpers_cpu_s = self._helpers_wait_s = self._workers_cpu_s = 0.0
        self._list_due = 0.0

    def waits(self) -> Waits:
        for helper, (cpu_before, wait_before) in list(self._helpers.items()):
            if (reading := _schedstat(helper)) is None:
                del self._helpers[helper]
                continue
            self._helpers[helper] = reading
            self._helpers_cpu_s += reading[0] - cpu_before
            if helper in self._workers:
                self._workers_cpu_s += reading[0] - cpu_before
            self._helpers_wait_s += reading[1] - wait_before
        _, own_s = _schedstat(self._own) or (0.0, 0.0)
        return Waits(own_s, self._helpers_wait_s, self._helpers_cpu_s, self._workers_cpu_s)

    def find_helpers(self) -> None:
        if now() < self._list_due:
            return
        self._list_due = now() + _LIST_THREADS_EVERY_S
        names = {f"/proc/self/task/{t.native_id}": t.name for t in threading.enumerate()}
        for task in _tasks("self") + _other_ranks():
            is_ours = task == self._own or names.get(task, "").startswith("gpubudget")
            if not is_ours and task not in self._helpers and (reading := _schedstat(task)):
                self._helpers[task] = reading
                if task in names or not task.startswith("/proc/self/"):
                    self._workers.add(task)


def machine_cpu_s() -> float:
    """The CPU time of every process on the machine."""
    times = psutil.cpu_times()
    return float(times.user + times.system + getattr(times, "nice", 0))


def wait_for_threads(name: bytes) -> None:
    """Until no thread with this in its name is ready to run. Where that is not told, a moment."""
    paths = [f"{task}/stat" for task in _tasks("self") if name in _read(f"{task}/comm")]
    idle = 0
    for _ in range(_MOST_POLLS):
        # Sleeping hands over the interpreter, which such a thread may be waiting for.
        sleep(_POLL_S if paths else 20 * _POLL_S)
        is_idle = not any(_read(path).rpartition(b") ")[2][:1] == b"R" for path in paths)
        if (idle := idle + 1 if is_idle else 0) == 2:
            return


def descendants(pid: int) -> list[int]:
    """Their process ids. psutil reads every process of the machine, which Linux can spare it."""
    if not os.path.exists("/proc/thread-self/children"):
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    return list({int(task.split("/")[2]) for task in _tasks(str(pid))} - {pid})


def _other_ranks() -> list[str]:
    """A step waits for them, so what holds them up holds it up."""
    if (root := roles.root_pid()) is None:
        return []
    ours = (f"/proc/{root}/", f"/proc/{os.getpid()}/")
    return [task for task in _tasks(str(root)) if not task.startswith(ours)]


def _tasks(process: str) -> list[str]:
    tasks = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{process}/task"):
            tasks.append(task := f"/proc/{process}/task/{thread}")
            for child in _read(f"{task}/children").split():
                tasks += _tasks(child.decode())
    return tasks


def _schedstat(task: str) -> tuple[float, float] | None:
    fields = _read(f"{task}/schedstat").split()
    return (int(fields[0]) / 1e9, int(fields[1]) / 1e9) if fields else None


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""
