"""One baseline file as text. docs/baselines.md describes the format."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from pytest_gpubudget.errors import BaselineError
from pytest_gpubudget.model import MemoryBaseline, TimeBaseline

SCHEMA = 1

FileKind = Literal["memory", "time"]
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
    return json.dumps(document, indent=2, sort_keys=True).encode() + b"\n"


def encode_entry(entry: Entry) -> dict[str, dict[str, Any]]:
    return {
        name: {key: value for key, value in asdict(baseline).items() if value is not None}
        for name, baseline in entry.items()
    }


def decode(data: bytes, kind: FileKind) -> BaselineFile:
    """Raises BaselineError with the cause for anything that `encode` could not have meant."""
    document = _object(_parse(data), "the file")
    schema = document.get("schema")
    if type(schema) is not int or schema < 1:
        raise BaselineError(f'"schema" should be a format version, but is {_shown(schema)}')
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
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise BaselineError(f"it is not Unicode text (byte {error.start})") from None
    if not text.strip():
        raise BaselineError("it is empty")
    if conflict := re.search(r"^(<{7}|={7}|>{7})", text, re.MULTILINE):
        line = text.count("\n", 0, conflict.start()) + 1
        raise BaselineError(f"it has an unresolved merge conflict at line {line}")
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        raise BaselineError(
            f"it is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})"
        ) from None
    except (RecursionError, ValueError):
        raise BaselineError("it has JSON that is nested too deeply, or a vast number") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise BaselineError(f"the key {_shown(key)} appears twice, as after a bad merge")
        found[key] = value
    return found


def _memory(figures: dict[str, Any], where: str) -> MemoryBaseline:
    known = {item.name for item in fields(MemoryBaseline)}
    _expect_keys(figures, where, required={"peak_allocated_bytes", "torch"}, known=known)
    peaks = {
        key: _whole(value, f"{where} > {key}") for key, value in figures.items() if key != "torch"
    }
    return MemoryBaseline(**peaks, torch=_text(figures["torch"], f"{where} > torch"))


def _time(figures: dict[str, Any], where: str) -> TimeBaseline:
    _expect_keys(figures, where, required={item.name for item in fields(TimeBaseline)})
    runs = figures["runs_ms"]
    if not isinstance(runs, list | tuple) or len(runs) < 2:
        raise BaselineError(f"{where} > runs_ms should list two or more times, not {_shown(runs)}")
    return TimeBaseline(
        runs_ms=tuple(_positive(run, f"{where} > runs_ms") for run in runs),
        reference_ms=_positive(figures["reference_ms"], f"{where} > reference_ms"),
        threads=_whole(figures["threads"], f"{where} > threads"),
        torch=_text(figures["torch"], f"{where} > torch"),
    )


def _expect_keys(
    found: dict[str, Any], where: str, required: set[str], known: set[str] | None = None
) -> None:
    # An unknown key is refused, as a rewrite would drop it and a typo would turn a check off.
    if unknown := sorted(found.keys() - (known or required)):
        raise BaselineError(f"{where} has the unknown key {_shown(unknown[0])}")
    if missing := sorted(required - found.keys()):
        raise BaselineError(f"{where} lacks the key {_shown(missing[0])}")


def _object(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BaselineError(f"{where} should be a JSON object, but is {_shown(value)}")
    return value


def _text(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise BaselineError(f"{where} should be a string, but is {_shown(value)}")
    return value


def _positive(value: object, where: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-12 < value < 1e18:
        raise BaselineError(f"{where} should be a positive number, but is {_shown(value)}")
    return value


def _whole(value: object, where: str) -> int:
    number = _positive(value, where)
    if number != int(number):
        raise BaselineError(f"{where} should be a whole number, but is {_shown(value)}")
    return int(number)


def _shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
