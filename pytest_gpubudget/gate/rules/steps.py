"""Whether an exact figure has grown, where it differs from step to step.

It may differ by design, as with a short last batch or a rollout between updates. Or it differs by
chance, and a harmless change may then draw other batches.
"""

import math
from collections.abc import Sequence
from itertools import combinations, permutations
from statistics import correlation, fmean, median_low
from typing import NamedTuple

from pytest_gpubudget.model.checks import Verdict, verdict_of_change
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.model.units import Margin
from pytest_gpubudget.stats.shuffling import chance_of_growth

#: The most figures that a baseline has of a row of steps.
_STORED = 32
#: Steps that are so close did the same work.
_ALIKE = 1e-3
#: Rows that correlate so well are of the same batches, at another cost.
_IN_STEP = 0.999


class Steps(NamedTuple):
    """One figure of a measurement, or of its baseline."""

    number: int
    low: float
    median: float
    high: float
    #: In order, if they differ and are known. A baseline's are as `stored` gives them.
    each: Sequence[float] = ()

    @property
    def is_steady(self) -> bool:
        return self.high <= self.low * (1 + THRESHOLDS.unchanged)

    @property
    def is_known(self) -> bool:
        return self.is_steady or bool(self.each)


class Change(NamedTuple):
    verdict: Verdict
    then: float
    now: float
    #: The steps differ, and those two are their means.
    is_mean: bool = False


def stored(steps: Steps, unit: float = 1) -> tuple[float, ...]:
    """Nothing of steady steps. Of many, the means of neighbours."""
    means = () if steps.is_steady else _means(steps.each, _width(steps))
    return tuple(round(mean / unit, 6) for mean in means)


def _width(steps: Steps) -> int:
    return max(1, math.ceil(steps.number / _STORED))


def _means(each: Sequence[float], width: int) -> list[float]:
    return [fmean(each[end - width : end]) for end in range(width, len(each) + 1, width)]


def change(old: Steps, new: Steps, margin: Margin, least: float = 0) -> Change:
    """Of the mean step, or else of the usual one. It has to move by `least` too."""

    def between(then: float, now: float) -> Change:
        is_enough = abs(now - then) >= least
        return Change(verdict_of_change(then, now, margin) if is_enough else "pass", then, now)

    then, now = _pairs(old, new)
    found = between(old.median, new.median)
    if then:
        mean = between(fmean(then), fmean(now))._replace(is_mean=True)
        usual = between(median_low(then), median_low(now))
        found = usual if mean.verdict == "pass" and usual.verdict != "pass" else mean
    if found.verdict == "fail":
        is_past = between(*_bounds(old, new)).verdict == "fail"
        if not (is_past or _is_no_chance(then, now, margin)):
            return found._replace(verdict="inconclusive")
    elif found.verdict == "improved":
        is_past = between(old.low, new.high).verdict == "improved"
        if not (is_past or _is_no_chance(now, then, margin)):
            return found._replace(verdict="pass")
    return found


def are_redrawn(old: Steps, new: Steps, margin: Margin) -> bool:
    """Whether most steps have other batches, which chance can have made as heavy as they are."""
    then, now = _pairs(old, new)
    grew = [b > a for a, b in zip(then, now, strict=True) if not math.isclose(a, b, rel_tol=_ALIKE)]
    if 2 * len(grew) <= len(then) or change(old, new, margin).verdict == "fail":
        return False
    if (any(grew) and not all(grew)) or min(len({*then}), len({*now})) < 3:
        return not _are_in_proportion(then, now)
    return correlation(then, now) < _IN_STEP


def _bounds(old: Steps, new: Steps) -> tuple[float, float]:
    """The most that chance would make of the baseline's steps, and what to hold against that."""
    if min(old.number, new.number) < THRESHOLDS.many_steps:
        return 2 * old.high - old.low, new.low  # So few show little of how far they can spread.
    if math.isclose(old.low, old.median, rel_tol=_ALIKE) and new.median <= old.high:
        return old.median, new.low  # Most were alike, and the others heavier.
    return old.high, new.median


def _pairs(old: Steps, new: Steps) -> tuple[Sequence[float], Sequence[float]]:
    """The steps that both have; none if there is nothing to learn from their order."""
    if not (old.is_known and new.is_known) or (old.is_steady and new.is_steady):
        return (), ()
    width = _width(old)
    then = old.each or [old.median] * (old.number // width)
    now = _means(new.each, width) or [new.median] * min(len(then), new.number // width)
    return then[: len(now)], now[: len(then)]


def _is_no_chance(then: Sequence[float], now: Sequence[float], margin: Margin) -> bool:
    # Other batches may also drift apart, as an agent's episodes do, which no test would allow for.
    verdicts = {verdict_of_change(*pair, margin) for pair in zip(then, now, strict=True)}
    if len(then) < 2 or "improved" in verdicts:
        return False
    # Chance could draw the same steps again, but hardly their proportions or their order.
    if _are_in_proportion(then, now):
        return True
    has_twins = any(math.isclose(*pair, rel_tol=_ALIKE) for pair in combinations(then, 2))
    if has_twins and _follows(then, now, margin) and _follows(now, then, margin):
        return True
    return chance_of_growth(then, now, margin.share) <= THRESHOLDS.steps_alpha


def _are_in_proportion(then: Sequence[float], now: Sequence[float]) -> bool:
    factor = sum(now) / sum(then) if any(then) else 0
    return all(math.isclose(a * factor, b, rel_tol=_ALIKE) for a, b in zip(then, now, strict=True))


def _follows(one: Sequence[float], other: Sequence[float], margin: Margin) -> bool:
    """Whether a step that is clearly heavier than another in one row is so in the other too."""
    pairs = permutations(zip(one, other, strict=True), 2)
    return all(
        heavy[1] > light[1]
        for light, heavy in pairs
        if verdict_of_change(light[0], heavy[0], margin) == "fail"
    )
