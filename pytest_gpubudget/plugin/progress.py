"""A status beside pytest's own progress, for measurements that take long."""

from __future__ import annotations

import shutil
import time
from contextlib import nullcontext

import pytest

from pytest_gpubudget.report.text import one_line

_FIRST_AFTER_S, _EVERY_S = 1.0, 0.25
_SAVE_CURSOR, _RESTORE_CURSOR, _ERASE_REST = "\x1b7", "\x1b8", "\x1b[K"


class Progress:
    """Does nothing unless the output is a terminal."""

    def __init__(self, config: pytest.Config) -> None:
        self._plugins = config.pluginmanager
        self._due = 0.0
        self._is_shown = False

    def start(self) -> None:
        self._due = time.monotonic() + _FIRST_AFTER_S

    def show(self, status: str) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _EVERY_S
            self._is_shown = self._write(f" {one_line(status)}")

    def clear(self) -> None:
        if self._is_shown:
            self._is_shown = False
            self._write("")

    def _write(self, text: str) -> bool:
        reporter = self._plugins.get_plugin("terminalreporter")
        if reporter is None or not reporter.isatty or not reporter.hasmarkup:
            return False
        writer, capture = reporter._tw, self._plugins.get_plugin("capturemanager")
        columns = shutil.get_terminal_size().columns
        room = columns - writer.width_of_current_line % columns - 1
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            writer._file.write(f"{_SAVE_CURSOR}{text[:room]}{_ERASE_REST}{_RESTORE_CURSOR}")
            writer.flush()
        return True
