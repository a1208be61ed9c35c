"""The predicted GPU time against its baseline and its ceiling. It is exact, so one run decides."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pytest_gpubudget.diagnose import gpu_time as causes
from pytest_gpubudget.gate.rules import stages, steps
from pytest_gpubudget.model.baseline import GpuTimeBaseline
from pytest_gpubudget.model.checks import Against, Check, Finding, Verdict, verdict_of_change
from pytest_gpubudget.model.gpu_time import BLOCKING, GRAPHS, GpuTime, Spread
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.model.units import Margin


def check(
    name: str, now: GpuTime, floor: float, old: GpuTimeBaseline, against: Against, moved: float = 0
) -> Check:
    """Of the steps; if those do not fail, of what precedes and follows them.

    `moved` is the share of growth that is work which the host used to do.
    """
    found = _check_steps(name, now, floor, old, against, moved)
    if found.verdict == "fail" or against.is_other_torch(old.torch):
        return found
    if not (slower := stages.slower(now, old.stages, floor)):
        return found
    notes = (*slower[1:], Finding("stage_fails", factor=THRESHOLDS.stages))
    return replace(found, verdict="fail", finding=slower[0], notes=notes, is_noise=False)


def _check_steps(
    name: str, now: GpuTime, floor: float, old: GpuTimeBaseline, against: Against, moved: float
) -> Check:
    """The card's work is judged beside the step, as a small model's step is bound by the host."""
    step, work = _changes(now, old, Margin(floor))
    result = partial(_check, name, step.now, step.then)
    figures = Finding(
        "gpu_times",
        gpu=now.gpu,
        is_mean=step.is_mean,
        busy_then=work.then,
        busy_now=work.now,
        busy_change=work.now / work.then - 1 if work.then else None,
    )
    verdicts = step.verdict, work.verdict
    if "fail" not in verdicts and "inconclusive" not in verdicts:
        if "improved" in verdicts:
            return result("improved", Finding("gpu_faster", figures=figures), causes.doubts(now))
        return result("pass", Finding("same_gpu_time", figures=figures))
    if moved and all(each.now < each.then * (1 + floor + moved) for each in (step, work)):
        return result("pass", Finding("gpu_took_over", figures=figures))
    if step.verdict == "improved" and _has_grown_only_in_passes(now, old, floor):
        regrouped = result("inconclusive", Finding("gpu_regrouped", figures=figures))
        return replace(regrouped, is_noise=True)
    grown = "fail" if "fail" in verdicts else "inconclusive"
    is_idler = step.verdict == grown and step.now - step.then > 2 * (work.now - work.then)
    notes = tuple(causes.of(now, old, of_the_step=is_idler or work.verdict != grown))
    if grown == "inconclusive" and not _is_launched_worse(now, old):
        unsure = result("inconclusive", Finding("gpu_steps_differ", figures=figures), notes)
        return replace(unsure, is_noise=True)
    finding = Finding("gpu_slower" if step.now >= step.then else "gpu_busier", figures=figures)
    if against.is_other_torch(old.torch):
        finding = Finding("other_torch", then=old.torch, now=against.torch, work=finding)
        return result("inconclusive", finding, notes=notes)
    return result("fail", finding, notes=(*notes, Finding("slowdown_fails", floor=floor)))


def _is_launched_worse(now: GpuTime, old: GpuTimeBaseline) -> bool:
    """Other batches could not do that."""
    before, after = set(old.launching), set(now.launching)
    return GRAPHS in before - after or BLOCKING in after - before


def _has_grown_only_in_passes(now: GpuTime, old: GpuTimeBaseline, floor: float) -> bool:
    """Fewer and larger small tensors get fewer threads. More traffic would show in the counters."""
    others = [reason for reason in now.reasons if reason != "memory"]
    then_s = sum(old.reasons.get(reason, (0, 0))[0] for reason in others) / 1e3
    return sum(now.reasons[reason].busy_s for reason in others) - then_s < floor * old.busy_s.median


def _changes(now: GpuTime, old: GpuTimeBaseline, margin: Margin) -> list[steps.Change]:
    """Of the step, and of the card's work."""
    pairs = zip(_stored_steps(old), _steps_of(now), strict=True)
    return [steps.change(*pair, margin) for pair in pairs]


def _stored_steps(old: GpuTimeBaseline) -> list[steps.Steps]:
    figures = (old.step_s, old.each_step_ms), (old.busy_s, old.each_busy_ms)
    return [steps.Steps(old.steps, *ends, [ms / 1e3 for ms in each]) for ends, each in figures]


def _steps_of(time: GpuTime) -> list[steps.Steps]:
    figures = (time.step_s, time.each_step_s), (time.busy_s, time.each_busy_s)
    return [steps.Steps(time.steps, *ends, each) for ends, each in figures]


def _check(
    name: str,
    value: float,
    reference: float | None,
    verdict: Verdict,
    finding: Finding,
    notes: tuple[Finding, ...] = (),
) -> Check:
    change = value / reference - 1 if reference else None
    interval = None if change is None else (change, change)
    return Check(
        "gpu_time", verdict, finding, name, value, reference, change, interval, notes=notes
    )


def baseline_of(now: GpuTime, torch: str) -> GpuTimeBaseline:
    step_ms, busy_ms = _in_ms(now.step_s), _in_ms(now.busy_s)
    each_step_ms, each_busy_ms = (steps.stored(each, unit=1e-3) for each in _steps_of(now))
    return GpuTimeBaseline(
        *(now.model, torch, now.steps, step_ms, busy_ms),
        **causes.stored(now),
        each_step_ms=each_step_ms,
        each_busy_ms=each_busy_ms,
        stages=stages.baseline_of(now),
        launching=now.launching,
    )


def _in_ms(spread: Spread) -> tuple[float, ...]:
    ends: Sequence[float] = spread if spread.low != spread.high else spread[:1]
    return tuple(round(seconds * 1e3, 6) for seconds in ends)


def update(
    name: str, now: GpuTime, old: GpuTimeBaseline | None, torch: str
) -> tuple[GpuTimeBaseline, Check]:
    """The baseline to store, which is `old` unless a figure really changed."""
    new, margin = baseline_of(now, torch), Margin(THRESHOLDS.unchanged)
    result = partial(_check, name, now.step_s.median, old.step_s.median if old else None, "pass")
    if old is None:
        return new, result(Finding("gpu_time_new", gpu=now.gpu))
    pairs = [
        *zip((*old.step_s, *old.busy_s), (*now.step_s, *now.busy_s), strict=True),
        *((change.then, change.now) for change in _changes(now, old, margin)),
    ]
    if any(verdict_of_change(then, seconds, margin) != "pass" for then, seconds in pairs):
        return new, result(Finding("gpu_time_moved", gpu=now.gpu))
    if stages.has_moved(old.stages, new.stages):
        return new, result(Finding("stages_moved", gpu=now.gpu))
    is_same = (old.model, old.torch) == (new.model, new.torch)
    is_same = is_same and all(each.is_known for each in _stored_steps(old))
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
