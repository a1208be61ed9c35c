"""Sizes, shares and durations: read as people type them, and written back."""

import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass

from pytest_gpubudget.model.errors import SettingError

MIB = 2**20

# "MB" is read as MiB, as it is in the marker's `mb` keyword and in nvidia-smi.
_SIZES: dict[str, float] = {"b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "b", "i", "ib")
}
# The micro sign is Greek mu once casefolded.
_DURATIONS = {"ns": 1e-9, "us": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "sec": 1, "min": 60}
_QUANTITY = re.compile(r"([+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(\D*)")


@dataclass(frozen=True)
class Margin:
    """An allowance: the larger of a share of some figure and a fixed size."""

    share: float = 0.0
    size_bytes: int = 0

    def of(self, base_bytes: float) -> float:
        return max(self.share * base_bytes, self.size_bytes)


def parse_size(value: object) -> int:
    """Bytes, from `325` (MiB), `"1.5 GiB"` or `"512mb"`."""
    return round(_parse(value, _SIZES | {"": MIB}, 'a size, such as 325 (MiB) or "1.5 GiB"'))


def parse_duration(value: object) -> float:
    """Seconds, from `50` (milliseconds) or `"1.5 s"`."""
    return _parse(value, _DURATIONS | {"": 1e-3}, 'a time, such as 50 (ms) or "1.5 s"')


def parse_share(value: object) -> float:
    """0.2, from `"20%"`. A bare number is refused: 0.5 could mean 0.5% or 50%."""
    return _parse(value, {"%": 0.01}, 'a percentage, such as "10%"')


def parse_margin(value: object) -> Margin:
    """A margin, from `"20%"` or `"16 MiB"`."""
    expected = 'a percentage or a size with its unit, such as "20%" or "16 MiB"'
    if isinstance(value, str) and "%" in value:
        return Margin(share=_parse(value, {"%": 0.01}, expected))
    return Margin(size_bytes=round(_parse(value, _SIZES, expected)))


def _parse(value: object, units: Mapping[str, float], expected: str) -> float:
    text = str(value).strip().casefold()
    if isinstance(value, str) and re.search(r"\d,\d", text):
        raise SettingError(
            f"{value!r} has a comma, which could mark decimals or thousands: "
            "write decimals with a point, and no separators"
        )
    match = _QUANTITY.fullmatch(text) if isinstance(value, str | numbers.Real) else None
    if match is not None and match[2] == "" and float(match[1]) == 0:
        return 0.0
    if match is None or match[2] not in units:
        raise SettingError(f"expected {expected}, got {value!r}")
    amount = float(match[1]) * units[match[2]]
    if amount < 0 or not math.isfinite(amount):
        raise SettingError(f"expected a finite amount that is not negative, got {value!r}")
    return amount


def format_size(size_bytes: float, sign: str = "") -> str:
    """MiB to one decimal, or a smaller unit where that would show a real figure as 0.0."""
    if size_bytes == 0 or abs(size_bytes) >= 0.1 * MIB:
        return f"{size_bytes / MIB:{sign}.1f} MiB"
    if abs(size_bytes) >= 1024:
        return f"{size_bytes / 1024:{sign}.1f} KiB"
    return f"{size_bytes:{sign}.0f} B"


def format_duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.{1 if seconds >= 0.01 else 2 if seconds >= 1e-3 else 3}f} ms"


def format_change(change: float) -> str:
    return f"{change:+.1%}"


def format_excess(size_bytes: float, base_bytes: float) -> str:
    """`+87.0 MiB, +26.8%`."""
    difference = size_bytes - base_bytes
    return f"{format_size(difference, '+')}, {format_change(difference / base_bytes)}"


def counted(count: int, noun: str) -> str:
    """`1 test`, `2 tests`."""
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"
