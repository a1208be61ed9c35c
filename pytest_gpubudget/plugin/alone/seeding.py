"""A measured test draws the same random numbers in every run, so its sizes are the same.

A generator that the project seeds for the whole suite, outside any test, is left alone.
"""

import os
import random
import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import pytest

from pytest_gpubudget.plugin import marker
from pytest_gpubudget.system import after_import
from pytest_gpubudget.system.patching import added

NAME = "gpubudget-seeding"
#: pytest-randomly, whose seed is a new one in each run unless it is given.
_SHUFFLER = "pytest_randomly"
#: torch's own first seed is above this, and one that people choose is below.
_UNCHOSEN = 2**40


@dataclass(eq=False)
class _Source:
    seed: Callable[[int], object]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    #: Changes whenever the user seeds it.
    mark: Callable[[], int]
    #: The mark when a test last ended.
    known: int = field(init=False)
    is_users: bool = False

    def __post_init__(self) -> None:
        self.known = self.mark()


class Seeding:
    """Seeds each measured test. It starts before any conftest file, to hear those seed."""

    def __init__(self, config: pytest.Config) -> None:
        self._stack = ExitStack()
        config.add_cleanup(self._stack.close)
        self._sources: dict[str, _Source] = {}
        self._fixtures: set[str] = set()
        #: Seeds the generators that a measured test makes without a seed.
        self._seeds: random.Random | None = None
        #: What is being seeded, outermost first: its seed, and the generators as they were.
        self._open: list[tuple[int, list[tuple[_Source, Any, int]]]] = []
        self._is_shuffled = getattr(config.known_args_namespace, "randomly_seed", 0) == "default"
        self._add("random", random, random.getstate, random.setstate)
        for library in ("numpy.random", "torch"):
            self._stack.enter_context(after_import.watching(library, self._find_libraries))

    def _add(self, name: str, module: Any, get_state: Any, set_state: Any) -> None:
        seed, calls = module.seed, [0]

        @wraps(seed)
        def seed_and_count(*args: Any, **kwargs: Any) -> Any:
            if self._is_shuffled and sys._getframe(1).f_globals.get("__name__") == _SHUFFLER:
                if self._seeds is not None:
                    return None
            else:
                calls[0] += 1
            return seed(*args, **kwargs)

        self._stack.enter_context(added(module, "seed", seed_and_count))
        self._adopt(name, _Source(seed, get_state, set_state, lambda: calls[0]))

    def _adopt(self, library: str, source: _Source) -> None:
        """It may have been imported by the very module that is being seeded."""
        self._sources[library] = source
        for seed, before in self._open:
            before += _seed(library, source, seed)

    def _find_libraries(self) -> None:
        numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
        if numpy and hasattr(numpy, "default_rng") and "numpy" not in self._sources:
            self._add("numpy", numpy, numpy.get_state, numpy.set_state)
            seeded = wraps(numpy.default_rng)(partial(self._default_rng, numpy.default_rng))
            self._stack.enter_context(added(numpy, "default_rng", seeded))
        if torch and hasattr(torch, "manual_seed") and "torch" not in self._sources:
            own = torch.default_generator
            source = _Source(
                partial(_seed_torch, torch), own.get_state, own.set_state, own.initial_seed
            )
            source.is_users = own.initial_seed() < _UNCHOSEN
            self._adopt("torch", source)

    def _default_rng(self, make: Callable[[Any], Any], seed: Any = None) -> Any:
        return make(self._seeds.getrandbits(64) if seed is None and self._seeds else seed)

    @contextmanager
    def _seeded(self, name: str) -> Iterator[None]:
        """Afterwards each generator is as it was, unless the user has seeded it meanwhile."""
        seed = zlib.crc32(f"{name} {os.environ.get('RANK', '')}".encode(errors="replace"))
        before = [was for pair in self._sources.items() for was in _seed(*pair, seed)]
        self._open.append((seed, before))
        outer, self._seeds = self._seeds, random.Random(seed)
        try:
            yield
        finally:
            self._seeds = outer
            self._open.pop()
            for source, state, mark in before:
                if source.mark() == mark and not source.is_users:
                    source.set_state(state)

    def _note_the_users(self) -> None:
        for source in self._sources.values():
            source.is_users |= source.mark() != source.known

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, object, object]:
        """A test module may draw its data, or its parameters, as it is imported."""
        if not (isinstance(collector, pytest.Module | pytest.Class) and _may_measure(collector)):
            return (yield)
        self._note_the_users()
        with self._seeded(collector.nodeid):
            return (yield)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._fixtures = marker.fixtures_of_measured(session.items)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if is_measured := marker.is_measured(item):
            import torch  # noqa: F401 (the test is about to)

            self._find_libraries()
        self._note_the_users()
        try:
            with self._seeded(item.nodeid) if is_measured else nullcontext():
                return (yield)
        finally:
            for source in self._sources.values():
                source.known = source.mark()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        is_measured = fixturedef.argname in self._fixtures
        with self._seeded(fixturedef.argname) if is_measured else nullcontext():
            marks = {source: source.mark() for source in self._sources.values()}
            try:
                return (yield)
            finally:
                for source, mark in marks.items():
                    source.is_users |= source.mark() != mark


def _may_measure(collector: pytest.Collector) -> bool:
    """Before the import, only its text can tell."""
    if collector.config.option.gpubudget_all:
        return True
    with suppress(OSError):  # Collecting reports it.
        text = collector.path.read_bytes()
        return marker.NAME.encode() in text or b"profiler" in text
    return False


def _seed(library: str, source: _Source, seed: int) -> list[tuple[_Source, Any, int]]:
    """Unless it is the user's. Returns what it takes to put it back."""
    if source.is_users:
        return []
    state = source.get_state()
    source.seed(zlib.crc32(library.encode(), seed))
    return [(source, state, source.mark())]


def _seed_torch(torch: Any, seed: int) -> None:
    torch.default_generator.manual_seed(_UNCHOSEN + seed)
    if torch.backends.cuda.is_built():
        with suppress(RuntimeError):  # The card is lost, which the test's set-up reports.
            torch.cuda.manual_seed_all(seed)
