"""A test whose verdict needs fresh runs gets it once no fixture is set up.

Its runs then meet no lock, port or file that pytest's own fixtures hold.
"""

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pytest

from pytest_gpubudget.plugin import RECORD
from pytest_gpubudget.plugin.fresh import held
from pytest_gpubudget.plugin.fresh.runs import FreshRuns

#: Shared fixtures that hold nothing.
_HARMLESS = {
    *("pytestconfig", "tmp_path_factory", "tmpdir_factory"),
    *("gpubudget_device", "event_loop_policy"),
}


@dataclass(frozen=True)
class _Waiting:
    #: Judges the test, with fresh runs (True) or without. Returns why it fails, if it does.
    finish: Callable[[bool], str | None]
    has_failed: bool


class Deferred:
    def __init__(self, config: pytest.Config, fresh: FreshRuns) -> None:
        self._config = config
        self._fresh = fresh
        self._waiting: dict[pytest.Item, _Waiting] = {}
        self._reports: dict[pytest.Item, list[pytest.TestReport]] = {}
        self._shared: set[object] = set()
        self._failures = 0

    def add(
        self, item: pytest.Item, finish: Callable[[bool], str | None], has_failed: bool
    ) -> None:
        self._waiting[item] = _Waiting(finish, has_failed)

    def forget(self, item: pytest.Item) -> None:
        """An earlier attempt of a test that is rerun."""
        self._waiting.pop(item, None)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        if fixturedef.scope != "function" and fixturedef.argname not in _HARMLESS:
            self._shared.add(fixturedef)
        return (yield)

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._shared.discard(fixturedef)

    def _is_in_doubt(self, item: pytest.Item, report: pytest.TestReport) -> bool:
        if item not in self._waiting:
            return False
        self._failures += report.failed and self._waiting[item].has_failed
        count, limit = item.session.testsfailed + self._failures, self._config.option.maxfail
        if limit and count >= limit:
            item.session.shouldfail = f"stopping after {count} failures"
        return True

    # Outermost, so that fresh runs do not count against pytest-timeout's limit.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with held.holding(item, partial(self._is_in_doubt, item)) as reports:
            try:
                result = yield
            finally:
                if reports and item in self._waiting:
                    self._reports[item] = reports
        if reports and item not in self._waiting:
            held.release(item, reports)
        if self._reports and not self._shared and self._fresh.can_run_between_tests():
            self._settle()
        return result

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            try:
                result = yield
            except (session.Failed, session.Interrupted):
                self._settle_at_the_end(session)
                raise
            self._settle_at_the_end(session)
            return result
        finally:
            self._fresh.close()
            # The session was cut short. A test that has not failed yet has no outcome.
            for item, reports in list(self._reports.items()):
                if any(report.failed for report in reports):
                    self._release(item, with_runs=False)

    def _settle_at_the_end(self, session: pytest.Session) -> None:
        if self._reports:
            session._setupstate.teardown_exact(None)  # Only if it was stopped between two tests.
        self._fresh.end_testing()
        self._settle()

    def _settle(self) -> None:
        with self._fresh.undone_afterwards(is_needed=bool(self._reports)):
            for item in list(self._reports):
                self._release(item, with_runs=True)

    def _release(self, item: pytest.Item, with_runs: bool) -> None:
        waiting, began = self._waiting[item], time.perf_counter()
        failure = waiting.finish(with_runs)
        del self._waiting[item]
        reports = self._reports.pop(item)
        self._failures -= reports[0].failed and waiting.has_failed
        for report in reports:
            report.user_properties = list(item.user_properties)
        call = [r for r in reports if r.when == "call" and not hasattr(r, "context")][-1]
        call.gpubudget = item.stash[RECORD]  # type: ignore[attr-defined]
        call.duration += time.perf_counter() - began
        is_unexpected_pass = call.longreprtext.startswith("[XPASS(strict)]")
        if failure and call.failed and not (waiting.has_failed or is_unexpected_pass):
            call.sections.append(("GPU budgets", failure))  # Another plugin has failed it.
        elif failure:
            self._fail(item, call, failure)
        held.release(item, reports)

    def _fail(self, item: pytest.Item, report: pytest.TestReport, failure: str) -> None:
        """As pytest would have reported it, with `xfail` applied."""
        plugins = self._config.pluginmanager
        own = [plugins.get_plugin(name) for name in ("runner", "skipping")]
        others = [plugin for plugin in plugins.get_plugins() if plugin not in own]
        call = pytest.CallInfo.from_call(lambda: pytest.fail(failure, pytrace=False), "call")
        new = plugins.subset_hook_caller("pytest_runtest_makereport", others)(item=item, call=call)
        report.outcome, report.longrepr = new.outcome, new.longrepr
        vars(report).pop("wasxfail", None)
        if hasattr(new, "wasxfail"):
            report.wasxfail = new.wasxfail
