"""Exact counters against their baseline."""

from dataclasses import astuple
from functools import partial
from typing import Any

from pytest_gpubudget.model.baseline import WorkBaseline
from pytest_gpubudget.model.checks import Against, Check, Finding, verdict_of_change
from pytest_gpubudget.model.measurement import NO_LINE, Count, Work
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.model.units import Margin


def check(
    name: str, work: Work, threshold: float, old: WorkBaseline | None, against: Against
) -> Check:
    result = partial(Check, "work", measurement=name)
    if old is None:
        return result("no-baseline", Finding("no_counters"))
    if grown := _growth(work, threshold, old):
        finding, causes = Finding("more_work", counters=grown), _causes(work, old)
        if old.torch.partition("+")[0] != against.torch.partition("+")[0]:  # Builds count alike.
            finding = Finding("other_torch", then=old.torch, now=against.torch, work=finding)
            return result("inconclusive", finding, notes=causes)
        return result("fail", finding, notes=(*causes, Finding("work_fails", floor=threshold)))
    shrunk = [
        Finding("counter", name=counter, old=old.counts[counter], new=count)
        for counter, count in _gated(work).items()
        if count.high * (1 + threshold) < old.counts[counter].low
    ]
    if shrunk:
        return result("improved", Finding("less_work", counters=shrunk))
    return result("pass", Finding("same_work", operators=work.counts["operators"].median))


def _growth(work: Work, threshold: float, old: WorkBaseline) -> list[Finding]:
    """A counter has grown when a usual step now is past the heaviest step of the baseline."""
    grown, margin = [], Margin(threshold)
    for counter, count in _gated(work).items():
        usual = count.median if min(work.steps, old.steps) >= THRESHOLDS.many_steps else count.low
        if verdict_of_change(old.counts[counter].high, usual, margin) == "fail":
            grown.append(Finding("counter", name=counter, old=old.counts[counter], new=count))
    if work.recompiles is not None and old.recompiles is not None:
        expected = old.recompiles * max(1, work.steps / old.steps) + THRESHOLDS.recompiles
        if verdict_of_change(expected, work.recompiles, margin) == "fail":
            facts = {"old": old.recompiles, "new": work.recompiles, "steps": work.steps}
            grown.append(Finding("recompiles", **facts))
    return grown


def _causes(work: Work, old: WorkBaseline) -> tuple[Finding, ...]:
    """The operators that are called more often, or else where the most is spent."""
    more = [name for name, calls in work.calls.items() if calls > old.calls.get(name, 0)]
    # A sync costs far more than another operator, so it comes first.
    more.sort(key=lambda n: (n != "aten::_local_scalar_dense", old.calls.get(n, 0) - work.calls[n]))
    lines = {name: line for name, line in work.lines.items() if line != NO_LINE}
    return tuple(
        Finding("calls", name=n, old=old.calls.get(n, 0), new=work.calls[n], line=lines.get(n))
        for n in more[:5]
    ) or tuple(
        Finding("most_work", name=n, site=work.largest[n], line=work.largest_lines.get(n))
        for n in ("flops", "bytes")
        if work.counts[n].median > old.counts[n].high
    )


def baseline_of(work: Work, torch: str) -> WorkBaseline:
    counts: dict[str, Any] = {
        name: count.low if count.low == count.high else astuple(count)
        for name, count in work.counts.items()
    }
    return WorkBaseline(work.steps, work.calls, torch, recompiles=work.recompiles, **counts)


def update(
    name: str, work: Work, threshold: float, old: WorkBaseline | None, torch: str
) -> tuple[WorkBaseline, Check]:
    """The baseline to store, which is `old` unless a counter really changed."""
    new, result = baseline_of(work, torch), partial(Check, "work", "pass", measurement=name)
    if old is None:
        return new, result(Finding("work_new", operators=work.counts["operators"].median))
    least, most = 1 - THRESHOLDS.unchanged, 1 + THRESHOLDS.unchanged
    moved = _growth(work, threshold, old) or [
        Finding("counter", name=counter, old=before, new=count)
        for counter, count in _gated(work).items()
        if not (before := old.counts[counter]).low * least <= count.median <= before.high * most
    ]
    if moved:
        return new, result(Finding("work_moved", counters=moved))
    is_same = old.torch == torch
    return old if is_same else new, result(Finding("work_kept", on=None if is_same else torch))


def _gated(work: Work) -> dict[str, Count]:
    """A lone step includes its set-up, and the bytes of that are the memory check's concern."""
    return {name: count for name, count in work.counts.items() if work.steps > 1 or name != "bytes"}
