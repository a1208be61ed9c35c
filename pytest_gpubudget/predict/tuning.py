"""The environment variables with which users tune CUDA's allocator and cuBLAS."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.model.errors import SettingError
from pytest_gpubudget.model.units import MIB
from pytest_gpubudget.tracking.internals import RELEASE

#: The first that is set counts.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", *(["PYTORCH_ALLOC_CONF"] if RELEASE >= (2, 10) else []))
_SIZES = {
    "max_split_size_mb": "max_split_bytes",
    "max_non_split_rounding_mb": "max_rounding_bytes",
    "large_segment_size_mb": "large_segment_bytes",
}
_SHARES = {"garbage_collection_threshold": "collect_from", "per_process_memory_fraction": "share"}
#: These change nothing on the device.
_IGNORED = ("pinned_", "release_lock_on_", "graph_capture_", "throw_on_")


@dataclass(frozen=True)
class Tuning:
    max_split_bytes: float = math.inf
    max_rounding_bytes: int = 20 * MIB
    large_segment_bytes: int = 20 * MIB
    expandable: bool = False
    #: roundup_power2_divisions, as (below this many bytes, divisions), in order.
    divisions: tuple[tuple[float, int], ...] = ()
    collect_from: float = 0.0
    #: Of the card's memory, that the process may reserve.
    share: float = 1.0
    #: False for cudaMallocAsync, whose pools are the driver's own.
    is_native: bool = True


def from_environment(environ: Mapping[str, str]) -> Tuning:
    name = next((name for name in _VARIABLES if name in environ), _VARIABLES[0])
    try:
        return parse(environ.get(name, ""))
    except SettingError as error:
        raise SettingError(f"{name}: {error}") from None


def parse(text: str) -> Tuning:
    tuning = Tuning()
    for option in re.findall(r"(?:\[[^]]*]|[^,])+", "".join(text.split())):
        key, _, value = option.partition(":")
        try:
            tuning = _with(tuning, key, value)
        except (ValueError, OverflowError) as error:
            raise SettingError(f"cannot read {option!r}: {error}") from None
    if tuning.max_split_bytes < tuning.large_segment_bytes:
        raise SettingError(f"max_split_size_mb is under {tuning.large_segment_bytes // MIB}")
    return tuning


def _with(tuning: Tuning, key: str, value: str) -> Tuning:
    changes: dict[str, object] = {}
    if key in _SIZES:
        if int(value) < 10:
            raise ValueError("it is too small")
        changes[_SIZES[key]] = int(value) * MIB
    elif key in _SHARES:
        if not 0 <= float(value) <= 1:
            raise ValueError("expected a number from 0 to 1")
        changes[_SHARES[key]] = float(value)
    elif key == "expandable_segments":
        changes["expandable"] = _choice(value, "True", "False")
    elif key == "backend":
        changes["is_native"] = _choice(value, "native", "cudaMallocAsync")
    elif key == "roundup_power2_divisions":
        changes["divisions"] = _divisions(value)
    elif not key.startswith(_IGNORED):
        raise ValueError("the option is not known")
    return replace(tuning, **changes)  # type: ignore[arg-type]


def _choice(value: str, yes: str, no: str) -> bool:
    if value not in (yes, no):
        raise ValueError(f"expected {yes} or {no}")
    return value == yes


def _divisions(value: str) -> tuple[tuple[float, int], ...]:
    """`4`, or `[256:1,512:2,>:4]`, where each size in MiB begins a doubling's interval."""
    pairs = value.strip("[]").split(",") if value.startswith("[") else [f">:{value}"]
    found: list[tuple[float, int]] = []
    for pair in pairs:
        size, _, count = pair.partition(":")
        if int(count) < 0 or int(count).bit_count() > 1:
            raise ValueError("divisions should be a power of two")
        if size != ">" and found:  # Only the first entry reaches down to smaller sizes.
            found.append((int(size) * MIB, 0))
        elif found and RELEASE < (2, 10):  # There `>` takes the last interval too.
            found[-1:] = [] if len(found) > 1 else [(found[0][0] / 2, found[0][1])]
        found.append((math.inf if size == ">" else 2 * int(size) * MIB, int(count)))
    return tuple(found)


def cublas_workspace_bytes(card: Card, environ: Mapping[str, str]) -> int:
    if given := re.findall(r":([0-9]+):([0-9]+)", environ.get("CUBLAS_WORKSPACE_CONFIG", "")):
        return sum(int(kib) * 1024 * int(count) for kib, count in given)
    return 32 * MIB if card.capability[0] >= 9 else (4096 * 2 + 16 * 8) * 1024
