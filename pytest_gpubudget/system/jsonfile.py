"""Reading a JSON file that may be damaged, or vast. A ValueError names the cause."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

#: As signed bytes: 1 for a bracket that opens, -1 for one that closes, and 0 for a quote.
_SIGNS = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")
T = TypeVar("T")
_PIECE = 2**18
_ALL_ELSE = bytes(set(range(256)) - set(b'{}[]"'))


class Limits(NamedTuple):
    mib: int
    depth: int

    def check_size(self, size_bytes: int) -> None:
        if size_bytes > self.mib * 2**20:
            raise ValueError(f"it is larger than the limit of {self.mib} MiB")


def read(path: Path, limits: Limits) -> bytes:
    with path.open("rb") as file:
        limits.check_size(path.stat().st_size)
        return file.read(limits.mib * 2**20 + 1)  # A pipe or a device tells no size.


def parse(data: bytes, limits: Limits, parse_float: Callable[[str], Any] = float) -> Any:
    limits.check_size(len(data))
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not Unicode text (byte {error.start})") from None
    if not text or text.isspace():
        raise ValueError("it is empty")
    if is_deeper(text, limits.depth):
        _refuse_conflict(text)  # Its two sides may each open brackets.
        raise ValueError(f"it is nested too deeply: the limit is {limits.depth} levels")
    try:
        return json.loads(
            text, object_pairs_hook=_without_duplicates, parse_int=_whole, parse_float=parse_float
        )
    except json.JSONDecodeError as error:
        _refuse_conflict(text)
        raise ValueError(
            f"it is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})"
        ) from None


def check_version(parsed: Any, newest: int) -> None:
    if not isinstance(parsed, dict):
        raise ValueError(f"it should be a JSON object, but is {shown(parsed)}")
    if type(version := parsed.get("schema")) is not int or version < 1:
        raise ValueError('it is not from pytest-gpubudget, as it has no format version, "schema"')
    if version > newest:
        raise ValueError(
            f"it has format version {version}, which is newer than this pytest-gpubudget reads "
            f"({newest}): upgrade pytest-gpubudget"
        )


def typed(value: object, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"in {where}: {error}") from None


def _refuse_conflict(text: str) -> None:
    is_likely = any(marker * 7 in text for marker in "<=>")
    if is_likely and (conflict := re.search(r"^(<{7}|={7}|>{7})", text, re.MULTILINE)):
        line = text.count("\n", 0, conflict.start()) + 1
        raise ValueError(f"it has an unresolved merge conflict at line {line}") from None


def is_deeper(text: str, depth: int) -> bool:
    """Without parsing: a running count of the brackets outside strings, a piece at a time."""
    import numpy

    level, in_string, escape = 0, False, ""
    for start in range(0, len(text), _PIECE):
        data = (escape + text[start : start + _PIECE]).encode(errors="replace")
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = "\\" if data.endswith(b"\\") else ""
        signs = numpy.frombuffer(data.translate(_SIGNS, _ALL_ELSE), numpy.int8)
        if signs.size:
            inside = numpy.logical_xor.accumulate(signs == 0) ^ in_string
            levels = level + numpy.cumsum(signs * ~inside, dtype=numpy.int32)
            if levels.max() > depth:
                return True
            level, in_string = int(levels[-1]), bool(inside[-1])
    return False


def _whole(digits: str) -> int:
    if len(digits) > 300:
        raise ValueError("it has a vast number")
    return int(digits)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key {shown(key)} appears twice, as after a bad merge")
            seen.add(key)
    return found


def shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
