"""Keeping two measurements off the same card, and off cores that both would fill."""

import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from pytest_gpubudget.model.errors import GpuBudgetError
from pytest_gpubudget.plugin import marker, options
from pytest_gpubudget.system import locks, roles


class Sharing:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._cards = locks.Locks(locks.machine_folder())
        config.add_cleanup(self._cards.close)
        self._error: str | None = None
        #: The most that the current test has asked for.
        self.cards = 0
        self._has_told = False
        self._cores: locks.Locks | None = None
        if hasattr(config, "workerinput") and config.option.basetemp:
            self._cores = locks.Locks(Path(config.option.basetemp).parent)

    # Outermost, so that waiting does not count against pytest-timeout's limit.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        with self.taken(item) as self._error:
            try:
                return (yield)
            finally:
                self._error = None

    @contextmanager
    def taken(self, item: pytest.Item, cards: int = 0) -> Iterator[str | None]:
        """Holds what the test needs, and at least `cards`. Gives the reason if it cannot."""
        problem, self.cards = None, 0
        try:
            self._take(item, cards)
        except GpuBudgetError as error:
            problem = str(error)
        try:
            yield problem
        finally:
            self._give_back()

    def pytest_runtest_setup(self) -> None:
        if self._error is not None:
            pytest.fail(self._error, pytrace=False)

    def _take(self, item: pytest.Item, cards: int) -> None:
        if not (cards or marker.is_measured(item)):
            # Any test may use the card, but need not have it to itself.
            if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
                self.hold(1, shared=True)
            return
        if not cards and marker.is_unmarked(item) and not marker.settings_for(item).rerun:
            # Its peak is its own, and its time is judged coarsely. So workers need not take turns.
            self.hold(1, shared=True)
            return
        with suppress(pytest.fail.Exception):  # The test's own set-up reports a bad marker.
            if not (settings := marker.settings_for(item)).fake:
                self.hold(max(cards, settings.gpus))
        if self._cores is not None and not self._cards.held and self._fills_the_cores():
            self._cores.hold(["cores"])

    def hold(self, count: int, shared: bool = False) -> None:
        """The test's own card, and the next ones up to `count`."""
        from pytest_gpubudget.devices.cuda.backend import card_names

        self.cards = max(self.cards, count)
        if (world := roles.world()) is not None:  # One rank takes them for its whole machine.
            count = 0 if world.local_rank else max(count, world.local_size)
        names = card_names(options.device(self._config), count)
        if not set(names) <= set(self._cards.held):
            self._cards.hold(names, shared, self._tell)

    def _tell(self) -> None:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter is not None and not self._has_told:
            self._has_told = True
            reporter.write_line("gpubudget: waiting for a GPU that another pytest measures on")

    def _fills_the_cores(self) -> bool:
        """One thread's waiting is known exactly, while several stall each other."""
        import torch

        from pytest_gpubudget.devices.environment import usable_cores

        threads, workers = torch.get_num_threads(), self._config.workerinput["workercount"]  # type: ignore[attr-defined]
        return bool(threads > 1 and threads * workers > usable_cores())

    def _give_back(self) -> None:
        if self._cards.held:
            import torch

            with suppress(RuntimeError):  # The card is lost, which `Health` reports.
                torch.cuda.empty_cache()
            self._cards.release()
        if self._cores is not None:
            self._cores.release()
