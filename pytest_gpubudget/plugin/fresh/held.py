"""Holding a test's reports back until its outcome is known."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import pytest

from pytest_gpubudget.system.patching import added, patched


def intercepting(
    item: pytest.Item, hooks: Mapping[str, Callable[..., None]], drops_warnings: bool = False
) -> AbstractContextManager[None]:
    """These are called in place of the hooks of their names, whichever plugin runs the test."""
    find = item.session.gethookproxy
    own: dict[str, Any] = dict(hooks)
    if drops_warnings:
        own["pytest_warning_recorded"] = SimpleNamespace(call_historic=lambda **_: None)

    class Hooks:
        def __init__(self, path: Any) -> None:
            self._hooks = find(path)

        def __getattr__(self, name: str) -> Any:
            return own.get(name) or getattr(self._hooks, name)

    return added(item.session, "gethookproxy", Hooks)


@contextmanager
def holding(
    item: pytest.Item, is_in_doubt: Callable[[pytest.TestReport], bool]
) -> Iterator[list[pytest.TestReport]]:
    """Collects the reports from the first that is in doubt on."""
    held: list[pytest.TestReport] = []
    hooks = item.ihook

    def log(report: pytest.TestReport) -> None:
        if report.nodeid == item.nodeid and (held or is_in_doubt(report)):
            held.append(report)
        else:
            hooks.pytest_runtest_logreport(report=report)

    with intercepting(item, {"pytest_runtest_logreport": log}):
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
