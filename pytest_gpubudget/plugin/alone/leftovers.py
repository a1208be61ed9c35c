"""A measured test runs without the settings that other tests and test files have left in torch.

Otherwise one test's `set_float32_matmul_precision` would decide the figures of all that follow,
and `-k`, `-n` or another order would fail them. So would what it has compiled.
"""

from __future__ import annotations

import os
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
    #: A library made it, as it was imported.
    is_a_librarys: bool = False


class Leftovers:
    """Notes who changes a setting. What is set outside collection and tests holds for all."""

    def __init__(self, config: pytest.Config) -> None:
        self._stack = ExitStack()
        config.add_cleanup(self._stack.close)
        #: In order, from torch's defaults on; and the settings when they were last looked at.
        self._changes: list[_Change] = []
        self._known: dict[str, Any] = {}
        self._item: pytest.Item | None = None
        self._fixtures: set[str] = set()
        #: While torch is not imported: the environment at the last look.
        self._environ = dict(os.environ)
        #: How many graphs tests have compiled since the compiler was reset.
        self._graphs = 0
        self._stack.enter_context(after_import.watching("torch", self._begin))

    def _begin(self) -> None:
        if _has_torch() and not self._known:
            from pytest_gpubudget.plugin.alone import switches

            variables = {name: self._environ.get(name, "") for name in switches.VARIABLES}
            self._known = switches.read() | variables
            self._changes += [_Change(*each) for each in self._known.items()]

    def _look(self) -> dict[str, Any]:
        """What has changed since the last look."""
        if not _has_torch():
            self._environ = dict(os.environ)
            return {}
        from pytest_gpubudget.plugin.alone import switches

        self._begin()
        before, self._known = self._known, switches.read()
        return switches.changes(before, self._known)

    def _note_for_all(self) -> None:
        self._changes += [_Change(*each) for each in self._look().items()]

    def _note_imports(self, before: list[Any], is_collecting: bool) -> None:
        """A module is imported only once, so what it sets has to stay for others that need it."""
        if not (changed := self._look()):
            return
        from pytest_gpubudget.plugin.alone import once, sources, switches

        now, earlier = [*sys.modules.values()], sources.users(before)
        new, users_new = sources.files(now) - sources.files(before), sources.users(now) - earlier
        for name, value in changed.items():
            words = switches.SWITCHES[name].words
            if words and sources.mention(users_new, words):
                self._changes.append(_Change(name, value, earlier=earlier))
            elif words and sources.set_at_the_top(new, words):
                self._changes.append(_Change(name, value, earlier=set(), is_a_librarys=True))
            elif is_collecting or once.may_have_set(words):  # It may be a library's doing.
                self._changes.append(_Change(name, value))

    def _settings_of(self, item: pytest.Item) -> dict[str, Any]:
        from pytest_gpubudget.plugin.alone import sources, switches

        settings, own, fixtures = {}, None, getattr(item, "fixturenames", ())
        for name, value, fixture, earlier, is_a_librarys in self._changes:
            if earlier is not None:
                own = sources.imported_by(_roots(item)) if own is None else own
                words = switches.SWITCHES[name].words
                if is_a_librarys:
                    words = sources.libraries_behind(words, len(sys.modules))
                if not sources.mention(own - earlier, words):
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

    @contextmanager
    def _counting_graphs(self, sign: int) -> Iterator[None]:
        before = _graphs()
        try:
            yield
        finally:
            self._graphs += sign * (_graphs() - before)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, object, object]:
        if not isinstance(collector, pytest.Module | pytest.Directory):
            return (yield)
        self._note_for_all()
        imported = [*sys.modules.values()]
        try:
            return (yield)
        finally:
            self._note_imports(imported, is_collecting=True)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._fixtures = marker.fixtures_of_measured(session.items)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if is_measured := marker.is_measured(item):
            import torch  # noqa: F401 (the test is about to)
        self._note_for_all()
        outer, self._item, imported = self._item, item, [*sys.modules.values()]
        if is_measured and self._graphs:
            # What it has seen decides which shapes are dynamic, and when it gives up.
            sys.modules["torch"].compiler.reset()
            self._graphs = 0
        with self._alone(item) if is_measured else nullcontext(), self._counting_graphs(1):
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
        with self._alone(item) if needs_reset else nullcontext(), self._counting_graphs(-1):
            self._look()
            try:
                return (yield)
            finally:
                self._changes += [_Change(*each, fixturedef) for each in self._look().items()]

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        if fixturedef.scope != "function":
            self._changes = [each for each in self._changes if each.fixture is not fixturedef]


def _has_torch() -> bool:
    """And not a mock in its place."""
    return isinstance(getattr(sys.modules.get("torch"), "__file__", None), str)


def _graphs() -> int:
    if not _has_torch():
        return 0
    from pytest_gpubudget.tracking import compiled, internals

    return compiled.graphs() if internals.is_imported("counters") else 0


def _roots(item: pytest.Item) -> Iterator[object]:
    """Its module, and the conftest files above it."""
    yield getattr(item, "module", None)
    for name, plugin in item.config.pluginmanager.list_name_plugin():
        if name.endswith("conftest.py") and Path(name).parent in item.path.parents:
            yield plugin
