"""Step time of a test that is not run again: it fails only if no noise can explain the change."""

from pytest_gpubudget.model.baseline import TimeBaseline
from pytest_gpubudget.model.checks import Against, Check, Finding
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.stats import pace
from pytest_gpubudget.stats.sampling import MIN_STEPS

#: Over all the steps. One hiccup of the machine can take as long.
_LEAST_EXCESS_S = 0.02
#: An update rewrites a time that has moved by this factor.
_MOVED = 2


def baseline_of(measurement: Measurement, torch: str) -> TimeBaseline | None:
    """None if it has no step that is free of set-up and compiling, or its time says nothing."""
    run, times_s, work = measurement.run, measurement.times_s, measurement.work
    compiled = 2 * (work.recompiles or 0) if work else 0
    if run is None or run.was_traced or len(times_s) < 2 + compiled:
        return None
    step_s = min(times_s) if len(times_s) < MIN_STEPS else min(run.step_s, run.cost_s)
    step_ms = (float(f"{step_s * 1e3:.3g}"),)
    return TimeBaseline(
        runs_ms=step_ms,
        raw_ms=step_ms,
        reference_ms={"python": float(f"{run.reference_s['python'] * 1e3:.3g}")},
        weights={"python": 1.0},
        threads=run.threads,
        torch=torch,
        disturbed=not run.is_clear,
        reference_version=pace.REFERENCE_VERSION,
        coarse=True,
    )


def check(
    measurement: Measurement, slowdown: float, old: TimeBaseline, against: Against
) -> Check | None:
    """Only a failure is a check, as a pass would say little."""
    run, new = measurement.run, baseline_of(measurement, against.torch)
    if run is None or new is None:
        return None
    now_s, then_s = new.raw_ms[0] / 1e3, max(old.raw_ms) / 1e3
    least_s = min(now_s, run.least_s) * run.own_share - (0 if old.coarse else run.overhead_s)
    reference_s = {"python": old.reference_ms["python"] / 1e3}
    least_s /= max(1, pace.pace(run.reference_s, reference_s, new.weights))
    factor = max(THRESHOLDS.coarse, 1 + 2 * slowdown) * (1 if run.is_clear else 2)
    if least_s < factor * then_s or (least_s - then_s) * len(measurement.times_s) < _LEAST_EXCESS_S:
        return None
    ratio, notes = now_s / then_s, (Finding("no_fresh_run_needed"),)
    finding = Finding("far_slower", ratio=ratio, was_tracked=bool(run.overhead_s), torch=old.torch)
    return Check("time", "fail", finding, measurement.name, now_s, then_s, ratio - 1, notes=notes)


def update(
    measurement: Measurement, old: TimeBaseline | None, torch: str
) -> tuple[TimeBaseline | None, Check | None]:
    """The baseline to store. One from fresh runs is worth more, and stays while it is near."""
    run, new = measurement.run, baseline_of(measurement, torch)
    if old is None or new is None or run is None:
        return old or new, None
    now_s, then_s = new.raw_ms[0] / 1e3, max(old.raw_ms) / 1e3
    least_s = now_s - (0 if old.coarse else run.overhead_s)
    has_moved = least_s >= _MOVED * then_s or then_s >= _MOVED * now_s
    if not has_moved or abs(now_s - then_s) * len(measurement.times_s) < _LEAST_EXCESS_S:
        return old, None
    return new, Check("time", "pass", Finding("coarse_moved"), measurement.name, now_s, then_s)
