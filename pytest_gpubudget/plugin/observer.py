"""Puts a meter around each budgeted test. The session and its workers share this."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import pytest

from pytest_gpubudget.plugin import marker, numbering, options
from pytest_gpubudget.plugin.fixtures import SharedFixtures
from pytest_gpubudget.plugin.renaming import Inventory, Renaming
from pytest_gpubudget.plugin.stand_in import redirection

if TYPE_CHECKING:
    import torch

    from pytest_gpubudget.devices.backend import Backend
    from pytest_gpubudget.measure.meter import Meter
    from pytest_gpubudget.model.measurement import Measurement
    from pytest_gpubudget.model.settings import Settings
    from pytest_gpubudget.profiler.profiler import Profiler
    from pytest_gpubudget.runs.reruns import Request


@dataclass
class Further:
    """A run of a test that is not pytest's own, while it is under way."""

    request: Request
    wait_for_turn: Callable[[], None]
    measurements: Sequence[Measurement] = ()


class Observer(ABC):
    """Puts a meter around each measured test. A subclass says what becomes of the figures."""

    def __init__(self, config: pytest.Config) -> None:
        self.holdings = SharedFixtures()
        inventory = Inventory(config)
        self.renaming = Renaming(config, inventory)
        config.pluginmanager.register(self.holdings)
        config.pluginmanager.register(inventory, Inventory.NAME)
        config.pluginmanager.register(self.renaming)
        config.pluginmanager.register(numbering.Numbering())
        # Of the test that is running.
        self.meter: Meter | None = None
        self.profiler: Profiler | None = None
        self.further: Further | None = None

    @abstractmethod
    def get_device(self) -> torch.device:
        """Not a property, as pytest reads every attribute of a plugin, and this imports torch."""

    def conclude(self, item: pytest.Item, meter: Meter, error: BaseException | None) -> str | None:
        """Called when the test's body has ended. Returns why the test fails, if it now does."""
        assert self.further is not None
        self.further.measurements = numbering.stamped(item, meter.measurements)
        return None

    def profiler_for(self, item: pytest.Item) -> Profiler:
        from pytest_gpubudget.profiler.profiler import Profiler

        if not marker.uses_profiler(item):  # It was asked for while the test ran.
            views = redirection.of(item.config)
            views.show(views.card_for(item, is_measured=True))
        marker.note_profiler(item)
        self.meter = self.meter or self.new_meter(item)
        device = "cpu" if self.meter.settings.fake else self.get_device()
        spawner = replace(options.spawner(item.config), hold_cards=self.hold_cards)
        self.profiler = Profiler(device, meter=self.meter, spawner=spawner)
        return self.profiler

    def hold_cards(self, count: int) -> None:  # noqa: B027 (a fresh run has its session's)
        """Waits until the test has this many cards to itself."""

    def backend_for(self, item: pytest.Item, settings: Settings) -> Backend:
        from pytest_gpubudget.devices.backend import backend_for, resolve_device

        device = resolve_device("cpu") if settings.fake else self.get_device()
        # A ceiling is for the card, where a dataset need not be. Growth can tell either way.
        counts_the_host = marker.is_unmarked(item) and settings.budget_bytes is None
        return backend_for(device, settings.gpu, counts_the_host)

    def new_meter(self, item: pytest.Item) -> Meter:
        """For a further run of a test."""
        from pytest_gpubudget.devices.backend import backend_for
        from pytest_gpubudget.devices.cpu import CpuBackend
        from pytest_gpubudget.measure.meter import Meter
        from pytest_gpubudget.measure.turns import Turns

        assert self.further is not None
        request, wait_for_turn = self.further.request, self.further.wait_for_turn
        if request.purpose == "time":
            turns = None if request.pair_seed is None else Turns(wait_for_turn, request.pair_seed)
            return Meter(
                backend_for(self.get_device()),
                tracks=False,
                with_reference=not turns,
                known=request.known,
                turns=turns,
                manners=request.manners,
            )
        settings, holdings = marker.settings_for(item), partial(self.holdings.of, item)
        if request.purpose == "memory":
            return Meter(self.backend_for(item, settings), settings=settings, holdings=holdings)
        backend = CpuBackend(instrumented=self.get_device())  # It follows operators on any device.
        return Meter(backend, settings=settings, known=request.known, holdings=holdings)

    @pytest.hookimpl(specname="pytest_collection_finish")
    def pytest_collection_finish_for_the_gpu(self) -> None:
        if "torch" in sys.modules:
            from pytest_gpubudget.devices.cuda.earlier import note_imported

            note_imported()

    # Innermost, so that other plugins' work around the test is not measured.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if self.meter is None and (marker.is_marked(item) or marker.is_unmarked(item)):
            self.meter = self.new_meter(item)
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
