"""The JSON report, from which every other output is rendered. docs/reports.md lists its keys."""

import json
import math
import numbers
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from msgspec import to_builtins

from pytest_gpubudget.diagnose import advice, steps, time
from pytest_gpubudget.gate.trial import Judgement
from pytest_gpubudget.model.checks import Against, Check
from pytest_gpubudget.model.comparison import Comparison
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.model.settings import Settings
from pytest_gpubudget.report.sentences import message, sentence

SCHEMA = 1

_MAX_DEPTH = 8
#: Of the plugin's own figures, which a rank's trace and series make deeper.
_OWN_DEPTH = -8
_BASIC_TENSORS = 10
_MAX_ARRAY = 100


def build_record(
    judgement: Judgement,
    settings: Settings,
    environment: Mapping[str, Any],
    extra_info: object,
    comparisons: Sequence[Comparison],
    is_detailed: bool,
) -> dict[str, Any]:
    """All that is known of one test, as plain builtins."""
    measurements, against = judgement.measurements, judgement.against
    record: dict[str, Any] = _plain(
        {
            "metric": settings.metric,
            "budget_bytes": settings.budget_bytes,
            "settings": _fields(replace(settings, gpu=None)),
            "training_time_s": sum(measurement.total_s for measurement in measurements),
            "measurements": [describe(m, environment, is_detailed) for m in measurements],
            "checks": [worded(check, against) for check in judgement.checks],
            "not_checked": [sentence(each, against) for each in judgement.not_checked],
            "warnings": [sentence(each, against) for each in judgement.warnings],
            "comparisons": [_comparison(comparison) for comparison in comparisons],
            "is_detailed": is_detailed,
            "environment": environment,
            "baselines": to_builtins(judgement.baselines),
        },
        _OWN_DEPTH,
    )
    return record | {"extra_info": _plain(extra_info)}


def worded(check: Check, against: Against) -> dict[str, Any]:
    own = {"message": message(check, against), "reason": check.finding.reason, "line": check.line}
    return {k: v for k, v in vars(check).items() if k not in ("finding", "notes")} | own


def describe(
    measurement: Measurement, environment: Mapping[str, Any], is_detailed: bool
) -> dict[str, Any]:
    run, memory, profile = measurement.run, measurement.memory, measurement.profile
    figures: dict[str, Any] = _fields(replace(measurement, steps=(), times_s=(), losses=()))
    del figures["steps"]
    figures["memory"]["efficiency"] = memory.efficiency
    if not is_detailed and profile is not None:
        figures["profile"] |= {"layers": [], "lines": []}
    if not is_detailed and (composition := figures["composition"]):
        composition["tensors"] = [
            t | {"stack": []} for t in composition["tensors"][:_BASIC_TENSORS]
        ]
    findings = {
        "statistics": steps.statistics_of(measurement),
        "convergence": steps.convergence_of(measurement.losses),
        "pattern": steps.pattern_of(measurement),
        "advice": advice.of(measurement),
    }
    slow = time.bottlenecks(profile) if is_detailed and profile else []
    peak = memory.peak_reserved_bytes or memory.peak_allocated_bytes
    capacity = environment["gpu_memory_bytes"] or environment["host_memory_bytes"]
    return figures | {
        **{name: found and _fields(found) for name, found in findings.items()},
        "times_s": measurement.times_s,
        "losses": measurement.losses,
        "step_ms": run.step_s * 1e3 if run else None,
        "step_includes_tracking": run.overhead_s > 0 if run else None,
        "gpu_step_ms": measurement.gpu_step_ms,
        "items_per_s": measurement.items_per_s,
        "slowest_section": measurement.slowest_section,
        "bottlenecks": [_fields(bottleneck) for bottleneck in slow],
        "utilisation": {
            "cpu": measurement.host.cpu_percent,
            "gpu": measurement.gpu.utilization_percent if measurement.gpu else None,
            "memory": 100 * peak / capacity if peak and capacity else None,
            "io_wait": measurement.host.io_wait_percent,
        },
    }


def _comparison(comparison: Comparison) -> dict[str, Any]:
    names = ("baseline", "fastest", "leanest", "most_stable")
    variants = [_fields(variant) for variant in comparison.variants.values()]
    return {name: getattr(comparison, name) for name in names} | {"variants": variants}


def build(
    tests: Iterable[tuple[str, str, str | None, dict[str, Any]]],
    mode: str,
    commit: str | None = None,
) -> dict[str, Any]:
    """From each test's node id, outcome, reason and record; a record may be empty."""
    environment: dict[str, Any] = {}
    entries = []
    for nodeid, outcome, reason, record in tests:
        environment = environment or record.get("environment", {})
        entry: dict[str, Any] = {"nodeid": nodeid, "outcome": outcome, "reason": reason}
        entry |= dict.fromkeys(
            ("metric", "budget_bytes", "training_time_s", "settings", "location")
        )
        entry |= {"measurements": [], "checks": [], "not_checked": [], "warnings": []}
        entry |= {"comparisons": [], "is_detailed": False}
        entry |= {"extra_info": {}, "skipped_for_gpu": False} | record
        entries.append({k: v for k, v in entry.items() if k not in ("environment", "baselines")})
    return {
        "schema": SCHEMA,
        "date": now(),
        "commit": commit,
        "mode": mode,
        "environment": environment,
        "summary": summarise(entries),
        "tests": entries,
    }


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def summarise(tests: list[dict[str, Any]]) -> dict[str, Any]:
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


def _fields(value: Any) -> Any:
    """As dataclasses.asdict, without its deep copy of each number, which every test pays for."""
    if names := getattr(value, "__dataclass_fields__", None):
        return {name: _fields(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {key: _fields(item) for key, item in value.items()}
    return tuple(map(_fields, value)) if isinstance(value, list | tuple) else value


def _plain(value: Any, depth: int = 0) -> Any:
    """Anything at all, as strict JSON: what has no such form becomes its text."""
    kind = type(value)  # The usual ones first, as the abstract classes are slow to ask.
    if value is None or kind in (bool, int) or (kind is float and math.isfinite(value)):
        return value
    if kind is str and value.isascii() and depth < _MAX_DEPTH:
        return value
    if kind not in (dict, list, tuple) and isinstance(value, numbers.Integral):
        return int(value)
    if kind not in (dict, list, tuple) and isinstance(value, numbers.Real):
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
