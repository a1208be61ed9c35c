"""Tensors without data, which apply in a run that measures nothing too."""

from collections.abc import Generator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import pytest

from pytest_gpubudget.predict.fake import NoData

_NO_DATA = pytest.StashKey[NoData]()
_TEARDOWN = pytest.StashKey[ExitStack]()


class Fakes:
    """Takes the data out of a test and its own fixtures. Shared ones keep theirs, for others."""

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
        with NoData.suspended() if is_shared else _without_data(request.node):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        with _without_data(item):
            yield

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        """A fixture may save the test's model as it ends."""
        with item.stash.get(_TEARDOWN, ExitStack()) as teardown:
            if _TEARDOWN in item.stash:
                teardown.enter_context(_without_data(item))
                del item.stash[_TEARDOWN]
            if _NO_DATA in item.stash:
                del item.stash[_NO_DATA]
            yield


def _without_data(item: pytest.Item) -> AbstractContextManager[None]:
    mode = item.stash.get(_NO_DATA, None)
    if mode is None or mode is NoData.current:
        return nullcontext()
    if _TEARDOWN not in item.stash:
        # The test's first finalizer runs last of its own, and before those of shared fixtures.
        item.addfinalizer(item.stash.setdefault(_TEARDOWN, ExitStack()).close)
    return mode.active()
