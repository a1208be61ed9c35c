"""Step time in one saved report against another, where no more runs can be had."""

from __future__ import annotations

from functools import partial

from pytest_gpubudget.model import Check, Measurement, Run, TimeBaseline
from pytest_gpubudget.units import counted, format_change, format_duration
from pytest_gpubudget.verdict import timing
from pytest_gpubudget.verdict.against import Against

#: Too few runs for the t-test fail only from this change; docs/history.md has the noise.
BEYOND_DOUBT = 1.0


def usable_runs(measurement: Measurement) -> list[Run]:
    """Its fresh runs, or else its own, unless something but the step was timed too."""
    run = measurement.run
    is_plain = run is not None and not (run.overhead_s or run.was_traced)
    return list(measurement.fresh_runs) or ([run] if run and is_plain else [])


def as_baseline(measurement: Measurement, torch: str) -> TimeBaseline | None:
    if not (runs := usable_runs(measurement)):
        return None
    return timing.baseline_of(timing.Samples("", runs[0], measurement.work, runs), torch)


def check(new: Measurement, old: TimeBaseline | None, slowdown: float, against: Against) -> Check:
    result, runs = partial(Check, "time", measurement=new.name), usable_runs(new)
    hint = "--gpu-budget-full-runs records enough for a verdict"
    if old is None or not runs or new.run is None:
        cause = "a report has only steps under tracking, coverage or a debugger"
        return result("inconclusive", f"Step time was not compared: {cause}. {hint}")
    if runs[0].block != (old.block or 1):
        cause = "only one of the reports has the GPU's steps timed in blocks"
        return result("inconclusive", f"Step time was not compared: {cause}")
    if runs[0].is_narrowed != old.is_narrowed:
        cause = "only one of the reports has the steps timed on one thread"
        return result("inconclusive", f"Step time was not compared: {cause}. {hint}")
    samples = timing.Samples(
        new.name, new.run, new.work, error=f"the report has no more runs; {hint}"
    )
    if len(old.runs_ms) > 1:  # The runs in the order in which the gate would have taken them.
        for run in new.fresh_runs:
            if timing.needs_run(samples, slowdown, old, against):
                samples.fresh.append(run)
        if not timing.needs_run(samples, slowdown, old, against):
            return timing.check(samples, slowdown, old, against)

    samples.fresh = runs
    least, most = timing.change_bounds(samples, old, against)
    old_s = timing.raw_step_s(old)
    result = partial(result, value=samples.step_s, reference=old_s, change=most)
    figures = (
        f"{format_change(most)} at the same pace ({counted(len(runs), 'run')} against "
        f"{len(old.runs_ms)}); raw median step {format_duration(old_s)} → "
        f"{format_duration(samples.step_s)}"
    )
    if least >= max(BEYOND_DOUBT, 2 * slowdown):
        return result("fail", timing.slower_message(figures, slowdown, against))
    if most <= 1 / (1 + BEYOND_DOUBT) - 1 and not old.disturbed:
        return result("improved", f"Faster than {against.name}: step time {figures}")
    if most < slowdown / 2 and not old.disturbed:
        return result("pass", f"Step time matches {against.name}: {figures}")
    return result("inconclusive", f"Step time {figures}. That is too few to tell: {hint}")
