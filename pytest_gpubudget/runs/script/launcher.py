"""Starting `python script.py` under measurement, and waiting for it."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_gpubudget.runs.script import exchange, waiting
from pytest_gpubudget.runs.script.exchange import Outcome, Plan, Progress

#: The waits between two reports of progress begin at the one, and double up to the other.
_FIRST_WAIT_S, _LONGEST_WAIT_S = 10.0, 60.0


@dataclass(frozen=True)
class Ending:
    """All that is known once the script's process is gone."""

    #: Negative for a signal.
    status: int
    #: None if the script never imported torch.
    progress: Progress | None
    #: None too if the process was killed.
    outcome: Outcome | None


def launch(arguments: Sequence[str], plan: Plan, show: Callable[[Progress, float], None]) -> Ending:
    """`arguments` are Python's. `show` is called now and then, with the seconds so far."""
    with tempfile.TemporaryDirectory(prefix="gpubudget-") as name:
        folder, began, wait_s = Path(name).resolve(), time.monotonic(), _FIRST_WAIT_S
        exchange.write(folder, plan)
        command = [sys.executable, *arguments]
        # It inherits what this process did, such as the file of `--config <(…)`.
        process = subprocess.Popen(command, env=_environ(folder), close_fds=False)
        with _passing_signals_to(process):
            while True:
                with suppress(subprocess.TimeoutExpired):
                    status = process.wait(wait_s)
                    break
                show(exchange.read(folder, Progress) or Progress(), time.monotonic() - began)
                wait_s = min(2 * wait_s, _LONGEST_WAIT_S)
        return Ending(status, exchange.read(folder, Progress), exchange.read(folder, Outcome))


def _environ(folder: Path) -> dict[str, str]:
    environ, path = dict(os.environ), [str(Path(__file__).resolve().parent / "startup")]
    if (users := environ.get("PYTHONPATH")) is not None:
        environ[waiting.PATH_VARIABLE] = users
        path += [users] if users else []
    return environ | {waiting.FOLDER_VARIABLE: str(folder), "PYTHONPATH": os.pathsep.join(path)}


@contextmanager
def _passing_signals_to(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """The script decides what they mean. This process stays, to report what was measured."""

    def pass_on(number: int, _: object) -> None:
        if number != signal.SIGINT or not _shares_a_terminal():
            process.send_signal(number)

    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _shares_a_terminal() -> bool:
    """Then Ctrl-C has reached the script by itself."""
    if sys.platform == "win32":
        return True
    with suppress(OSError), open(os.ctermid(), "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
