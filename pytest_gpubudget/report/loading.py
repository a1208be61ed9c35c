"""Reading a saved JSON report. Keys that it lacks are filled in, as docs/reports.md says."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pytest_gpubudget.diagnose import steps, time
from pytest_gpubudget.diagnose.advice import Advice
from pytest_gpubudget.model.checks import Check, Finding, Kind, Verdict
from pytest_gpubudget.model.details import Variant
from pytest_gpubudget.model.errors import ReportError
from pytest_gpubudget.model.measurement import COUNTERS, Measurement, Metric, Prediction, Source
from pytest_gpubudget.model.settings import Settings
from pytest_gpubudget.report import document
from pytest_gpubudget.report.figures import Json
from pytest_gpubudget.system import jsonfile

LIMITS = jsonfile.Limits(mib=256, depth=32)


@dataclass(frozen=True)
class _Environment:
    source: Source = "cpu"
    device: str = "unknown"
    cpu: str = "an unknown processor"
    torch: str = "unknown"
    gpu: str | None = None
    gpu_memory_bytes: int | None = None
    host_memory_bytes: int | None = None
    time_key: str | None = None
    against: str | None = None
    ranks: int = 1


@dataclass(frozen=True)
class _Comparison:
    baseline: str
    variants: list[Variant]
    fastest: str | None = None
    leanest: str | None = None
    most_stable: str | None = None


@dataclass(frozen=True)
class _Findings:
    statistics: steps.Statistics | None = None
    pattern: steps.Pattern | None = None
    advice: Advice | None = None
    bottlenecks: list[time.Bottleneck] = field(default_factory=list)
    utilisation: dict[str, float | None] = field(default_factory=dict)
    step_ms: float | None = None
    gpu_step_ms: float | None = None
    items_per_s: float | None = None


@dataclass(frozen=True)
class _Check:
    kind: Kind
    verdict: Verdict
    message: str
    reason: str | None = None
    measurement: str | None = None
    value: float | None = None
    reference: float | None = None
    change: float | None = None
    interval: tuple[float, float] | None = None
    p: float | None = None
    detectable: float | None = None
    line: str | None = None
    is_noise: bool = False


@dataclass(frozen=True)
class _Test:
    nodeid: str
    outcome: str = "passed"
    reason: str | None = None
    metric: Metric | None = None
    budget_bytes: int | None = None
    training_time_s: float | None = None
    measurements: list[dict[str, Any]] = field(default_factory=list)
    checks: list[_Check] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    comparisons: list[_Comparison] = field(default_factory=list)
    is_detailed: bool = False
    skipped_for_gpu: bool = False
    extra_info: Any = field(default_factory=dict)
    settings: Settings | None = None
    location: tuple[str, int] | None = None


@dataclass(frozen=True)
class _Report:
    tests: list[dict[str, Any]]
    date: str | None = None
    commit: str | None = None
    mode: Literal["check", "update", "against", "compare", "off"] = "check"
    environment: dict[str, Any] = field(default_factory=dict)


def load(path: Path) -> dict[str, Any]:
    try:
        return _report(jsonfile.parse(jsonfile.read(path, LIMITS), LIMITS))
    except OSError as error:
        raise ReportError(f"Cannot read the report {path}: {error.strerror}") from None
    except ValueError as error:
        raise ReportError(f"Cannot use the report {path}: {error}") from None


def _report(saved: Any) -> dict[str, Any]:
    jsonfile.check_version(saved, document.SCHEMA)
    report = jsonfile.typed(saved, _Report, "the file")
    if report.date is not None:
        saved["date"] = datetime.fromisoformat(report.date.replace("Z", "+00:00")).isoformat()
    environment = asdict(jsonfile.typed(report.environment, _Environment, "environment"))
    tests = [_test(test, environment) for test in report.tests]
    measurements = [measurement for test in tests for measurement in test["measurements"]]
    if measurements and "source" not in report.environment:
        environment["source"] = measurements[0]["memory"]["source"]
    filled = _filled(report.environment, environment) if measurements or report.environment else {}
    own = {"environment": filled, "summary": document.summarise(tests), "tests": tests}
    return {"date": None, "commit": None, "mode": report.mode, **saved, **own}


def _test(saved: dict[str, Any], environment: Json) -> dict[str, Any]:
    test = jsonfile.typed(saved, _Test, f"the test {jsonfile.shown(saved.get('nodeid'))}")
    filled: dict[str, Any] = _filled(saved, asdict(replace(test, measurements=[], extra_info={})))
    filled["measurements"] = [_measurement(m, environment, test.nodeid) for m in test.measurements]
    if test.measurements:
        filled["metric"] = test.metric or "allocated"
        filled["training_time_s"] = test.training_time_s or 0.0
    return filled


def _measurement(saved: dict[str, Any], environment: Json, nodeid: str) -> dict[str, Any]:
    where = f"a measurement of {jsonfile.shown(nodeid)}"
    found = measurement_of(saved, where)
    jsonfile.typed(saved, _Findings, where)
    if found.memory.source == "predicted" and found.memory.prediction is None:
        card = Prediction(environment["gpu"] or "a GPU", environment["gpu_memory_bytes"] or 0, 0)
        saved = saved | {"memory": saved["memory"] | {"prediction": asdict(card)}}
    try:
        derived = document.describe(found, environment, is_detailed=True)
    except (ArithmeticError, LookupError, ValueError):
        raise ValueError(f"{where} has figures that do not fit together") from None
    own = {key: derived[key] for key in ("convergence", "slowest_section")}
    own["memory"] = saved["memory"] | {"efficiency": derived["memory"]["efficiency"]}
    own["step_ms"] = saved.get("step_ms") or derived["step_ms"]
    filled: dict[str, Any] = _filled(saved | own, derived)
    return filled | {"advice": filled["advice"] or derived["advice"]}


def measurement_of(saved: Json, where: str = "a measurement") -> Measurement:
    """Raises ValueError for a figure of the wrong type, or an impossible one."""
    losses = jsonfile.typed(
        saved.get("losses", []), list[float | Literal["nan", "inf", "-inf"]], where
    )
    found = jsonfile.typed(
        {**saved, "losses": [float(loss) for loss in losses]}, Measurement, where
    )
    if any("python" not in run.reference_s for run in (found.run, *found.fresh_runs) if run):
        raise ValueError(f"{where} has a run without its reference step")
    if found.work is not None and found.work.counts.keys() != set(COUNTERS):
        raise ValueError(f"{where} should have the counters {', '.join(COUNTERS)}")
    return found


def settings_of(test: Json) -> Settings:
    least = {"budget_bytes": test["budget_bytes"], "metric": test["metric"], "rerun": True}
    return jsonfile.typed(test["settings"] or least, Settings, "settings")


def check_of(saved: Json) -> Check:
    """Enough of a saved check to tell whether it fails."""
    finding = Finding("text", text=saved["message"])
    return Check(saved["kind"], saved["verdict"], finding, is_noise=saved["is_noise"])


def _filled(saved: Any, defaults: Any) -> Any:
    if isinstance(saved, Mapping) and isinstance(defaults, Mapping):
        missing = {key: each for key, each in defaults.items() if key not in saved}
        return {key: _filled(each, defaults.get(key)) for key, each in saved.items()} | missing
    if (
        isinstance(saved, list)
        and isinstance(defaults, list | tuple)
        and len(saved) == len(defaults)
    ):
        return list(map(_filled, saved, defaults))
    return saved
