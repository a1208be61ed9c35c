"""Step time against a revision, from pairs of runs that took turns."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

from pytest_gpubudget import stats
from pytest_gpubudget.model import Check, Manner
from pytest_gpubudget.units import counted, format_change, format_duration
from pytest_gpubudget.verdict import timing
from pytest_gpubudget.verdict.against import Against

#: A test can fail only after one of these numbers of pairs; the looks share its error rate.
LOOKS = (6, 12, 18)
ALPHA = 0.003
ALPHA_PER_LOOK = ALPHA / len(LOOKS)
#: Each side's runs are forks of one process, and share whatever its memory layout costs.
_DRIFT, _DRIFT_LOPSIDED = 0.005, 0.02


@dataclass
class Pairs:
    name: str
    new_s: list[float] = field(default_factory=list)
    old_s: list[float] = field(default_factory=list)
    #: What the GPU reported, and why no more pairs can be had.
    disturbance: str | None = None
    error: str | None = None
    manner: Manner = field(default_factory=Manner)
    #: One side's runs are copies of pytest's process, and the other's of a new one.
    is_lopsided: bool = False

    def test(self) -> stats.Comparison:
        return stats.paired(self.new_s, self.old_s, _DRIFT_LOPSIDED if self.is_lopsided else _DRIFT)


def needs_pair(pairs: Pairs, slowdown: float) -> bool:
    """Stopping between the looks can only clear a test, so it adds no false alarms."""
    count = len(pairs.new_s)
    if count < 2:
        return True
    if count >= LOOKS[-1] or _is_slower(pairs, slowdown):
        return False
    # The more pairs there are, the closer to the floor a change may be and still be cleared.
    return stats.change(pairs.new_s, pairs.old_s) >= slowdown * min(1, 0.4 + count / 20)


def check(pairs: Pairs, slowdown: float, against: Against) -> Check:
    result = partial(Check, "time", measurement=pairs.name)
    if len(pairs.new_s) < 2:
        return result("inconclusive", f"Step time was not compared: {pairs.error}")
    seen, old_s, new_s = pairs.test(), stats.centre(pairs.old_s), stats.centre(pairs.new_s)
    detectable = max(slowdown, seen.detectable(ALPHA_PER_LOOK))
    had_a_look = len(pairs.new_s) >= LOOKS[0]
    result = partial(
        result,
        value=new_s,
        reference=old_s,
        change=seen.change,
        interval=seen.interval,
        p=seen.p,
        detectable=detectable if had_a_look else None,
    )
    figures = (
        f"{format_duration(old_s)} → {format_duration(new_s)}, ×{1 + seen.change:.3f} "
        f"({format_change(seen.change)}, 95% CI {timing.format_interval(seen)}, p = {seen.p:.2g}, "
        f"{counted(len(pairs.new_s), 'pair')} of runs)"
    )
    if _is_slower(pairs, slowdown):
        return result("fail", timing.slower_message(figures, slowdown, against))
    if needs_pair(pairs, slowdown):
        return result("inconclusive", f"Step time {figures}. Not confirmed: {pairs.error}")
    if seen.interval[1] <= -slowdown:
        return result("improved", f"Faster than {against.name}: step time {figures}")
    ratios = [new / old for new, old in zip(pairs.new_s, pairs.old_s, strict=True)]
    # Two pairs say little about their spread, so this takes its plain standard error.
    is_blind = seen.change + 2 * seen.error > timing.BLIND * slowdown
    if seen.change >= slowdown or is_blind:
        noise = pairs.disturbance or f"the pairs vary by {stats.spread(ratios):.1%}"
        return result(
            "inconclusive", timing.hidden_message(figures, noise, detectable), is_noise=True
        )
    return result("pass", f"Step time matches {against.name}: {figures}")


def _is_slower(pairs: Pairs, slowdown: float) -> bool:
    if len(pairs.new_s) not in LOOKS:
        return False
    seen = pairs.test()
    return seen.change >= slowdown and seen.p < ALPHA_PER_LOOK
