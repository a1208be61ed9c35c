"""One baseline file as text. docs/baselines.md describes the format."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from pytest_gpubudget.model.baseline import Baseline, Entry, FileKind, MemoryBaseline, TimeBaseline
from pytest_gpubudget.model.errors import BaselineError
from pytest_gpubudget.stats.pace import PARTS
from pytest_gpubudget.system import jsonfile

SCHEMA = 1
LIMITS = jsonfile.Limits(mib=32, depth=16)


@dataclass
class BaselineFile:
    module: str
    tests: dict[str, Entry] = field(default_factory=dict)


class _Document(msgspec.Struct, forbid_unknown_fields=True):
    module: str
    schema: int
    tests: dict[str, Any]


def encode(file: BaselineFile) -> bytes:
    document = msgspec.to_builtins(_Document(file.module, SCHEMA, file.tests))
    text = json.dumps(document, indent=2, sort_keys=True)
    # Lists hold only numbers, and read better on one line. No string has a raw line break.
    text = re.sub(r"\[\n[^]]*]", lambda found: json.dumps(json.loads(found[0])), text)
    return f"{text}\n".encode()


def decode(data: bytes, kind: FileKind) -> BaselineFile:
    """Raises BaselineError with the cause for anything that `encode` could not have meant."""
    try:
        parsed = jsonfile.parse(data, LIMITS, parse_float=_whole_if_it_is)
        jsonfile.check_version(parsed, SCHEMA)
        document = jsonfile.typed(parsed, _Document, "the file")
        tests = {test: decode_entry(entry, kind, test) for test, entry in document.tests.items()}
    except ValueError as error:
        raise BaselineError(str(error)) from None
    return BaselineFile(document.module, tests)


def decode_entry(entry: object, kind: FileKind, test: str) -> Entry:
    by_name = jsonfile.typed(entry, dict[str, Any], test)
    return {name: _baseline(each, kind, f"{test} > {name}") for name, each in by_name.items()}


def _baseline(figures: object, kind: FileKind, where: str) -> Baseline:
    if kind == "memory":
        return jsonfile.typed(figures, MemoryBaseline, where)
    found = jsonfile.typed(figures, TimeBaseline, where)
    if min(len(found.runs_ms), len(found.raw_ms)) < (1 if found.coarse else 2):
        raise ValueError(f"in {where}: runs_ms and raw_ms should list two or more times")
    for parts in (found.reference_ms, found.weights):
        if not ({"python"} <= parts.keys() <= set(PARTS) and any(parts.values())):
            raise ValueError(f"in {where}: the parts are {', '.join(PARTS)}, and python is needed")
    return found


def _whole_if_it_is(text: str) -> float:
    """A tool that rewrites JSON may turn 1024 into 1024.0."""
    number = float(text)
    return int(number) if number.is_integer() else number
