"""Telling apart the cases that pytest numbers, as in `test_it[shape0]`.

Their ids shift when a case is added or removed, and would then lead to another case's baseline.
"""

from __future__ import annotations

import re
import zlib
from collections import defaultdict
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import Any

import pytest

from pytest_gpubudget.model.measurement import Measurement, Numbered
from pytest_gpubudget.plugin import marker

_NUMBERED = pytest.StashKey[Numbered]()
#: What differs between processes, or when a line is moved.
_INCIDENTAL = re.compile(r' at 0x\w+(, file "[^"]*", line \d+)?')
_DEEPEST = 4


class Numbering:
    # At collection, as tests may change their parameters.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_make_collect_report(
        self,
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        by_function = defaultdict(list)
        for child in report.result:
            if isinstance(child, pytest.Function) and hasattr(child, "callspec"):
                by_function[child.originalname].append(child)
        for cases in by_function.values():
            if any(map(marker.is_measured, cases)) and any(map(_numbered_names, cases)):
                _stamp(cases)
        return report


def stamped(item: pytest.Item, measurements: Sequence[Measurement]) -> Sequence[Measurement]:
    if (numbered := item.stash.get(_NUMBERED, None)) is None:
        return measurements
    return [replace(each, numbered=numbered) for each in measurements]


def _numbered_names(case: pytest.Function) -> list[str]:
    parts = {part.rstrip("0123456789_") for part in case.callspec.id.split("-")}
    return [
        name
        for name, value in case.callspec.params.items()
        if name.rstrip("0123456789_") in parts or ("<lambda>" in parts and callable(value))
    ]


def _stamp(cases: Sequence[pytest.Function]) -> None:
    values = {id(value): value for case in cases for value in case.callspec.params.values()}
    try:
        texts = {key: _text(value, _DEEPEST) for key, value in values.items()}
    except Exception:  # The user's `repr` has raised, which is no fault of the test's.
        return
    own = [_digest([texts[id(value)] for value in c.callspec.params.values()]) for c in cases]
    if len(set(own)) < len(own):
        return  # Their texts do not tell them apart.
    numbered = {texts[id(c.callspec.params[name])] for c in cases for name in _numbered_names(c)}
    among = _digest(sorted(numbered))
    for case, digest in zip(cases, own, strict=True):
        if _numbered_names(case):
            case.stash[_NUMBERED] = Numbered(digest, among, len(numbered))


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
