"""A copy of pytest's process from before the first test, which forks a process for each run.

Imports, conftest files and session hooks have run once, and do not run again.
"""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from pytest_gpubudget.model.errors import RunError
from pytest_gpubudget.runs.channel import Channel, Connection, Echo
from pytest_gpubudget.runs.server import Server
from pytest_gpubudget.system import descriptors, processes
from pytest_gpubudget.system.roles import SESSION_VARIABLE

_ANSWER_S = 60


class Spare:
    is_shut_out = False

    def __init__(self, serve: Callable[[Server, Path], NoReturn]) -> None:
        """`serve` is called in the copy, with a folder of its own."""
        self._child = child = processes.Supervised()
        self._line: Connection | None = None
        self._is_closed = False
        (requests, outgoing), (incoming, replies) = os.pipe(), os.pipe()
        self._pipes = os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb")
        session = str(os.getpid())

        def part_from_pytest() -> None:
            for pipe in self._pipes:
                pipe.close()
            descriptors.send_output_to(child.log)
            descriptors.open_anew(keep=child.log)
            os.environ[SESSION_VARIABLE] = session

        def work() -> None:
            try:
                serve(Server((requests, replies), [child.folder]), child.folder)
            except BaseException:
                traceback.print_exc()
                raise

        child.fork(part_from_pytest, work)
        os.close(requests)
        os.close(replies)

    def is_usable(self) -> bool:
        if self._line is None and not self._is_closed:
            self._line = Connection(Channel(*self._pipes), self._child.log)
            with suppress(RunError):
                if self._line.ask(True, _ANSWER_S):
                    self._child.pid = self._line.ask(Echo(), _ANSWER_S).pid
            if not self._child.pid:
                self.close()
        return not self._is_closed

    @contextmanager
    def worker(self, test: str, index: int) -> Iterator[Connection]:
        """An exception kills the run, and not the copy, of which there is only one."""
        assert self._line is not None
        try:
            yield self._line
        except BaseException:
            try:
                self._end_the_run(self._line)
            except RunError:
                self.close()
            raise

    def _end_the_run(self, line: Connection) -> None:
        processes.kill_descendants(self._child.pid)
        line.send(Echo())
        while not isinstance(line.receive(_ANSWER_S), Echo):
            pass

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._child.close()
        for end in self._pipes if self._line is None else (self._line,):
            end.close()
