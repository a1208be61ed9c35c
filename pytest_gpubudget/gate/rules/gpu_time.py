"""The predicted GPU time against its baseline and its ceiling. It is exact, so one run decides."""

from collections.abc import Sequence
from functools import partial

from pytest_gpubudget.diagnose import gpu_time as causes
from pytest_gpubudget.model.baseline import GpuTimeBaseline
from pytest_gpubudget.model.checks import Against, Check, Finding, Verdict, verdict_of_change
from pytest_gpubudget.model.gpu_time import GpuTime, Spread
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.model.units import Margin


def check(name: str, now: GpuTime, floor: float, old: GpuTimeBaseline, against: Against) -> Check:
    """The card's work is judged beside the step, as a small model's step is bound by the host."""
    steps = min(now.steps, old.steps)
    of_step = _verdict(old.step_s, now.step_s, Margin(floor), steps)
    of_work = _verdict(old.busy_s, now.busy_s, Margin(floor), steps)
    result = partial(_check, name, now, old)
    figures = Finding(
        "gpu_times",
        gpu=now.gpu,
        busy_then=old.busy_s.median,
        busy_now=now.busy_s.median,
        busy_change=now.busy_s.median / old.busy_s.median - 1 if old.busy_s.median else None,
    )
    if "fail" not in (of_step, of_work):
        if "improved" in (of_step, of_work):
            return result("improved", Finding("gpu_faster", figures=figures))
        return result("pass", Finding("same_gpu_time", figures=figures))
    finding = Finding("gpu_slower" if of_step != "improved" else "gpu_busier", figures=figures)
    idler_s = now.step_s.median - old.step_s.median - (now.busy_s.median - old.busy_s.median)
    is_idler = of_step == "fail" and idler_s > now.busy_s.median - old.busy_s.median
    notes = tuple(causes.of(now, old, of_the_step=is_idler or of_work != "fail"))
    if against.is_other_torch(old.torch):
        finding = Finding("other_torch", then=old.torch, now=against.torch, work=finding)
        return result("inconclusive", finding, notes=notes)
    return result("fail", finding, notes=(*notes, Finding("slowdown_fails", floor=floor)))


def _verdict(old: Spread, new: Spread, margin: Margin, steps: int) -> Verdict:
    """Steps may differ, as batches do. A usual one has to pass all of before, or all to move."""
    ends = {verdict_of_change(then, now, margin) for then, now in zip(old, new, strict=True)}
    is_many = steps >= THRESHOLDS.many_steps
    if is_many and len(ends) == 1:
        return ends.pop()
    if verdict_of_change(old.high, new.median if is_many else new.low, margin) == "fail":
        return "fail"
    return "improved" if verdict_of_change(old.low, new.high, margin) == "improved" else "pass"


def _check(
    name: str,
    now: GpuTime,
    old: GpuTimeBaseline | None,
    verdict: Verdict,
    finding: Finding,
    notes: tuple[Finding, ...] = (),
) -> Check:
    value, reference = now.step_s.median, old.step_s.median if old else None
    change = value / reference - 1 if reference else None
    interval = None if change is None else (change, change)
    return Check(
        "gpu_time", verdict, finding, name, value, reference, change, interval, notes=notes
    )


def baseline_of(now: GpuTime, torch: str) -> GpuTimeBaseline:
    step_ms, busy_ms = _in_ms(now.step_s), _in_ms(now.busy_s)
    return GpuTimeBaseline(now.model, torch, now.steps, step_ms, busy_ms, **causes.stored(now))


def _in_ms(spread: Spread) -> tuple[float, ...]:
    ends: Sequence[float] = spread if spread.low != spread.high else spread[:1]
    return tuple(round(seconds * 1e3, 6) for seconds in ends)


def update(
    name: str, now: GpuTime, old: GpuTimeBaseline | None, torch: str
) -> tuple[GpuTimeBaseline, Check]:
    """The baseline to store, which is `old` unless a figure really changed."""
    new, margin = baseline_of(now, torch), Margin(THRESHOLDS.unchanged)
    result = partial(_check, name, now, old, "pass")
    if old is None:
        return new, result(Finding("gpu_time_new", gpu=now.gpu))
    pairs = zip((*old.step_s, *old.busy_s), (*now.step_s, *now.busy_s), strict=True)
    if any(verdict_of_change(then, seconds, margin) != "pass" for then, seconds in pairs):
        return new, result(Finding("gpu_time_moved", gpu=now.gpu))
    is_same = (old.model, old.torch) == (new.model, new.torch)
    return old if is_same else new, result(Finding("gpu_time_kept", gpu=now.gpu))


def check_ceiling(name: str, now: GpuTime, ceiling_s: float) -> Check | None:
    """None if the ceiling lies within the range of the prediction."""
    result = partial(
        Check, "budget", measurement=name, value=now.step_s.median, reference=ceiling_s
    )
    facts = {"gpu": now.gpu, "least": now.least_s, "most": now.most_s}
    if now.least_s is not None and now.least_s > ceiling_s:
        notes = tuple(causes.of(now, None, of_the_step=True))
        return result("fail", Finding("over_gpu_ceiling", **facts), notes=notes)
    if now.most_s is not None and now.most_s <= ceiling_s:
        return result("pass", Finding("in_gpu_ceiling", **facts))
    return None
