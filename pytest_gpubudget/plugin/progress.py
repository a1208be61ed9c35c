"""A status beside pytest's own progress, for measurements that take long."""

import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import pytest

from pytest_gpubudget.report.text import one_line
from pytest_gpubudget.system.processes import in_background

_EVERY_S = 1.0
_SAVE_CURSOR, _RESTORE_CURSOR, _ERASE_REST = "\x1b7", "\x1b8", "\x1b[K"


class Progress:
    """Shows what is being measured, if the output is a terminal."""

    def __init__(self, config: pytest.Config) -> None:
        self._plugins = config.pluginmanager
        self._status = ""

    def show(self, status: str) -> None:
        self._status = status

    @contextmanager
    def running(self) -> Iterator[None]:
        """Writes from a thread, so that one long step does not look like a hang."""
        reporter = self._plugins.get_plugin("terminalreporter")
        if reporter is None or not reporter.isatty or os.environ.get("TERM") == "dumb":
            yield
            return
        capture = self._plugins.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            terminal, columns = os.dup(1), shutil.get_terminal_size().columns
        room = columns - reporter._tw.width_of_current_line % columns - 1
        began = time.monotonic()

        def write(text: str) -> None:
            line = f"{_SAVE_CURSOR}{text[:room]}{_ERASE_REST}{_RESTORE_CURSOR}"
            with suppress(OSError):
                os.write(terminal, line.encode("ascii", errors="replace"))

        def tick(done: threading.Event) -> None:
            if not done.wait(_EVERY_S):
                while not done.is_set():
                    write(f" {one_line(self._status)}, {time.monotonic() - began:.0f} s")
                    done.wait(_EVERY_S)
                write("")

        self._status = "measuring"
        try:
            with in_background("progress", tick):
                yield
        finally:
            os.close(terminal)
