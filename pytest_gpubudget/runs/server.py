"""A worker's side: answering requests, each in a process of its own where that is safe."""

import gc
import os
import signal
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from pytest_gpubudget.model.errors import RunError
from pytest_gpubudget.runs.channel import TURN, Channel, Echo
from pytest_gpubudget.runs.journal import Journal
from pytest_gpubudget.system import processes

_PROBE_TIMEOUT_S = 30


class Server:
    def __init__(self, pipes: tuple[int, int], folders: Sequence[Path]) -> None:
        self._folders = folders
        # A forked run has no reader thread, so its turns reach it through a pipe.
        self._turns, grant = os.pipe()
        self._channel = Channel(
            os.fdopen(pipes[0], "rb"),
            os.fdopen(pipes[1], "wb"),
            on_turn=lambda: os.write(grant, b"."),
            on_close=self._die,
        )

    def wait_for_turn(self) -> None:
        self._channel.send(TURN)
        os.read(self._turns, 1)

    def _die(self) -> NoReturn:
        journal = Journal.inherited()
        processes.end_with_the_parent(self._folders, undo=journal.close if journal else None)

    def serve(self, answer: Callable[[Any], object], probe: Callable[[], None]) -> NoReturn:
        """`probe` does a little of all that could hang or fail in a forked process."""
        try:
            may_fork = self._channel.receive()
            gc.collect()
            forks = may_fork and _can_fork(probe)
            self._channel.send(forks)
            while True:
                self._answer(answer, self._channel.receive(), forks)
        except (EOFError, BrokenPipeError):
            self._channel.reader.join()  # It ends the process.
            self._die()

    def _answer(self, answer: Callable[[Any], object], request: Any, forks: bool) -> None:
        if isinstance(request, Echo):
            self._channel.send(Echo(os.getpid()))
        elif not forks:
            self._channel.send(answer(request))
        else:
            _, status = processes.in_fork(lambda: self._channel.send(answer(request)))
            if status != processes.DONE:
                how = processes.cause_of_death(status)
                self._channel.send(RunError(f"a fresh process died with {how}"))


def _can_fork(probe: Callable[[], None]) -> bool:
    def probe_with_deadline() -> None:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PROBE_TIMEOUT_S)
        probe()

    return (
        processes.prepare_to_fork() and processes.in_fork(probe_with_deadline)[1] == processes.DONE
    )
