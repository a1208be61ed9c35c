"""Step time against a revision, from pairs of runs that took turns."""

from dataclasses import dataclass, field
from functools import partial

from pytest_gpubudget.model.checks import Check, Finding
from pytest_gpubudget.model.measurement import Manner
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.stats import ttest

LOOKS = THRESHOLDS.pair_looks
ALPHA_PER_LOOK = THRESHOLDS.pair_alpha / len(LOOKS)
#: Each side's runs are forks of one process, and share whatever its memory layout costs.
_DRIFT, _DRIFT_LOPSIDED = 0.005, 0.02


@dataclass
class Pairs:
    name: str
    new_s: list[float] = field(default_factory=list)
    old_s: list[float] = field(default_factory=list)
    #: What the GPU reported, and why no more pairs can be had.
    disturbance: str | None = None
    error: Finding | str | None = None
    manner: Manner = field(default_factory=Manner)
    #: One side's runs are copies of pytest's process, and the other's of a new one.
    is_lopsided: bool = False

    def test(self) -> ttest.TTest:
        return ttest.paired(self.new_s, self.old_s, _DRIFT_LOPSIDED if self.is_lopsided else _DRIFT)


def needs_pair(pairs: Pairs, slowdown: float) -> bool:
    """Stopping between the looks can only clear a test, so it adds no false alarms."""
    count = len(pairs.new_s)
    if count < 2:
        return True
    if count >= LOOKS[-1] or _is_slower(pairs, slowdown):
        return False
    # The more pairs there are, the closer to the floor a change may be and still be cleared.
    return ttest.change(pairs.new_s, pairs.old_s) >= slowdown * min(1, 0.4 + count / 20)


def check(pairs: Pairs, slowdown: float) -> Check:
    result = partial(Check, "time", measurement=pairs.name)
    if len(pairs.new_s) < 2:
        return result("inconclusive", Finding("time_uncompared", why=pairs.error))
    seen, old_s, new_s = pairs.test(), ttest.centre(pairs.old_s), ttest.centre(pairs.new_s)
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
    figures = Finding("pairs", ratio=1 + seen.change, pairs=len(pairs.new_s))
    if _is_slower(pairs, slowdown):
        notes = (Finding("slowdown_fails", floor=slowdown),)
        return result("fail", Finding("slower", figures=figures), notes=notes)
    if needs_pair(pairs, slowdown):
        return result("inconclusive", Finding("unconfirmed", figures=figures, why=pairs.error))
    if seen.interval[1] <= -slowdown:
        return result("improved", Finding("faster", figures=figures))
    ratios = [new / old for new, old in zip(pairs.new_s, pairs.old_s, strict=True)]
    # Two pairs say little about their spread, so this takes its plain standard error.
    is_blind = seen.change + 2 * seen.error > THRESHOLDS.blind * slowdown
    if seen.change >= slowdown or is_blind:
        noise = pairs.disturbance or Finding("pairs_vary", spread=ttest.spread(ratios))
        finding = Finding("hidden", figures=figures, noise=noise, least=detectable)
        return result("inconclusive", finding, is_noise=True)
    return result("pass", Finding("same_time", figures=figures))


def _is_slower(pairs: Pairs, slowdown: float) -> bool:
    if len(pairs.new_s) not in LOOKS:
        return False
    seen = pairs.test()
    return seen.change >= slowdown and seen.p < ALPHA_PER_LOOK
