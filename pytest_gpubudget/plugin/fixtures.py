"""What a test's fixtures hold, and what earlier tests added to the shared ones."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpubudget.model.checks import Finding
from pytest_gpubudget.plugin import marker

if TYPE_CHECKING:
    from pytest_gpubudget.tracking.reach import FixtureTensors
    from pytest_gpubudget.tracking.storages import Buffer

#: By fixture that is set up: how many finalizers it had, and those that are its own.
_FINALIZERS: dict[object, tuple[int, list[object]]] = {}


@dataclass
class _Original:
    """A shared fixture as it was set up."""

    owners: weakref.WeakValueDictionary[int, Any]
    size_bytes: int


class SharedFixtures:
    """Finds the tensors that fixtures hold. It sees each shared one before any test does."""

    def __init__(self) -> None:
        self._originals: dict[Any, _Original] = {}
        self._inherited: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        #: For the current test: a warning for each shared fixture that has grown.
        self.warnings: list[Finding] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        value = yield
        if fixturedef.scope != "function":
            self._remember(fixturedef)
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._originals.pop(fixturedef, None)
        _FINALIZERS.pop(fixturedef, None)

    def _remember(self, source: Any) -> None:
        blocks = _blocks(source)
        owners = weakref.WeakValueDictionary({id(block.owner): block.owner for block in blocks})
        self._originals[source] = _Original(owners, _size(blocks))

    def before_setup(self, item: pytest.Item) -> None:
        """Finds what was added to shared fixtures, before this test's own fixtures add more."""
        self._inherited.clear()
        self.warnings = []
        names, cls = getattr(item, "fixturenames", ()), getattr(item, "cls", None)
        passed_over = self._passed_over(item)
        for source, original in self._originals.items():
            is_used = source is cls or getattr(source, "argname", None) in names
            if not is_used or source in passed_over:
                continue
            blocks = _blocks(source)
            if (growth := _size(blocks) - original.size_bytes) <= 0:
                continue
            self._inherited.update(
                {id(b.owner): b.owner for b in blocks if not self._is_original(b)}
            )
            what = "class" if isinstance(source, type) else "fixture"
            name = source.__name__ if isinstance(source, type) else source.argname
            self.warnings.append(Finding("shared_grew", what=what, name=name, size=growth))

    def _passed_over(self, item: pytest.Item) -> set[object]:
        """For an unmarked test, those that began without tensors: searching them may be slow."""
        if not marker.is_unmarked(item):
            return set()
        return {source for source, original in self._originals.items() if not original.size_bytes}

    def _is_original(self, block: Buffer) -> bool:
        return any(id(block.owner) in original.owners for original in self._originals.values())

    def of(self, item: pytest.Item) -> list[FixtureTensors]:
        from pytest_gpubudget.tracking.reach import FixtureTensors

        cls = getattr(item, "cls", None)
        if cls is not None and cls not in self._originals:
            self._remember(cls)
        return [
            FixtureTensors(
                name,
                [block for block in blocks if id(block.owner) not in self._inherited],
                [block for block in blocks if id(block.owner) in self._inherited],
            )
            for name, blocks in _sources(item, self._passed_over(item))
        ]


def _sources(item: Any, passed_over: set[object]) -> Iterator[tuple[str, list[Buffer]]]:
    import torch

    from pytest_gpubudget.tracking.reach import reachable

    if not isinstance(item, pytest.Function):
        return
    for name, fixturedef in item._request._fixture_defs.items():
        if fixturedef not in passed_over:
            yield name, _blocks(fixturedef)
    if item.cls is not None:
        yield item.cls.__name__, _blocks(item.cls) + reachable([item.instance])
    # Not containers: a module's list is where earlier tests leave things.
    kinds = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer)
    for name in getattr(getattr(item.function, "__code__", None), "co_names", ()):
        if issubclass(type(value := vars(item.module).get(name)), kinds):
            yield name, reachable([value])


def _blocks(source: Any) -> list[Buffer]:
    """What a fixture holds, in its value or its suspended generator; or a test class does."""
    if "torch" not in sys.modules:
        return []
    from pytest_gpubudget.tracking.reach import reachable

    if isinstance(source, type):
        return reachable(value for cls in source.__mro__ for value in vars(cls).values())
    return reachable([source.cached_result and source.cached_result[0], _own_finalizers(source)])


def _own_finalizers(fixturedef: Any) -> list[object]:
    """pytest adds one whenever a dependent fixture is set up, so each is looked at only once."""
    looked_at, own = _FINALIZERS.get(fixturedef, (0, []))
    for finalizer in fixturedef._finalizers[looked_at:]:
        owner = getattr(finalizer.func, "__self__", None) if type(finalizer) is partial else None
        if not isinstance(owner, type(fixturedef)):
            own.append(finalizer)
    if fixturedef._finalizers:
        _FINALIZERS[fixturedef] = len(fixturedef._finalizers), own
    return own


def _size(blocks: list[Buffer]) -> int:
    return sum(block.size_bytes for block in blocks)
