"""A worker that measures nothing and stands in for nothing, to do as plain pytest would."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import pytest
from _pytest.skipping import evaluate_skip_marks

from pytest_gpubudget.plugin.fresh.worker import connect
from pytest_gpubudget.plugin.reasons import reason_of

#: A test's file, classes and name. Its node id may differ between the two processes.
TestName = tuple[str, ...]


def key_of(item: pytest.Item) -> TestName:
    classes = (node.name for node in item.listchain() if isinstance(node, pytest.Class))
    return str(item.path), *classes, item.name


def skip_reason(item: pytest.Item) -> str | None:
    """Why it is skipped before it begins, if it is."""
    for owner in (getattr(item, "cls", None), getattr(item, "function", None)):
        if getattr(owner, "__unittest_skip__", False):
            return str(getattr(owner, "__unittest_skip_why__", ""))
    try:
        skip = evaluate_skip_marks(item)
    except pytest.fail.Exception:  # The test's own set-up reports a bad condition.
        return None
    return None if skip is None else skip.reason


@dataclass
class Collected:
    #: By test: why it is skipped, or None.
    tests: dict[TestName, str | None] = field(default_factory=dict)
    #: By file or folder: why it is skipped, or None if it could not be collected.
    others: dict[str, str | None] = field(default_factory=dict)


class PlainWorker:
    """Does as plain pytest would: says what it has collected, or runs the tests it is given."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        _, self._server = connect(config)
        self._items: dict[TestName, pytest.Item] = {}
        self._collected = Collected()
        self._reports: list[dict[str, Any]] = []

    @pytest.hookimpl(trylast=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        """The user's session has been started once, and is still open."""
        plugins = config.pluginmanager
        start = plugins.subset_hook_caller("pytest_sessionstart", plugins._conftest_plugins)
        config.hook.pytest_sessionstart = start  # type: ignore[attr-defined]

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[key_of(item)] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            path = str(self._config.rootpath / report.nodeid.partition("::")[0])
            self._collected.others[path] = reason_of(report) if report.skipped else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        hook = self._config.hook
        self._reports.append(hook.pytest_report_to_serializable(config=self._config, report=report))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> NoReturn:
        self._server.serve(self._answer, probe=lambda: None)

    def _answer(self, keys: Sequence[TestName] | None) -> object:
        if keys is None:
            self._collected.tests = {key: skip_reason(item) for key, item in self._items.items()}
            return self._collected
        items = [self._items[key] for key in keys if key in self._items]
        found: dict[TestName, list[dict[str, Any]]] = {}
        for item, following in zip(items, [*items[1:], None], strict=False):
            self._reports = found[key_of(item)] = []
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        return found
