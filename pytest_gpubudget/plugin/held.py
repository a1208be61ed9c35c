"""Holding a test's reports back until its outcome is known."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytest

from pytest_gpubudget.patching import added, patched


@contextmanager
def holding(
    item: pytest.Item, is_in_doubt: Callable[[pytest.TestReport], bool]
) -> Iterator[list[pytest.TestReport]]:
    """Collects the reports from the first that is in doubt on, whichever plugin runs the test."""
    held: list[pytest.TestReport] = []
    find = item.session.gethookproxy

    class Hooks:
        def __init__(self, path: Any) -> None:
            self._hooks = find(path)

        def __getattr__(self, name: str) -> Any:
            return getattr(self._hooks, name)

        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            if held or is_in_doubt(report):
                held.append(report)
            else:
                self._hooks.pytest_runtest_logreport(report=report)

    with added(item.session, "gethookproxy", Hooks):
        yield held


def release(item: pytest.Item, reports: Iterable[pytest.TestReport]) -> None:
    with ExitStack() as stack:
        for plugin in item.config.pluginmanager.get_plugins():
            # xdist's sends only its current test's.
            if type(plugin).__name__ == "WorkerInteractor":
                stack.enter_context(patched(plugin, "item_index", item.session.items.index(item)))
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
