"""Exact counters against their baseline."""

from __future__ import annotations

from functools import partial

from pytest_gpubudget.model import Check, Count, Work, WorkBaseline
from pytest_gpubudget.units import format_size
from pytest_gpubudget.verdict.against import Against
from pytest_gpubudget.verdict.memory import UNCHANGED

#: From this many steps, the median step speaks for them all; below it, only the lightest does.
_MANY_STEPS = 10
#: One recompile is how torch.compile learns that a shape varies.
_RECOMPILES_ALLOWED = 1
_TITLES = {
    "operators": "operators",
    "flops": "FLOPs",
    "bytes": "bytes moved",
    "syncs": "host syncs",
}


def check(
    name: str, work: Work, threshold: float, old: WorkBaseline | None, against: Against
) -> Check:
    result = partial(Check, "work", measurement=name)
    if old is None:
        return result(
            "no-baseline", "No counters in the baseline: record them with --update-baselines"
        )
    if grown := growth(work, threshold, old):
        message = "\n  ".join(
            [f"More work in a step than {against.name}: {'; '.join(grown)}", *causes(work, old)]
        )
        if old.torch.partition("+")[0] != against.torch.partition("+")[0]:  # Builds count alike.
            cause = f"the baseline is from torch {old.torch} and this is {against.torch}"
            return result("inconclusive", f"As {cause}, this is only reported. {message}")
        return result(
            "fail",
            f"{message}\nGrowth fails from {threshold * 100:g}%.{against.to_accept}",
        )
    shrunk = [
        _figures(counter, old.counts[counter], count)
        for counter, count in _gated(work).items()
        if counter in old.counts and count.high * (1 + threshold) < old.counts[counter].low
    ]
    if shrunk:
        return result("improved", f"Less work in a step: {'; '.join(shrunk)}.{against.to_keep}")
    return result("pass", f"The counters match {against.name}: {_overview(work)}")


def growth(work: Work, threshold: float, old: WorkBaseline) -> list[str]:
    """A counter has grown when a usual step now is past the heaviest step of the baseline."""
    grown = []
    for counter, count in _gated(work).items():
        usual = count.median if min(work.steps, old.steps) >= _MANY_STEPS else count.low
        if counter in old.counts and _is_past(usual, old.counts[counter].high, threshold):
            grown.append(_figures(counter, old.counts[counter], count))
    if work.recompiles is not None and old.recompiles is not None:
        expected = old.recompiles * max(1, work.steps / old.steps) + _RECOMPILES_ALLOWED
        if _is_past(work.recompiles, expected, threshold):
            grown.append(f"recompiles {old.recompiles} → {work.recompiles} in {work.steps} steps")
    return grown


def causes(work: Work, old: WorkBaseline) -> list[str]:
    """The operators that are called more often, or else where the most is spent."""
    extra = {name: calls - old.calls.get(name, 0) for name, calls in work.calls.items()}
    # A sync costs far more than another operator, so it comes first.
    ranked = sorted(extra, key=lambda name: (name != "aten::_local_scalar_dense", -extra[name]))
    lines = [
        f"{name} {old.calls.get(name, 0):g} → {work.calls[name]:g} a step, {work.lines[name]}"
        for name in ranked
        if extra[name] > 0
    ][:5]
    return lines or [
        f"most {_TITLES[counter]}: {work.largest[counter]}"
        for counter in ("flops", "bytes")
        if counter in old.counts and work.counts[counter].median > old.counts[counter].high
    ]


def baseline_of(work: Work, torch: str) -> WorkBaseline:
    return WorkBaseline(work.steps, work.counts, work.calls, torch, work.recompiles)


def update(
    name: str, work: Work, threshold: float, old: WorkBaseline | None, torch: str
) -> tuple[WorkBaseline, Check]:
    """The baseline to store, which is `old` unless a counter really changed."""
    result = partial(Check, "work", "pass", measurement=name)
    if old is None:
        return baseline_of(work, torch), result(f"work none → {_overview(work)}")
    moved = growth(work, threshold, old) or [
        _figures(counter, before, count)
        for counter, count in _gated(work).items()
        if (before := old.counts.get(counter))
        and not before.low * (1 - UNCHANGED) <= count.median <= before.high * (1 + UNCHANGED)
    ]
    if not moved and old.torch == torch:
        return old, result("work unchanged")
    return baseline_of(work, torch), result(", ".join(moved) or f"work unchanged on torch {torch}")


def _gated(work: Work) -> dict[str, Count]:
    """A lone step includes its set-up, and the bytes of that are the memory check's concern."""
    return {name: count for name, count in work.counts.items() if work.steps > 1 or name != "bytes"}


def _is_past(new: float, old: float, threshold: float) -> bool:
    return new > old and new - old >= old * threshold * (1 - 1e-9)


def _overview(work: Work) -> str:
    return f"{work.counts['operators'].median:,} operators a step"


def _figures(counter: str, old: Count, new: Count) -> str:
    def shown(count: Count) -> str:
        ends = (format_size(n) if counter == "bytes" else f"{n:,}" for n in (count.low, count.high))
        return " to ".join(dict.fromkeys(ends))

    return f"{_TITLES[counter]} {shown(old)} → {shown(new)}"
