"""Step time in one saved report against another, where no more runs can be had."""

from functools import partial

from pytest_gpubudget.gate.rules import timing
from pytest_gpubudget.gate.rules.evidence import Evidence, TimedRuns, raw_step_s
from pytest_gpubudget.model.baseline import TimeBaseline
from pytest_gpubudget.model.checks import Against, Check, Finding
from pytest_gpubudget.model.measurement import Measurement, Run
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.stats import ttest


def usable_runs(measurement: Measurement) -> list[Run]:
    """Its fresh runs, or else its own, unless something but the step was timed too."""
    run = measurement.run
    is_plain = run is not None and not (run.overhead_s or run.was_traced)
    return list(measurement.fresh_runs) or ([run] if run and is_plain else [])


def as_baseline(measurement: Measurement, torch: str) -> TimeBaseline | None:
    if not (runs := usable_runs(measurement)):
        return None
    return timing.baseline_of(TimedRuns("", runs[0], measurement.work, runs), torch)


def check(new: Measurement, old: TimeBaseline | None, slowdown: float, against: Against) -> Check:
    result, runs = partial(Check, "time", measurement=new.name), usable_runs(new)
    if old is None or not runs or new.run is None:
        return result("inconclusive", Finding("only_tracked_steps"))
    if runs[0].block != (old.block or 1):
        return result("inconclusive", Finding("other_blocks"))
    if runs[0].is_narrowed != old.is_narrowed:
        return result("inconclusive", Finding("other_threads"))
    samples = TimedRuns(new.name, new.run, new.work, error=Finding("no_more_runs"))
    if len(old.runs_ms) > 1:  # The runs in the order in which the gate would have taken them.
        for run in new.fresh_runs:
            if timing.needs_run(samples, slowdown, old, against):
                samples.fresh.append(run)
        if not timing.needs_run(samples, slowdown, old, against):
            return timing.check(samples, slowdown, old, against)

    samples.fresh = runs
    evidence = Evidence(samples, old, against)
    least, most = (ttest.change(each, evidence.old) for each in (evidence.least, evidence.most))
    result = partial(result, value=samples.step_s, reference=raw_step_s(old), change=most)
    figures = Finding("few_runs", runs=len(runs), old_runs=len(old.runs_ms))
    if least >= max(THRESHOLDS.few_runs - 1, 2 * slowdown):
        notes = (Finding("slowdown_fails", floor=slowdown),)
        return result("fail", Finding("slower", figures=figures), notes=notes)
    if most <= 1 / THRESHOLDS.few_runs - 1 and not old.disturbed:
        return result("improved", Finding("faster", figures=figures))
    if most < slowdown / 2 and not old.disturbed:
        return result("pass", Finding("same_time", figures=figures))
    return result("inconclusive", Finding("too_few_runs", figures=figures))
