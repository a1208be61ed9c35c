"""Judging a test of one saved report against the same test in another."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pytest_gpubudget.diagnose import time
from pytest_gpubudget.gate.rules import few_runs
from pytest_gpubudget.gate.trial import Trial
from pytest_gpubudget.model.checks import Check, Finding
from pytest_gpubudget.model.measurement import Measured, Measurement


@dataclass(frozen=True)
class EarlierReport:
    """A test's measurements there, with that report's environment and the later one's."""

    before: Measured
    then: Mapping[str, Any]
    now: Mapping[str, Any]

    def check(self, trial: Trial) -> None:
        judgement, before, then = trial.judgement, self.before, self.then
        trial.old_profile = lambda of: time.baseline_of(p) if (p := before[of].profile) else None
        for each in judgement.measurements:
            other = before.get(each.name)
            if other is None or each.is_another_case_than(other.numbered):
                finding = Finding("other_case" if other else "not_in_report")
                judgement.add(Check("memory", "no-baseline", finding, each.name))
                trial.check_leak(each)
                continue
            if (kind := memory_kind(other, then)) != memory_kind(each, self.now):
                finding = Finding("unlike_peaks", kind=kind)
                judgement.add(Check("memory", "no-baseline", finding, each.name))
                trial.check_leak(each)
            else:
                trial.compare_with(each, other, then["torch"])
            if trial.slowdown is None or each.run is None:
                continue
            if then["time_key"] != self.now["time_key"]:
                finding = Finding("unlike_times", key=then["time_key"])
                judgement.add(Check("time", "no-baseline", finding, each.name))
            elif each.in_turns and other.run and not other.run.own_threads:
                judgement.not_checked.append(Finding("other_timed_steps"))
            else:
                baseline = few_runs.as_baseline(other, then["torch"])
                judgement.add(few_runs.check(each, baseline, trial.slowdown, trial.against))


def memory_kind(measurement: Measurement, environment: Mapping[str, Any]) -> str:
    """The name of the series that a peak belongs to. Peaks of one series are comparable."""
    memory = measurement.memory
    kind = "CPU tensor bytes" if memory.source == "cpu" else f"measured on {environment['gpu']}"
    kind = f"predicted for {memory.prediction.gpu}" if memory.prediction else kind
    return kind + (f", {environment['ranks']} ranks" if environment["ranks"] > 1 else "")
