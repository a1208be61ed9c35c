"""A measured test runs without the settings that other tests and test files have left in torch.

Otherwise one test's `set_float32_matmul_precision` would decide the figures of all that follow,
and `-k`, `-n` or another order would fail them.
"""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from pytest_gpubudget.plugin import marker
from pytest_gpubudget.system import after_import

if TYPE_CHECKING:
    from pytest_gpubudget.plugin.alone.sources import Module


class _Change(NamedTuple):
    name: str
    value: Any
    #: The shared fixture that made it. It holds only for tests that use that.
    fixture: Any = None
    #: If an import made it: the user's modules from before, which cannot have.
    earlier: set[Module] | None = None


class Leftovers:
    """Notes who changes a setting. What a conftest file or a hook sets holds for all tests."""

    def __init__(self, config: pytest.Config) -> None:
        self._stack = ExitStack()
        config.add_cleanup(self._stack.close)
        #: In order, from torch's defaults on; and the settings when they were last looked at.
        self._changes: list[_Change] = []
        self._known: dict[str, Any] = {}
        self._item: pytest.Item | None = None
        self._fixtures: set[str] = set()
        self._stack.enter_context(after_import.watching("torch", self._note_for_all))

    def _look(self) -> dict[str, Any]:
        """What has changed since the last look."""
        if not hasattr(sys.modules.get("torch"), "distributions"):
            return {}
        from pytest_gpubudget.plugin.alone import switches

        before, self._known = self._known, switches.read()
        if not before:
            self._changes += [_Change(*each) for each in self._known.items()]
        return switches.changes(before or self._known, self._known)

    def _note_for_all(self) -> None:
        self._changes += [_Change(*each) for each in self._look().items()]

    def _note_imports(self, since: int, is_collecting: bool) -> None:
        """A module is imported only once, so what it sets has to stay for others that need it."""
        for name, value in self._look().items():
            from pytest_gpubudget.plugin.alone import sources, switches

            words, modules = switches.SWITCHES[name].words, list(sys.modules.values())
            if words and sources.mention(sources.users(modules[since:]), words):
                self._changes.append(_Change(name, value, earlier=sources.users(modules[:since])))
            elif is_collecting:  # It may be a library's doing.
                self._changes.append(_Change(name, value))

    def _settings_of(self, item: pytest.Item) -> dict[str, Any]:
        from pytest_gpubudget.plugin.alone import sources, switches

        settings, own, fixtures = {}, None, getattr(item, "fixturenames", ())
        for name, value, fixture, earlier in self._changes:
            if earlier is not None:
                own = sources.imported_by(_roots(item)) if own is None else own
                if not sources.mention(own - earlier, switches.SWITCHES[name].words):
                    continue
            if fixture is None or fixture.argname in fixtures:
                settings[name] = value
        return settings

    @contextmanager
    def _alone(self, item: pytest.Item) -> Iterator[None]:
        from pytest_gpubudget.plugin.alone import switches

        self._look()
        try:
            with switches.set_to(self._settings_of(item)):
                self._look()
                yield
        finally:
            self._look()

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, object, object]:
        if not isinstance(collector, pytest.Module):
            return (yield)
        self._note_for_all()
        imported = len(sys.modules)
        try:
            return (yield)
        finally:
            self._note_imports(imported, is_collecting=True)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        measured = filter(marker.is_measured, session.items)
        self._fixtures = {name for item in measured for name in getattr(item, "fixturenames", ())}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if is_measured := marker.is_measured(item):
            import torch  # noqa: F401 (the test is about to)
        self._note_for_all()
        outer, self._item, imported = self._item, item, len(sys.modules)
        with self._alone(item) if is_measured else nullcontext():
            try:
                return (yield)
            finally:
                self._item = outer
                self._note_imports(imported, is_collecting=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        item = self._item
        if (
            item is None
            or fixturedef.scope == "function"
            or fixturedef.argname not in self._fixtures
        ):
            return (yield)
        needs_reset = self._known and not marker.is_measured(item)
        with self._alone(item) if needs_reset else nullcontext():
            self._look()
            try:
                return (yield)
            finally:
                self._changes += [_Change(*each, fixturedef) for each in self._look().items()]

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        if fixturedef.scope != "function":
            self._changes = [each for each in self._changes if each.fixture is not fixturedef]


def _roots(item: pytest.Item) -> Iterator[object]:
    """Its module, and the conftest files above it."""
    yield getattr(item, "module", None)
    for name, plugin in item.config.pluginmanager.list_name_plugin():
        if name.endswith("conftest.py") and Path(name).parent in item.path.parents:
            yield plugin
