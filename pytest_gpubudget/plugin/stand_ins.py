"""Tensors without data, and redirected CUDA. Both apply in a run that measures nothing too."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import pytest

from pytest_gpubudget import cards
from pytest_gpubudget.patching import patched
from pytest_gpubudget.plugin import marker, options
from pytest_gpubudget.predict import redirect
from pytest_gpubudget.predict.fake import NoData

_NO_DATA = pytest.StashKey[NoData]()


class Fakes:
    """A test's own fixtures get no data either. Shared ones do, as other tests need it."""

    NAME = "gpubudget-fakes"

    @classmethod
    def prepare(cls, item: pytest.Item) -> None:
        item.stash[_NO_DATA] = NoData()
        if not item.config.pluginmanager.has_plugin(cls.NAME):
            item.config.pluginmanager.register(cls(), cls.NAME)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: Any, request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        is_shared = fixturedef.scope != "function"
        with patched(NoData, "current", None) if is_shared else _without_data(request.node):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        with _without_data(item):
            yield

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        if _NO_DATA in item.stash:
            del item.stash[_NO_DATA]


def _without_data(item: pytest.Item) -> AbstractContextManager[None]:
    mode = item.stash.get(_NO_DATA, None)
    return nullcontext() if mode is None or mode is NoData.current else mode.active()


class Redirect:
    NAME = "gpubudget-redirect"

    def __init__(self, card: cards.Card) -> None:
        self.card = card

    @classmethod
    def start(cls, config: pytest.Config) -> None:
        """Before any conftest or test module is imported, as those ask for CUDA at once."""
        if config.pluginmanager.has_plugin(cls.NAME) or options.device(config).type != "cpu":
            return
        if options.asks_to_measure(config):  # Once redirected, torch claims to have a GPU.
            options.refuse_an_unusable_gpu(config)
        card = marker.ini_defaults(config).get("gpu") or cards.find(cards.DEFAULT)
        stack = ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(redirect.redirecting(card))
        config.pluginmanager.register(cls(card), cls.NAME)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        _explain(call, report)
        return report

    def pytest_exception_interact(self, call: pytest.CallInfo[Any], report: Any) -> None:
        if isinstance(report, pytest.CollectReport):
            _explain(call, report)


def _explain(call: pytest.CallInfo[Any], report: pytest.TestReport | pytest.CollectReport) -> None:
    if not report.failed or call.excinfo is None:
        return
    error = call.excinfo.value
    if isinstance(error, pytest.Collector.CollectError):
        error = error.__cause__ or error
    if message := redirect.explain(error):
        report.sections.append(("Traceback", report.longreprtext))
        report.longrepr = message
