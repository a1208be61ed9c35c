"""The JSON report, from which every other output is rendered. docs/reports.md lists its keys."""

from __future__ import annotations

import json
import math
import numbers
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from typing import Any

from pytest_gpubudget.baselines.format import encode_entry
from pytest_gpubudget.gate.common import Judgement
from pytest_gpubudget.model import Measurement
from pytest_gpubudget.settings import Settings

SCHEMA = 1

_MAX_DEPTH = 8
_MAX_ARRAY = 100


def build_record(
    judgement: Judgement,
    settings: Settings,
    environment: Mapping[str, Any],
    extra_info: object,
    warnings: Sequence[str],
) -> dict[str, Any]:
    """All that is known of one test, as plain builtins."""
    measurements = judgement.measurements
    record: dict[str, Any] = _plain(
        {
            "metric": settings.metric,
            "budget_bytes": settings.budget_bytes,
            "training_time_s": sum(measurement.total_s for measurement in measurements),
            "measurements": [_measurement(measurement) for measurement in measurements],
            "checks": [asdict(check) for check in judgement.checks],
            "not_checked": judgement.not_checked,
            "warnings": list(warnings),
            "environment": environment,
            "baselines": {kind: encode_entry(e) for kind, e in judgement.baselines.items()},
        }
    )
    return record | {"extra_info": _plain(extra_info)}


def _measurement(measurement: Measurement) -> dict[str, Any]:
    figures = asdict(measurement)
    del figures["steps"]
    run = measurement.run
    return figures | {
        "step_ms": run.step_s * 1e3 if run else None,
        "step_includes_tracking": run.overhead_s > 0 if run else None,
        "items_per_s": measurement.items_per_s,
    }


def build(
    tests: Iterable[tuple[str, str, str | None, dict[str, Any]]], mode: str
) -> dict[str, Any]:
    """From each test's node id, outcome, reason and record; a record may be empty."""
    environment: dict[str, Any] = {}
    entries = []
    for nodeid, outcome, reason, record in tests:
        environment = environment or record.get("environment", {})
        entry: dict[str, Any] = {"nodeid": nodeid, "outcome": outcome, "reason": reason}
        entry |= dict.fromkeys(("metric", "budget_bytes", "training_time_s"))
        entry |= {"measurements": [], "checks": [], "not_checked": [], "warnings": []}
        entry |= {"extra_info": {}, "skipped_for_gpu": False} | record
        entries.append({k: v for k, v in entry.items() if k not in ("environment", "baselines")})
    return {
        "schema": SCHEMA,
        "date": now(),
        "mode": mode,
        "environment": environment,
        "summary": _summary(entries),
        "tests": entries,
    }


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def _summary(tests: list[dict[str, Any]]) -> dict[str, Any]:
    peaks = [
        max(figures)
        for test in tests
        if (figures := [p for m in test["measurements"] if (p := peak_of(test, m)[0])])
    ]
    return {
        "tests": len(tests),
        "measured": len(peaks),
        "skipped_for_gpu": sum(test["skipped_for_gpu"] for test in tests),
        "outcomes": dict(Counter(test["outcome"] for test in tests)),
        "verdicts": dict(Counter(check["verdict"] for test in tests for check in test["checks"])),
        "largest_peak_bytes": max(peaks, default=None),
        "total_peak_bytes": sum(peaks) or None,
    }


def peak_of(test: Mapping[str, Any], measurement: Mapping[str, Any]) -> tuple[int | None, str]:
    """The peak and its metric: the test's own where the device gives it, else allocated."""
    if (peak := measurement["memory"][f"peak_{test['metric']}_bytes"]) is not None:
        return peak, test["metric"]
    return measurement["memory"]["peak_allocated_bytes"], "allocated"


def render(document: Mapping[str, Any]) -> str:
    return json.dumps(document, indent=2, allow_nan=False) + "\n"


def _plain(value: Any, depth: int = 0) -> Any:
    """Anything at all, as strict JSON: what has no such form becomes its text."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(float(value))
    if depth >= _MAX_DEPTH:
        return "..."
    if isinstance(value, Mapping):
        return {_text(key): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    try:
        if hasattr(value, "tolist") and math.prod(value.shape) <= _MAX_ARRAY:
            return _plain(value.tolist(), depth + 1)
    except Exception:  # Not a tensor or an array after all, or one without data.
        pass
    return _text(value)


def _text(value: object) -> str:
    try:
        return str(value).encode(errors="backslashreplace").decode()
    except Exception:
        return f"<{type(value).__name__}>"
