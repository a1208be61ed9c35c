"""Judging one saved report against another. The result is a report too."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from pytest_gpubudget.diagnose import time
from pytest_gpubudget.errors import RunError
from pytest_gpubudget.gate.common import NoReruns, Trial
from pytest_gpubudget.gate.explaining import explain
from pytest_gpubudget.model import Check, Measurement
from pytest_gpubudget.report import document, saved
from pytest_gpubudget.report.summary import Json, ran_to_its_end
from pytest_gpubudget.verdict import saved as saved_time
from pytest_gpubudget.verdict.against import Against

_NO_RERUNS = NoReruns(lambda: RunError("a saved report cannot be run again"))


def compare(old: Json, new: Json, name: str, failing: set[str]) -> dict[str, Any]:
    """`name` is what messages call the old report, and `failing` the verdicts that fail a test."""
    before = {test["nodeid"]: test for test in old["tests"] if ran_to_its_end(test)}
    tests = []
    for test in new["tests"]:
        if ran_to_its_end(test):
            checks = _checks(test, before.get(test["nodeid"]), new, old, name)
            has_failed = any(check.verdict in failing for check in checks)
            outcome = (
                "passed"
                if not has_failed
                else "xfailed"
                if test["outcome"] == "xfailed"
                else "failed"
            )
            test = test | {"checks": list(map(asdict, checks)), "outcome": outcome, "reason": None}
        tests.append(test)
    environment = new["environment"] and new["environment"] | {"against": None}
    own = {"mode": "compare", "environment": environment, "tests": tests}
    return {**new, **own, "summary": document.summarise(tests)}


def gone(old: Json, new: Json) -> Iterator[str]:
    present = {test["nodeid"] for test in new["tests"]}
    return (test["nodeid"] for test in old["tests"] if test["nodeid"] not in present)


def memory_kind(measurement: Measurement, environment: Json) -> str:
    """Peaks are comparable if this is equal."""
    memory = measurement.memory
    kind = "CPU tensor bytes" if memory.source == "cpu" else f"measured on {environment['gpu']}"
    kind = f"predicted for {memory.prediction.gpu}" if memory.prediction else kind
    return kind + (f", {environment['ranks']} ranks" if environment["ranks"] > 1 else "")


def _checks(test: Json, earlier: Json | None, new: Json, old: Json, name: str) -> list[Check]:
    now, then = new["environment"], old["environment"]
    measurements = list(map(saved.measurement_of, test["measurements"]))
    before = (
        {m["name"]: saved.measurement_of(m) for m in earlier["measurements"]} if earlier else {}
    )
    trial = Trial(measurements, saved.settings_of(test), _NO_RERUNS, Against(now["torch"], name))
    trial.old_profile = lambda of: time.baseline_of(p) if (p := before[of].profile) else None
    judgement = trial.judgement
    judgement.checks = []  # Budgets do not depend on the other report, and stand as they were.
    for each in measurements:
        if (other := before.get(each.name)) is None:
            judgement.add(Check("memory", "no-baseline", f"It is not in {name}", each.name))
            trial.check_leak(each, None)
            continue
        if (kind := memory_kind(other, then)) != memory_kind(each, now):
            message = f"Peaks in {name} are not comparable: they are {kind}"
            judgement.add(Check("memory", "no-baseline", message, each.name))
            trial.check_leak(each, None)
        else:
            trial.compare_with(each, other, then["torch"])
        if trial.slowdown is None or each.run is None:
            continue
        if then["time_key"] != now["time_key"]:
            message = f"Times in {name} are not comparable: they are from {then['time_key']}"
            judgement.add(Check("time", "no-baseline", message, each.name))
        else:
            baseline = saved_time.as_baseline(other, then["torch"])
            judgement.add(saved_time.check(each, baseline, trial.slowdown, trial.against))
    explain(trial)
    return [*(c for c in saved.checks_of(test) if c.kind == "budget"), *judgement.checks]
