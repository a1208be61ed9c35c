"""Reading a JSON file that may be damaged, or vast. A ValueError names the cause."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

_STRUCTURE = bytes.maketrans(b"{}", b"[]")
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


def parse(data: bytes, limits: Limits) -> Any:
    limits.check_size(len(data))
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not Unicode text (byte {error.start})") from None
    if not text.strip():
        raise ValueError("it is empty")
    too_deep = ValueError(f"it is nested too deeply: the limit is {limits.depth} levels")
    if is_deeper(text, limits.depth):
        raise too_deep
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates, parse_int=_whole)
    except json.JSONDecodeError as error:
        if conflict := re.search(r"^(<{7}|={7}|>{7})", text, re.MULTILINE):
            line = text.count("\n", 0, conflict.start()) + 1
            raise ValueError(f"it has an unresolved merge conflict at line {line}") from None
        raise ValueError(
            f"it is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})"
        ) from None
    except RecursionError:  # Brackets that are never closed.
        raise too_deep from None


def is_deeper(text: str, depth: int) -> bool:
    """Without parsing: each round takes off the innermost brackets."""
    data = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    data = data.translate(_STRUCTURE, _ALL_ELSE).replace(b'""', b"")
    brackets = b"".join(data.split(b'"')[::2])
    for _ in range(depth):
        brackets = brackets.replace(b"[]", b"")
    return b"[]" in brackets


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
