"""A test that is not measured ends as under plain pytest, though imports were told of a GPU.

Only a process that was never told can say how that is. It collects the suite, to learn which tests
are for GPUs alone. And once pytest's own fixtures are torn down, it runs those that failed here.
"""

import time
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from pytest_gpubudget.model.errors import RunError
from pytest_gpubudget.plugin import marker, options
from pytest_gpubudget.plugin.fresh import held, worker
from pytest_gpubudget.plugin.stand_in.plain import Collected, TestName, key_of, skip_reason
from pytest_gpubudget.plugin.stand_in.redirection import Redirection
from pytest_gpubudget.runs.pool import Pool

_FOR_A_GPU = "it exists only where there is a GPU, and has no gpu_budget marker"


class Bystanders:
    def __init__(self, config: pytest.Config, redirection: Redirection) -> None:
        self._config = config
        self._redirection = redirection
        self._launch = worker.launch_of(config)
        self._began = time.monotonic()
        self._start_s = 0.0
        #: Plain pytest's tests for one that it lacks, as `[cpu]` is for `[cuda]`.
        self._twins: dict[TestName, list[TestName]] = {}
        #: Skipped here for having a GPU.
        self._for_a_cpu: set[TestName] = set()
        self._held: dict[pytest.Item, list[pytest.TestReport]] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._start_s = time.monotonic() - self._began
        self._launch = worker.plain_launch(self._launch)
        unmeasured = [item for item in session.items if not marker.is_measured(item)]
        if not (unmeasured and self._redirection.was_told) or self._config.option.collectonly:
            return
        if (plain := self._ask(None, 0)) is None:
            return
        own, missing = {key_of(item) for item in session.items}, defaultdict(list)
        for key in plain.tests:
            if key not in own:
                missing[_function(key)].append(key)
        for item in unmeasured:
            key = key_of(item)
            if key not in plain.tests and missing[_function(key)]:
                self._twins[key] = missing[_function(key)]
            elif (reason := _why_skipped(key, plain)) is not None:
                item.add_marker(pytest.mark.skip(reason=reason))
            elif skip_reason(item) is not None:
                self._for_a_cpu.add(key)

    def _is_in_doubt(self, item: pytest.Item, report: pytest.TestReport) -> bool:
        was_told, needs_a_gpu = self._redirection.was_told, hasattr(report, "gpubudget_needs_a_gpu")
        if marker.is_measured(item):
            return was_told and needs_a_gpu
        if report.skipped:
            return key_of(item) in self._for_a_cpu
        return report.failed and (was_told or needs_a_gpu)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        with held.holding(item, partial(self._is_in_doubt, item)) as reports:
            try:
                result = yield
            finally:
                if reports:
                    self._held[item] = reports
        limit = self._config.option.maxfail
        failures = sum(each[0].failed for each in self._held.values())
        is_over = item.session.shouldfail or (
            limit and item.session.testsfailed + failures >= limit
        )
        if failures and is_over:
            item.session._setupstate.teardown_exact(None)
            nextitem = None
        if nextitem is None:
            self._settle()
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:  # The session was cut short.
            for item in list(self._held):
                held.release(item, self._held.pop(item))

    def _settle(self) -> None:
        if not self._held:
            return
        keys = {item: self._twins.get(key_of(item), [key_of(item)]) for item in self._held}
        seconds = sum(report.duration for each in self._held.values() for report in each)
        wanted = list(dict.fromkeys(key for each in keys.values() for key in each))
        found = self._ask(wanted, seconds)
        for item in keys:
            reports = self._held.pop(item)
            if found is not None:
                plain = [[self._loaded(item, r) for r in found.get(key, ())] for key in keys[item]]
                reports = _outcome(item, reports, plain)
            held.release(item, reports)

    def _loaded(self, item: pytest.Item, data: dict[str, Any]) -> pytest.TestReport:
        data = data | {"nodeid": item.nodeid, "location": item.location, "gpubudget_plain": True}
        data.pop("gpubudget", None)
        load = self._config.hook.pytest_report_from_serializable
        report: pytest.TestReport = load(config=self._config, data=data)
        return report

    def _ask(self, request: Sequence[TestName] | None, seconds: float) -> Any:
        """None if there is no answer. What happened in this process then stands."""
        limit_s = options.limit_s(options.timeout_s(self._config), self._start_s + seconds)
        pool = Pool(replace(self._launch, start_timeout_s=limit_s))
        try:
            with pool.worker("", 0) as process:
                return process.ask(request, limit_s)
        except RunError:
            return None
        finally:
            pool.close()


def _function(key: TestName) -> TestName:
    return *key[:-1], key[-1].partition("[")[0]


def _why_skipped(key: TestName, plain: Collected) -> str | None:
    if key in plain.tests:
        return plain.tests[key]
    above = (why for path, why in plain.others.items() if Path(key[0]).is_relative_to(path))
    return next(above, _FOR_A_GPU)


def _outcome(
    item: pytest.Item, own: list[pytest.TestReport], plain: list[list[pytest.TestReport]]
) -> list[pytest.TestReport]:
    """The reports to give, from those that were held and those of each plain run."""
    if own[0].failed and any(report.failed for each in plain for report in each):
        return own
    if marker.is_measured(item):  # It has no figure, so it has not passed.
        for report in (report for report in own if report.failed):
            reason = getattr(own[0], "gpubudget_needs_a_gpu", "")
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"Skipped: {reason}")
        return own
    if not plain[0]:
        return own
    if own[0].when == "setup":
        return plain[0]
    if own[0].when == "teardown":
        return plain[0][-1:]
    return [report for report in plain[0] if report.when != "setup" or not report.passed]
