"""Step time of a test that is not run again: it fails only if no noise can explain the change."""

from __future__ import annotations

from functools import partial

from pytest_gpubudget import pace
from pytest_gpubudget.model import Check, Measurement, TimeBaseline
from pytest_gpubudget.sampling import MIN_STEPS
from pytest_gpubudget.units import format_duration
from pytest_gpubudget.verdict.against import Against

#: A shared host's own speed changes twofold.
FACTOR = 3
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
    factor = max(FACTOR, 1 + 2 * slowdown) * (1 if run.is_clear else 2)
    if least_s < factor * then_s or (least_s - then_s) * len(measurement.times_s) < _LEAST_EXCESS_S:
        return None
    message = (
        f"Slower than {against.name}: step time {format_duration(then_s)} → "
        f"{format_duration(now_s)}, ×{now_s / then_s:.1f}"
        f"{', tracking included' if run.overhead_s else ''}{against.version_note(old.torch)}\n"
        f"No noise explains that, so it fails without a fresh run.{against.to_accept}"
    )
    change = now_s / then_s - 1
    return Check("time", "fail", message, measurement.name, now_s, then_s, change)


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
    result = partial(Check, "time", "pass", measurement=measurement.name)
    message = f"step time {format_duration(then_s)} → {format_duration(now_s)}"
    return new, result(message=message, value=now_s, reference=then_s)
