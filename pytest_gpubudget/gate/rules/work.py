"""Exact counters against their baseline."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from pytest_gpubudget.model.baseline import LineCountsBaseline, WorkBaseline, count_of
from pytest_gpubudget.model.checks import Against, Check, Finding, verdict_of_change
from pytest_gpubudget.model.measurement import (
    COUNTERS,
    LINE_COUNTERS,
    NO_LINE,
    VIEWS,
    Count,
    LineCount,
    Work,
)
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.model.units import Margin

_FURTHER_MARGINS = {"bus_bytes": THRESHOLDS.bus_bytes, "segments": THRESHOLDS.segments}
#: A lone step includes its set-up, which moves the model and is the memory check's concern.
_IN_SET_UP = ("bytes", "bus_bytes", "gpu_syncs", "cache_flushes", "segments")
#: The lines that a baseline has for a counter.
_LINES = 5
_NONE = Count(0, 0, 0)


def check(
    name: str, work: Work, threshold: float, old: WorkBaseline | None, against: Against
) -> Check:
    result = partial(Check, "work", measurement=name)
    if old is None:
        return result("no-baseline", Finding("no_counters"))
    if grown := _growth(work, threshold, old):
        finding = Finding("more_work", counters=list(grown.values()))
        causes = (
            *_lines(work, old, grown),
            *(_causes(work, old) if grown.keys() & set(COUNTERS) else ()),
        )
        if against.is_other_torch(old.torch):
            finding = Finding("other_torch", then=old.torch, now=against.torch, work=finding)
            return result("inconclusive", finding, notes=causes)
        return result("fail", finding, notes=(*causes, Finding("work_fails", floor=threshold)))
    shrunk = [
        Finding("counter", name=counter, old=before, new=count)
        for counter, (before, count) in _gated(work, old).items()
        if count.high * (1 + threshold) < before.low
    ]
    if shrunk:
        return result("improved", Finding("less_work", counters=shrunk))
    return result("pass", Finding("same_work", operators=work.counts["operators"].median))


def _growth(work: Work, threshold: float, old: WorkBaseline) -> dict[str, Finding]:
    """A counter has grown when a usual step now is past the heaviest step of the baseline."""
    grown, margin = {}, Margin(threshold)
    for counter, (before, count) in _gated(work, old).items():
        usual = count.median if min(work.steps, old.steps) >= THRESHOLDS.many_steps else count.low
        margins = (margin, _FURTHER_MARGINS.get(counter, margin))
        if counter == "syncs" and work.has_set_up:
            usual -= THRESHOLDS.assertions
        if all(verdict_of_change(before.high, usual, each) == "fail" for each in margins):
            grown[counter] = Finding("counter", name=counter, old=before, new=count)
    if "operators" in grown and _is_only_views(work, old, margin):
        del grown["operators"]
    if work.recompiles is not None and old.recompiles is not None:
        expected = old.recompiles * max(1, work.steps / old.steps) + THRESHOLDS.recompiles
        if verdict_of_change(expected, work.recompiles, margin) == "fail":
            facts = {"old": old.recompiles, "new": work.recompiles, "steps": work.steps}
            grown["recompiles"] = Finding("recompiles", **facts)
    return grown


def _is_only_views(work: Work, old: WorkBaseline, margin: Margin) -> bool:
    """They launch nothing, and `einsum` or `rearrange` brings a dozen."""
    then, now = (
        sum(n for name, n in each.calls.items() if name not in VIEWS) for each in (old, work)
    )
    is_many = sum(work.calls.values()) >= THRESHOLDS.views * sum(old.calls.values())
    return verdict_of_change(then, now, margin) != "fail" and not is_many


def _lines(work: Work, old: WorkBaseline, counters: Iterable[str]) -> Iterator[Finding]:
    """For each counter that has its lines: the two at which it has grown most."""
    for name in (name for name in counters if name in (work.by_line or ())):
        then = stored.lines if (stored := (old.by_line or {}).get(name)) else {}
        grown = [
            Finding("line_count", name=name, at=at, old=then.get(at.source, 0), line=at.line)
            for at in (work.by_line or {})[name].lines
            if at.amount > then.get(at.source, 0)
        ]
        yield from sorted(grown, key=lambda each: each.facts["old"] - each.facts["at"].amount)[:2]


def _causes(work: Work, old: WorkBaseline) -> tuple[Finding, ...]:
    """The operators that are called more often, or else where the most is spent."""
    more = [name for name, calls in work.calls.items() if calls > old.calls.get(name, 0)]
    # A sync costs far more than another operator, and a view far less.
    more.sort(
        key=lambda n: (
            n != "aten::_local_scalar_dense",
            n in VIEWS,
            old.calls.get(n, 0) - work.calls[n],
        )
    )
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
    counts: dict[str, Any] = {name: _stored(count) for name, count in work.counts.items()}
    if work.by_line is not None:
        counts["by_line"] = {
            name: LineCountsBaseline(_stored(each.count), _by_source(each.lines[:_LINES]))
            for name, each in work.by_line.items()
            if name in LINE_COUNTERS
        }
    return WorkBaseline(
        work.steps,
        work.calls,
        torch,
        recompiles=work.recompiles,
        is_second=work.is_second,
        **counts,
    )


def _stored(count: Count) -> int | tuple[int, int, int]:
    return count.low if count.low == count.high else (count.low, count.median, count.high)


def _by_source(lines: Iterable[LineCount]) -> dict[str, float]:
    amounts: dict[str, float] = {}
    for each in lines:
        amounts[each.source] = amounts.get(each.source, 0) + each.amount
    return amounts


def update(
    name: str, work: Work, threshold: float, old: WorkBaseline | None, torch: str
) -> tuple[WorkBaseline, Check]:
    """The baseline to store, which is `old` unless a counter really changed."""
    new, result = baseline_of(work, torch), partial(Check, "work", "pass", measurement=name)
    if old is None:
        return new, result(Finding("work_new", operators=work.counts["operators"].median))
    least, most = 1 - THRESHOLDS.unchanged, 1 + THRESHOLDS.unchanged
    moved = list(_growth(work, threshold, old).values()) or [
        Finding("counter", name=counter, old=before, new=count)
        for counter, (before, count) in _gated(work, old).items()
        if not before.low * least <= count.median <= before.high * most
    ]
    if moved:
        return new, result(Finding("work_moved", counters=moved))
    is_same = old.torch == torch
    is_whole = old.by_line is not None or new.by_line is None
    is_whole = is_whole and old.has_set_up == new.has_set_up
    return old if is_same and is_whole else new, result(
        Finding("work_kept", on=None if is_same else torch)
    )


def _gated(work: Work, old: WorkBaseline) -> dict[str, tuple[Count, Count]]:
    """The counters that both have, then and now."""
    pairs = {name: (before, work.counts[name]) for name, before in old.counts.items()}
    if work.by_line is not None and old.by_line is not None:
        then = {name: count_of(each.count, name) for name, each in old.by_line.items()}
        now = {name: each.count for name, each in work.by_line.items()}
        pairs |= {name: (then.get(name, _NONE), now.get(name, _NONE)) for name in LINE_COUNTERS}
    in_set_up = _IN_SET_UP if work.has_set_up else ()
    return {name: pair for name, pair in pairs.items() if name not in in_set_up}
