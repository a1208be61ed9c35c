"""Puts a meter around each budgeted test. The session and its workers share this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import nullcontext
from typing import TYPE_CHECKING

import pytest

from pytest_gpubudget.plugin import marker
from pytest_gpubudget.plugin.holdings import Holdings

if TYPE_CHECKING:
    import torch

    from pytest_gpubudget.measure.meter import Meter
    from pytest_gpubudget.profiler import Profiler


class Observer(ABC):
    def __init__(self, config: pytest.Config) -> None:
        self.holdings = Holdings()
        config.pluginmanager.register(self.holdings)
        # Of the test that is running.
        self.meter: Meter | None = None
        self.profiler: Profiler | None = None

    @abstractmethod
    def get_device(self) -> torch.device:
        """Not a property, as pytest reads every attribute of a plugin, and this imports torch."""

    @abstractmethod
    def new_meter(self, item: pytest.Item, has_profiler: bool) -> Meter: ...

    @abstractmethod
    def conclude(self, item: pytest.Item, meter: Meter, error: BaseException | None) -> str | None:
        """Called when the test's body has ended. Returns why the test fails, if it now does."""

    def profiler_for(self, item: pytest.Item) -> Profiler:
        from pytest_gpubudget.profiler import Profiler

        self.meter = self.meter or self.new_meter(item, has_profiler=True)
        self.profiler = Profiler(self.get_device(), meter=self.meter)
        return self.profiler

    # Innermost, so that other plugins' work around the test is not measured.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if self.meter is None and marker.is_marked(item):
            self.meter = self.new_meter(item, has_profiler=False)
        try:
            with self.meter.whole_test() if self.meter else nullcontext():
                yield
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
            failure = self.meter and self.conclude(item, self.meter, error)
            if not failure:
                raise
        else:
            # unittest does not raise: pytest keeps the test's exceptions on the item.
            kept = getattr(item, "_excinfo", None) or []
            failure = self.meter and self.conclude(
                item, self.meter, kept[0].value if kept else None
            )
            if failure:
                kept.clear()
        if failure:  # Outside the handler, so that the exception and its tensors are let go.
            pytest.fail(failure, pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        try:
            yield
        finally:
            self.meter = self.profiler = None
