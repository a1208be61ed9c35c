"""When the predicted GPU is there: for imports, and for the tests that are predicted.

Any other test is told the truth. It may still name CUDA, if an import has chosen that for it.
"""

import sys
import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import FrameType
from typing import Any

import pytest
from _pytest import runner
from _pytest.config import ConftestImportFailure

from pytest_gpubudget.model import cards
from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.model.checks import Finding
from pytest_gpubudget.plugin import marker, options
from pytest_gpubudget.plugin.reasons import reason_of
from pytest_gpubudget.plugin.stand_in.answers import Answers
from pytest_gpubudget.system import after_import

NAME = "gpubudget-redirection"
_DEVICE = "gpubudget_device"


class Redirection:
    """Shows and hides the predicted GPU, from before the first import, which may ask for CUDA."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.is_for_all = bool(options.value_of(config, "gpubudget_redirect"))
        #: Whether any code has been told of the GPU, and may remember it.
        self.was_told = False
        self._is_collecting = True
        self._card: Card | None = None
        self._answers = Answers()
        self._listening: ExitStack | None = None
        self._naming: ExitStack | None = None
        self._showing = ExitStack()
        self._items: list[pytest.Item] = []
        self._fixtures: set[str] | None = None
        #: By node id, or by "" for the first conftest files: why it was imported without the GPU.
        self._refused: dict[str, str] = {}
        stack = ExitStack()
        config.add_cleanup(stack.close)
        stack.callback(self._close)
        stack.enter_context(after_import.watching("torch", self._show_to_imports))

    def _close(self) -> None:
        for stack in filter(None, (self._showing, self._naming, self._listening)):
            stack.close()

    def _default_card(self) -> Card | None:
        default = cards.find(cards.DEFAULT)
        card: Card | None = marker.ini_defaults(self._config).get("gpu", default)
        return card or (default if self.is_for_all else None)

    def _show_to_imports(self) -> None:
        if not self._is_collecting or self._card is not None or "torch" not in sys.modules:
            return
        name = options.device_name(self._config)
        # Unlike is_available(), counting leaves the choice of a card open.
        if name == "cpu" or (name == "auto" and not sys.modules["torch"].cuda.device_count()):
            with suppress(pytest.UsageError):  # It is raised again, outside the user's import.
                self.show(self._default_card())

    def show(self, card: Card | None) -> None:
        """From now on, code finds this card, or none."""
        if card is None and self._listening is None:
            return
        from pytest_gpubudget.predict.device import presence, stand_ins

        self._listen()
        if card != self._card:
            self._answers.forget()
        self._showing.close()
        self._card = card
        if card is not None:
            self._showing.enter_context(presence.showing(card))
        is_named = card is not None or (self.was_told and self._has_no_gpu())
        if is_named and self._naming is None:
            self._naming = ExitStack()
            self._naming.enter_context(stand_ins.redirecting())
        elif not is_named and self._naming is not None:
            self._naming.close()
            self._naming = None

    def _listen(self) -> None:
        from pytest_gpubudget.predict.device import presence

        if self._listening is None:
            self._listening = ExitStack()
            self._listening.enter_context(presence.listening(self._hear))

    @contextmanager
    def _shown(self, card: Card | None) -> Iterator[None]:
        before = self._card
        self.show(card)
        try:
            yield
        finally:
            self.show(before)

    def _hear(self, frame: FrameType) -> None:
        is_kept = self._answers.note(frame, is_true=self._card is None)
        is_main = threading.current_thread() is threading.main_thread()
        if is_kept and is_main and self._card is None and self._fixtures:
            self.show(self._default_card())  # The predicted tests will go by this answer too.
        self.was_told |= self._card is not None

    def _has_no_gpu(self) -> bool:
        return self._is_collecting or options.device(self._config).type == "cpu"

    def _fixtures_of_predicted_tests(self) -> set[str]:
        """Empty if no test is predicted for want of a GPU."""
        if self._fixtures is None:
            predicted = [item for item in self._items if self.card_for(item)]
            self._fixtures = {name for item in predicted for name in _fixtures_of(item)}
            self._fixtures = self._fixtures | {""} if predicted and self._has_no_gpu() else set()
        return self._fixtures

    def card_for(self, item: pytest.Item, is_measured: bool = False) -> Card | None:
        is_measured = is_measured or marker.is_measured(item)
        if is_measured and options.is_measuring(self._config):
            with suppress(pytest.fail.Exception):  # The test's own set-up reports a bad marker.
                settings = marker.settings_for(item)
                if settings.gpu and (settings.fake or self._has_no_gpu()):
                    return settings.gpu
        return self._default_card() if self.is_for_all and self._has_no_gpu() else None

    def warnings_for(self, item: pytest.Item) -> list[Finding]:
        nodes = {"", *(node.nodeid for node in item.listchain())}
        return [
            Finding(
                "imported_plainly", module=node if node.strip(".") else "conftest.py", why=cause
            )
            for node, cause in self._refused.items()
            if node in nodes
        ]

    def load_conftests_plainly(self, error: ConftestImportFailure) -> None:
        if not self.was_told or self.is_for_all:
            raise error
        with self._shown(None):
            self._config.pytest_load_initial_conftests(self._config)
        cause = error.__cause__
        self._refused[""] = f"{type(cause).__name__}: {cause}".partition("\n")[0]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """A module's branch for a GPU may need what is installed only beside one."""
        self._show_to_imports()
        report = yield
        if report.passed or not self.was_told or self.is_for_all:
            return report
        with self._shown(None):
            plain = runner.pytest_make_collect_report(collector)
        if plain.passed:
            self._refused[collector.nodeid] = reason_of(report)
        return report if report.skipped and plain.failed else plain

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, None, None]:
        self._is_collecting, self._items = False, list(session.items)
        told, self.was_told = self.was_told, False
        self.show(None)  # So that an unusable GPU gives its own error.
        self.was_told = told
        return (yield)

    # Outermost, as other plugins and conftest files ask for a GPU before a test's set-up.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        card, shared = self.card_for(item), self._fixtures_of_predicted_tests()
        if shared:
            self._listen()
        self.was_told |= card is None and _DEVICE in shared and _DEVICE in _fixtures_of(item)
        self.show(card)
        try:
            return (yield)
        finally:
            if self._card is not None and not self._has_no_gpu():
                self.show(None)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        """A shared fixture is the same whichever test is the first to need it."""
        if fixturedef.scope == "function":
            return (yield)
        card = self._card if self._card is not None and self._has_no_gpu() else None
        if card is None and fixturedef.argname in self._fixtures_of_predicted_tests():
            card = self._default_card() or cards.find(cards.DEFAULT)
        with self._shown(card), _outside_any_measurement() if card else nullcontext():
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._explain(call, report)
        return report

    def pytest_exception_interact(self, call: pytest.CallInfo[Any], report: Any) -> None:
        if isinstance(report, pytest.CollectReport) and self.is_for_all:
            self._explain(call, report)

    def _explain(self, call: pytest.CallInfo[Any], report: Any) -> None:
        if not report.failed or call.excinfo is None or self._listening is None:
            return
        from pytest_gpubudget.predict.device import stand_ins

        error = call.excinfo.value
        if isinstance(error, pytest.Collector.CollectError):
            error = error.__cause__ or error
        if (self._card or self._has_no_gpu()) and (message := stand_ins.explain(error)):
            report.gpubudget_needs_a_gpu = message.partition("\n")[0]
            if self._card is not None:
                report.sections.append(("Traceback", report.longreprtext))
                report.longrepr = message


def of(config: pytest.Config) -> Redirection:
    """Any run that measures has one."""
    found = config.pluginmanager.get_plugin(NAME)
    assert isinstance(found, Redirection)
    return found


def _fixtures_of(item: pytest.Item) -> list[str]:
    return list(getattr(item, "fixturenames", ()))


@contextmanager
def _outside_any_measurement() -> Iterator[None]:
    from pytest_gpubudget.predict.device.intercepting import redirected_by
    from pytest_gpubudget.predict.device.redirector import Redirector
    from pytest_gpubudget.predict.device.residence import TAGS

    with redirected_by(Redirector(TAGS)):
        yield
