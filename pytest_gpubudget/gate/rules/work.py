"""Exact counters against their baseline."""

from collections.abc import Container, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from pytest_gpubudget.gate.rules import placement, steps
from pytest_gpubudget.model.baseline import LineCountsBaseline, WorkBaseline, count_of
from pytest_gpubudget.model.checks import Against, Check, Finding, Verdict, verdict_of_change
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
    changes = _changes(work, threshold, old)
    if grown := _with_verdict("fail", changes) | _recompiles(work, threshold, old):
        waits_less = "gpu_syncs" in _with_verdict("improved", changes)
        finding = Finding("more_work", counters=list(grown.values()), waits_less=waits_less)
        causes = (
            *_lines(work, old, grown),
            *(_causes(work, old, grown) if grown.keys() & set(COUNTERS) else ()),
        )
        if against.is_other_torch(old.torch):
            finding = Finding("other_torch", then=old.torch, now=against.torch, work=finding)
            return result("inconclusive", finding, notes=causes)
        return result("fail", finding, notes=(*causes, Finding("work_fails", floor=threshold)))
    if unsure := list(_with_verdict("inconclusive", changes).values()):
        return result("inconclusive", Finding("work_steps_differ", counters=unsure), is_noise=True)
    if shrunk := list(_with_verdict("improved", changes).values()):
        return result("improved", Finding("less_work", counters=shrunk))
    return result("pass", Finding("same_work", operators=work.counts["operators"].median))


def _changes(work: Work, threshold: float, old: WorkBaseline) -> dict[str, steps.Change]:
    least: dict[str, float] = {"bus_bytes": THRESHOLDS.bus_bytes}
    least["host_flops"] = max(1, THRESHOLDS.host_flops * work.counts["flops"].median)
    least |= {"syncs": THRESHOLDS.assertions + 1} if work.has_set_up else {}
    changes = {
        name: steps.change(
            then,
            now,
            Margin(max(threshold, THRESHOLDS.segments) if name == "segments" else threshold),
            least.get(name, THRESHOLDS.least_count),
        )
        for name, (then, now) in gated(work, old).items()
    }
    operators = changes["operators"]
    if operators.now > operators.then and _is_only_views(work, old, Margin(threshold)):
        del changes["operators"]
    waits = changes.get("gpu_syncs")
    if changes["syncs"].verdict == "fail" and waits and 0 < waits.now <= waits.then:
        del changes["syncs"]  # One kind of wait has replaced another, as `.item()` a `.cpu()`.
    return placement.without_moves(changes)


def _with_verdict(verdict: Verdict, changes: Mapping[str, steps.Change]) -> dict[str, Finding]:
    return {name: _counter(name, each) for name, each in changes.items() if each.verdict == verdict}


def _counter(name: str, change: steps.Change) -> Finding:
    return Finding("counter", name=name, old=change.then, new=change.now, is_mean=change.is_mean)


def _recompiles(work: Work, threshold: float, old: WorkBaseline) -> dict[str, Finding]:
    """Empty unless they have grown."""
    if work.recompiles is None or old.recompiles is None:
        return {}
    expected = old.recompiles * max(1, work.steps / old.steps) + THRESHOLDS.recompiles
    if verdict_of_change(expected, work.recompiles, Margin(threshold)) != "fail":
        return {}
    facts = {"old": old.recompiles, "new": work.recompiles, "steps": work.steps}
    return {"recompiles": Finding("recompiles", **facts)}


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


def _causes(work: Work, old: WorkBaseline, grown: Container[str]) -> tuple[Finding, ...]:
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
        if n in grown
    )


def baseline_of(work: Work, torch: str) -> WorkBaseline:
    counts: dict[str, Any] = {name: _stored(count) for name, count in work.counts.items()}
    if work.by_line is not None:
        counts["by_line"] = {
            name: LineCountsBaseline(_stored(each.count), _by_source(each.lines[:_LINES]))
            for name, each in work.by_line.items()
            if name in LINE_COUNTERS
        }
    rows = {name: steps.stored(each) for name, each in _steps_of(work).items()}
    return WorkBaseline(
        work.steps,
        work.calls,
        torch,
        recompiles=work.recompiles,
        is_second=work.is_second,
        inherits=work.inherits,
        on_host={name: float(f"{amount:.4g}") for name, amount in work.on_host.items()},
        each={name: row for name, row in rows.items() if row},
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
    pairs, changes = gated(work, old), _changes(work, threshold, old)
    moved = list(_recompiles(work, threshold, old).values()) + [
        _counter(name, changes.get(name) or steps.Change("pass", then.median, now.median))
        for name, (then, now) in pairs.items()
        if not then.low * least <= now.median <= then.high * most
        or (name in changes and changes[name].verdict != "pass")
    ]
    if moved:
        return new, result(Finding("work_moved", counters=moved))
    is_same = old.torch == torch
    is_whole = old.by_line is not None or new.by_line is None
    is_whole = is_whole and (old.has_set_up, old.inherits) == (new.has_set_up, new.inherits)
    is_whole = is_whole and old.on_host == new.on_host
    is_whole = is_whole and all(then.is_known for then, _ in pairs.values())
    return old if is_same and is_whole else new, result(
        Finding("work_kept", on=None if is_same else torch)
    )


def _steps_of(work: Work) -> dict[str, steps.Steps]:
    counts = dict(work.counts)
    if work.by_line is not None:
        counts |= {n: work.by_line[n].count if n in work.by_line else _NONE for n in LINE_COUNTERS}
    return {n: steps.Steps(work.steps, c.low, c.median, c.high, c.each) for n, c in counts.items()}


def gated(work: Work, old: WorkBaseline) -> dict[str, tuple[steps.Steps, steps.Steps]]:
    """The counters that both have, then and now."""
    counts, now = old.counts, _steps_of(work)
    if old.by_line is not None:
        counts |= dict.fromkeys(LINE_COUNTERS, _NONE)
        counts |= {name: count_of(each.count, name) for name, each in old.by_line.items()}
    in_set_up = _IN_SET_UP if work.has_set_up else ()
    return {
        name: (steps.Steps(old.steps, c.low, c.median, c.high, old.each.get(name, ())), now[name])
        for name, c in counts.items()
        if name in now and name not in in_set_up
    }
