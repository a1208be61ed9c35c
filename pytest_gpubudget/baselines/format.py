"""One baseline file as text. docs/baselines.md describes the format."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from dataclasses import MISSING, astuple, dataclass, field, fields
from functools import partial
from typing import Any, Literal

from pytest_gpubudget import jsonfile
from pytest_gpubudget.details import CATEGORIES, CompositionBaseline, ProfileBaseline
from pytest_gpubudget.errors import BaselineError
from pytest_gpubudget.jsonfile import shown
from pytest_gpubudget.model import (
    COUNTERS,
    Count,
    GarbageBaseline,
    MemoryBaseline,
    TimeBaseline,
    WorkBaseline,
)
from pytest_gpubudget.pace import PARTS

SCHEMA = 1
LIMITS = jsonfile.Limits(mib=32, depth=16)

FileKind = Literal["memory", "time"]
KINDS: tuple[FileKind, ...] = ("memory", "time")
Baseline = MemoryBaseline | TimeBaseline
#: One test's baselines, by the name of the measurement.
Entry = dict[str, Baseline]


@dataclass
class BaselineFile:
    module: str
    tests: dict[str, Entry] = field(default_factory=dict)


def encode(file: BaselineFile) -> bytes:
    tests = {test: encode_entry(entry) for test, entry in file.tests.items()}
    document = {"module": file.module, "schema": SCHEMA, "tests": tests}
    text = json.dumps(document, indent=2, sort_keys=True)
    # Lists hold only numbers, and read better on one line. No string has a raw line break.
    text = re.sub(r"\[\n[^]]*]", lambda found: json.dumps(json.loads(found[0])), text)
    return f"{text}\n".encode()


def encode_entry(entry: Entry) -> dict[str, dict[str, Any]]:
    return {name: _figures(baseline) for name, baseline in entry.items()}


def _figures(baseline: Baseline | WorkBaseline) -> dict[str, Any]:
    figures = {k: v for k, v in vars(baseline).items() if v is not None and v is not False}
    if "work" in figures:
        figures["work"] = _figures(figures["work"])
    for key in figures.keys() & {"composition", "profile", "garbage"}:
        figures[key] = vars(figures[key])
    for name, count in figures.pop("counts", {}).items():
        figures[name] = count.low if count.low == count.high else astuple(count)
    return figures


def decode(data: bytes, kind: FileKind) -> BaselineFile:
    """Raises BaselineError with the cause for anything that `encode` could not have meant."""
    document = _object(_parse(data), "the file")
    schema = _whole(document.get("schema"), 'the format version, "schema",')
    if schema > SCHEMA:
        raise BaselineError(
            f"it has format version {schema}, which is newer than this pytest-gpubudget reads "
            f"({SCHEMA}): upgrade pytest-gpubudget"
        )
    _expect_keys(document, "the file", required={"module", "schema", "tests"})
    tests = {
        test: decode_entry(entry, kind, test)
        for test, entry in _object(document["tests"], '"tests"').items()
    }
    return BaselineFile(_text(document["module"], '"module"'), tests)


def decode_entry(entry: object, kind: FileKind, test: str) -> Entry:
    read = _memory if kind == "memory" else _time
    return {
        name: read(_object(figures, f"{test} > {name}"), f"{test} > {name}")
        for name, figures in _object(entry, test).items()
    }


def _parse(data: bytes) -> object:
    try:
        return jsonfile.parse(data, LIMITS)
    except ValueError as error:
        raise BaselineError(str(error)) from None


def _memory(figures: dict[str, Any], where: str) -> MemoryBaseline:
    known = {item.name for item in fields(MemoryBaseline)}
    _expect_keys(figures, where, required={"peak_allocated_bytes", "torch"}, known=known)
    peaks: dict[str, Any] = {
        k: _whole(v, f"{where} > {k}") for k, v in figures.items() if k.startswith("peak")
    }
    work = _work(figures["work"], f"{where} > work") if "work" in figures else None
    readers: dict[str, Callable[[Any, str], object]] = {
        "composition": _composition,
        "leak_bytes": _leak_bytes,
        "rules": _whole,
        "garbage": _garbage,
        "formerly": _text,
    }
    details: dict[str, Any] = {
        key: read(figures[key], f"{where} > {key}")
        for key, read in readers.items()
        if key in figures
    }
    torch = _text(figures["torch"], f"{where} > torch")
    counts_earlier = _flag(figures, "counts_earlier", where)
    return MemoryBaseline(**peaks, torch=torch, work=work, counts_earlier=counts_earlier, **details)


def _table(value: object, where: str, read: Callable[[Any, str], Any]) -> dict[Any, Any]:
    return {key: read(each, f"{where} > {key}") for key, each in _object(value, where).items()}


def _leak_bytes(value: object, where: str) -> dict[str, int]:
    _expect_keys(sizes := _table(value, where, _whole), where, set(), known={"device", "host"})
    return sizes


def _garbage(value: object, where: str) -> GarbageBaseline:
    sizes = _table(value, where, _whole)
    _expect_keys(sizes, where, required={item.name for item in fields(GarbageBaseline)})
    return GarbageBaseline(**sizes)


def _composition(value: object, where: str) -> CompositionBaseline:
    _expect_keys(_object(value, where), where, required={"categories", "tensors"})
    sizes = _table(value, where, partial(_table, read=_whole))
    _expect_keys(sizes["categories"], f"{where} > categories", set(), known=set(CATEGORIES))
    return CompositionBaseline(**sizes)


def _profile(value: object, where: str) -> ProfileBaseline:
    figures = _object(value, where)
    _expect_keys(figures, where, required={item.name for item in fields(ProfileBaseline)})
    return ProfileBaseline(
        **{
            key: _table(each, f"{where} > {key}", _text if key == "settings" else _positive)
            for key, each in figures.items()
        }
    )


def _work(value: object, where: str) -> WorkBaseline:
    figures, required = _object(value, where), {"steps", "calls", "torch", *COUNTERS}
    _expect_keys(figures, where, required, known=required | {"recompiles"})
    calls = _object(figures["calls"], f"{where} > calls")
    recompiles = figures.get("recompiles")
    return WorkBaseline(
        steps=_whole(figures["steps"], f"{where} > steps"),
        counts={name: _count(figures[name], f"{where} > {name}") for name in COUNTERS},
        calls={k: _positive(v, f"{where} > {k}", or_zero=True) for k, v in calls.items()},
        torch=_text(figures["torch"], f"{where} > torch"),
        recompiles=None if recompiles is None else _count(recompiles, f"{where} > recompiles").high,
    )


def _count(value: object, where: str) -> Count:
    values = value if isinstance(value, list | tuple) else [value] * 3
    numbers = [_whole(number, where, or_zero=True) for number in values]
    if len(numbers) != 3 or numbers != sorted(numbers):
        raise BaselineError(
            f"{where} should be a count or [least, median, most], not {shown(value)}"
        )
    return Count(*numbers)


def _time(figures: dict[str, Any], where: str) -> TimeBaseline:
    known = {item.name for item in fields(TimeBaseline)}
    optional = {item.name for item in fields(TimeBaseline) if item.default is not MISSING}
    _expect_keys(figures, where, required=known - optional, known=known)
    block, clock_mhz, own_threads = (
        _whole(figures[key], f"{where} > {key}") if key in figures else None
        for key in ("block", "clock_mhz", "own_threads")
    )
    coarse = _flag(figures, "coarse", where)
    return TimeBaseline(
        runs_ms=_times(figures["runs_ms"], f"{where} > runs_ms", coarse),
        raw_ms=_times(figures["raw_ms"], f"{where} > raw_ms", coarse),
        coarse=coarse,
        own_threads=own_threads,
        speedup=_positive(figures["speedup"], f"{where} > speedup")
        if "speedup" in figures
        else None,
        reference_ms=_by_part(figures["reference_ms"], f"{where} > reference_ms", or_zero=False),
        weights=_by_part(figures["weights"], f"{where} > weights", or_zero=True),
        threads=_whole(figures["threads"], f"{where} > threads"),
        torch=_text(figures["torch"], f"{where} > torch"),
        disturbed=_flag(figures, "disturbed", where),
        block=block,
        clock_mhz=clock_mhz,
        busy=min(1, _positive(figures["busy"], f"{where} > busy", True))
        if "busy" in figures
        else None,
        profile=_profile(figures["profile"], f"{where} > profile")
        if "profile" in figures
        else None,
        reference_version=_whole(
            figures.get("reference_version", 1), f"{where} > reference_version"
        ),
    )


def _flag(figures: dict[str, Any], key: str, where: str) -> bool:
    if not isinstance(value := figures.get(key, False), bool):
        raise BaselineError(f"{where} > {key} should be true or false, not {shown(value)}")
    return value


def _by_part(value: object, where: str, or_zero: bool) -> dict[str, float]:
    figures = _object(value, where)
    _expect_keys(figures, where, required={"python"}, known=set(PARTS))
    _positive(max(_positive(v, f"{where} > {k}", or_zero) for k, v in figures.items()), where)
    return figures


def _times(value: object, where: str, one_will_do: bool) -> tuple[float, ...]:
    if not isinstance(value, list | tuple) or len(value) < 2 - one_will_do:
        raise BaselineError(f"{where} should list two or more times, not {shown(value)}")
    return tuple(_positive(time, where) for time in value)


def _expect_keys(
    found: dict[str, Any], where: str, required: set[str], known: set[str] | None = None
) -> None:
    # An unknown key is refused, as a rewrite would drop it and a typo would turn a check off.
    if unknown := sorted(found.keys() - (known or required)):
        raise BaselineError(f"{where} has the unknown key {shown(unknown[0])}")
    if missing := sorted(required - found.keys()):
        raise BaselineError(f"{where} lacks the key {shown(missing[0])}")


def _object(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BaselineError(f"{where} should be a JSON object, but is {shown(value)}")
    return value


def _text(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise BaselineError(f"{where} should be a string, but is {shown(value)}")
    return value


def _positive(value: Any, where: str, or_zero: bool = False) -> float:
    if type(value) not in (int, float) or not (1e-12 < value < 1e24 or (or_zero and value == 0)):
        raise BaselineError(f"{where} should be a positive number, but is {shown(value)}")
    number: float = value
    return number


def _whole(value: object, where: str, or_zero: bool = False) -> int:
    number = _positive(value, where, or_zero)
    if number != int(number):
        raise BaselineError(f"{where} should be a whole number, but is {shown(value)}")
    return int(number)
