"""A copy of pytest's process from before the first test, which forks a process for each run.

Imports, conftest files and session hooks have run once, and do not run again.
"""

from __future__ import annotations

import os
import random
import shutil
import signal
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from pytest_gpubudget.errors import RunError
from pytest_gpubudget.runs import descriptors, forking
from pytest_gpubudget.runs.channel import SESSION_VARIABLE, Channel, Echo
from pytest_gpubudget.runs.line import Line
from pytest_gpubudget.runs.server import Server

_ANSWER_S = 60


class Spare:
    is_shut_out = False

    def __init__(self, serve: Callable[[Server, Path], NoReturn]) -> None:
        """`serve` is called in the copy, with a folder of its own."""
        self._folder = Path(tempfile.mkdtemp(prefix="gpubudget-")).resolve()
        self._log = self._folder / "log"
        self._line: Line | None = None
        self._pid = 0
        self._is_closed = False
        (requests, outgoing), (incoming, replies) = os.pipe(), os.pipe()
        self._pipes = os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb")
        session = str(os.getpid())

        def become_the_copy() -> None:
            os.setsid()
            for pipe in self._pipes:
                pipe.close()
            descriptors.send_output_to(self._log)
            descriptors.open_anew(keep=self._log)
            os.environ[SESSION_VARIABLE] = session
            seeded = random.getstate()
            if not os.fork():  # Once more, so that tests find no child of their process.
                random.setstate(seeded)
                try:
                    serve(Server((requests, replies), [self._folder]), self._folder)
                except BaseException:
                    traceback.print_exc()
                    raise

        self._group, _ = forking.in_fork(become_the_copy)
        os.close(requests)
        os.close(replies)

    def is_usable(self) -> bool:
        if self._line is None and not self._is_closed:
            self._line = Line(Channel(*self._pipes), self._log)
            with suppress(RunError):
                if self._line.ask(True, _ANSWER_S):
                    self._pid = self._line.ask(Echo(), _ANSWER_S).pid
            if not self._pid:
                self.close()
        return not self._is_closed

    @contextmanager
    def worker(self, test: str, index: int) -> Iterator[Line]:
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

    def _end_the_run(self, line: Line) -> None:
        forking.kill_descendants(self._pid)
        line.send(Echo())
        while not isinstance(line.receive(_ANSWER_S), Echo):
            pass

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if self._pid:
            forking.kill_descendants(self._pid)
        with suppress(OSError):
            os.killpg(self._group, signal.SIGKILL)
        if self._line is None:
            for pipe in self._pipes:
                pipe.close()
        else:
            self._line.close()
        shutil.rmtree(self._folder, ignore_errors=True)
