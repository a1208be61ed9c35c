"""Step time against its stored baseline. docs/timing.md explains the rule and its constants."""

import statistics
from functools import partial

from pytest_gpubudget.gate.rules.evidence import (
    LOOKS,
    RUNS,
    Evidence,
    TimedRuns,
    clock_of,
    hindrance,
    most_of,
    raw_step_s,
)
from pytest_gpubudget.model.baseline import TimeBaseline
from pytest_gpubudget.model.checks import Against, Check, Finding
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.stats import pace, ttest


def needs_run(
    samples: TimedRuns, slowdown: float, baseline: TimeBaseline, against: Against
) -> bool:
    return Evidence(samples, baseline, against).needs_run(slowdown)


def check(samples: TimedRuns, slowdown: float, baseline: TimeBaseline, against: Against) -> Check:
    result = partial(Check, "time", measurement=samples.name, value=samples.step_s)
    if any(run.was_traced for run in samples.runs):
        return result("inconclusive", Finding("only_traced", why=samples.error))
    evidence = Evidence(samples, baseline, against)
    if samples.is_first_unlike and not (samples.fresh or evidence.is_beyond_noise(slowdown)):
        return result("inconclusive", Finding("time_uncompared", why=samples.error))
    is_slower = evidence.is_slower(slowdown)
    seen = evidence.test(evidence.likely if is_slower else evidence.most)
    figures, detectable = evidence.figures(), evidence.detectable(slowdown)
    result = partial(
        result,
        reference=raw_step_s(baseline),
        change=seen.change,
        interval=seen.interval,
        p=seen.p if len(samples.runs) > 1 else None,
        detectable=detectable,
    )
    slower, floor = Finding("slower", figures=figures), Finding("slowdown_fails", floor=slowdown)
    if is_slower:
        return result("fail", slower, notes=(floor,))
    if evidence.needs_run(slowdown) and evidence.is_beyond_noise(slowdown):
        return result("fail", slower, notes=(floor, Finding("beyond_noise", why=samples.error)))
    if evidence.needs_run(slowdown):
        return result("inconclusive", Finding("unconfirmed", figures=figures, why=samples.error))
    if seen.interval[1] <= -slowdown and not baseline.disturbed:
        return result("improved", Finding("time_improved", figures=figures))
    if seen.change >= slowdown or detectable > THRESHOLDS.blind * slowdown or baseline.disturbed:
        finding = Finding("hidden", figures=figures, noise=evidence.noise(), least=detectable)
        return result("inconclusive", finding, is_noise=True)
    return result("pass", Finding("same_time", figures=figures))


def update_needs_run(samples: TimedRuns) -> bool:
    clear = len(samples.clear)
    # Further runs replace disturbed ones, unless the machine is busy all the time.
    return len(samples.fresh) < RUNS or (0 < clear < RUNS and len(samples.fresh) < LOOKS[-1])


def update(
    samples: TimedRuns, slowdown: float, old: TimeBaseline | None, against: Against
) -> tuple[TimeBaseline | None, Check]:
    """The baseline to store, which is `old` unless the time really changed."""
    result = partial(Check, "time", measurement=samples.name, value=samples.step_s)
    if len(samples.fresh) < RUNS:
        return old, result("inconclusive", Finding("time_unrecorded", why=samples.error))
    new = baseline_of(samples, against.torch)
    after = Finding("recorded", spread=ttest.spread(new.runs_ms), is_narrowed=new.is_narrowed)
    found = partial(Finding, after=after, noise=hindrance(samples.runs))
    if old is None and new.disturbed:
        return new, result("inconclusive", found("time_disturbed"), is_noise=True)
    if old is None:
        return new, result("pass", found("time_new"))
    if (old.block, old.manner) != (new.block, new.manner) and not new.disturbed:
        reason = "now_in_blocks" if old.block != new.block else "now_otherwise"
        return new, result("pass", found(reason, before=raw_step_s(old)))
    evidence = Evidence(samples, old, against)
    seen = evidence.test(evidence.most)
    result = partial(result, reference=raw_step_s(old), change=seen.change)
    if new.disturbed and not old.disturbed and not evidence.is_slower(slowdown):
        return old, result("inconclusive", found("time_stays"), is_noise=True)
    moved = abs(seen.change) >= slowdown / 2 and not 0.005 < seen.p < 0.995
    steadier = ttest.spread(old.runs_ms) > max(slowdown, 2 * ttest.spread(new.runs_ms))
    is_outdated = old.reference_version != new.reference_version
    if moved or steadier or is_outdated or (old.disturbed and not new.disturbed):
        return new, result("pass", found("time_moved"))
    return old, result("pass", found("time_kept"))


def baseline_of(samples: TimedRuns, torch: str) -> TimeBaseline:
    runs = samples.runs
    reference_s = {
        part: ttest.centre(times)
        for part in pace.PARTS
        if len(times := [r.reference_s[part] for r in runs if part in r.reference_s]) * 2
        > len(runs)
    }
    busy_s = statistics.fmean(run.cost_s * (run.busy or 0) for run in runs)
    weights = pace.weights_for(samples.work, busy_s, reference_s)
    return TimeBaseline(
        runs_ms=tuple(
            _ms(most_of(r, pace.pace(r.reference_s, reference_s, weights))) for r in runs
        ),
        raw_ms=tuple(_ms(run.step_s) for run in runs),
        reference_ms={part: _ms(time_s) for part, time_s in reference_s.items()},
        weights=weights,
        threads=runs[0].threads,
        torch=torch,
        disturbed=not all(run.is_clear for run in runs),
        reference_version=pace.REFERENCE_VERSION,
        busy=round(statistics.fmean(run.busy or 0.0 for run in runs), 2),
        block=runs[0].block if runs[0].block > 1 else None,
        clock_mhz=clock_of(runs),
        own_threads=runs[0].own_threads,
        speedup=samples.speedup and round(samples.speedup, 2),
    )


def _ms(seconds: float) -> float:
    return float(f"{seconds * 1e3:.4g}")
