"""Telling apart the cases that pytest numbers, as in `test_it[shape0]`.

Their ids shift when a case is added or removed, and would then lead to another case's baseline.
"""

from __future__ import annotations

import inspect
import re
import zlib
from collections import defaultdict
from collections.abc import Generator, Hashable, Sequence
from dataclasses import replace
from types import CellType
from typing import Any, NamedTuple

import pytest

from pytest_gpubudget.model.measurement import Measurement, Numbered
from pytest_gpubudget.plugin import marker

_NUMBERED = pytest.StashKey[Numbered]()
#: What differs between processes, or when a line is moved.
_INCIDENTAL = re.compile(r' at 0x\w+(, file "[^"]*", line \d+)?')
_EMPTY = CellType()
_DEEPEST, _NUMBER = 5, "0123456789_"


class Numbering:
    # At collection, as tests may change their parameters.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self,
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        by_function = defaultdict(list)
        for child in report.result:
            if isinstance(child, pytest.Function) and marker.is_measured(child):
                case = _parametrized(child) if hasattr(child, "callspec") else _generated(child)
                by_function[case.function].append(case)
        for cases in by_function.values():
            # One closure alone is a test with a decorator.
            is_a_case = len(cases) > 1 or hasattr(cases[0].item, "callspec")
            if is_a_case and any(case.numbered for case in cases):
                _stamp(cases)
        return report


def stamped(item: pytest.Item, measurements: Sequence[Measurement]) -> Sequence[Measurement]:
    if (numbered := item.stash.get(_NUMBERED, None)) is None:
        return measurements
    return [replace(each, numbered=numbered) for each in measurements]


class _Case(NamedTuple):
    item: pytest.Function
    #: What it has in common with the other cases of its test.
    function: Hashable
    values: Sequence[object]
    #: Those that its id does not show.
    numbered: Sequence[object]


def _parametrized(item: pytest.Function) -> _Case:
    parts = {part.rstrip(_NUMBER) for part in item.callspec.id.split("-")}
    given = item.callspec.params
    numbered = [
        value
        for name, value in given.items()
        if name.rstrip(_NUMBER) in parts or ("<lambda>" in parts and callable(value))
    ]
    return _Case(item, item.originalname, list(given.values()), numbered)


def _generated(item: pytest.Function) -> _Case:
    """For unittest, libraries make `test_it_0` and so on, as closures around one function."""
    function = getattr(item.cls or item.module, item.name, None)
    if not (inspect.isfunction(function) and re.search(r"\d", item.name)):
        return _Case(item, item, (), ())
    held = [cell.cell_contents for cell in function.__closure__ or () if cell != _EMPTY]
    held += function.__defaults__ or ()
    around = tuple(filter(inspect.isfunction, held))
    values = [each for each in held if not inspect.isfunction(each)]
    return _Case(item, around or item, values, [values] if around and values else ())


def _stamp(cases: Sequence[_Case]) -> None:
    values = {id(value): value for case in cases for value in (*case.values, *case.numbered)}
    try:
        texts = {key: _text(value, _DEEPEST) for key, value in values.items()}
    except Exception:  # The user's `repr` has raised, which is no fault of the test's.
        return
    own = [_digest([texts[id(value)] for value in case.values]) for case in cases]
    if len(set(own)) < len(own):
        return  # Their texts do not tell them apart.
    numbered = {texts[id(value)] for case in cases for value in case.numbered}
    among = _digest(sorted(numbered))
    for case, digest in zip(cases, own, strict=True):
        if case.numbered:
            case.item.stash[_NUMBERED] = Numbered(digest, among, len(numbered))


def _digest(texts: list[str]) -> str:
    return f"{zlib.crc32(ascii(texts).encode()):08x}"


def _text(value: Any, depth: int) -> str:
    parts: Any = None
    if isinstance(value, dict):
        parts = value.items()
    elif isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, set | frozenset):
        parts = sorted(value, key=repr)
    elif hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type):
        return f"{value.shape} {value.dtype}"
    elif getattr(value, "__name__", None) == "<lambda>":
        parts = value.__code__.co_names, value.__code__.co_consts, value.__defaults__
    elif getattr(type(value), "__repr__", None) is object.__repr__:
        parts = type(value).__name__, getattr(value, "__dict__", None)
    if parts is None:
        return _INCIDENTAL.sub("", repr(value))
    return f"({', '.join(_text(part, depth - 1) for part in parts)})" if depth else "..."
