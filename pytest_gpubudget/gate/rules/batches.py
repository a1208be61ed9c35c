"""How much of a higher peak, or of a longer step, is due to batches that were drawn anew.

A change that draws one more random number, as a new initialisation does, shuffles the data in
another way. Where batches differ in size, the heaviest and the mean one then move by chance.
"""

import math
from collections import Counter
from statistics import fmean, stdev
from typing import NamedTuple

from pytest_gpubudget.gate.rules import steps, work
from pytest_gpubudget.model.baseline import MemoryBaseline
from pytest_gpubudget.model.checks import Check, Finding
from pytest_gpubudget.model.details import Category
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.model.units import Margin

#: No batch changes their size.
_OF_THE_MODEL: tuple[Category, ...] = ("parameters", "optimizer state")


class Sizes(NamedTuple):
    """A counter that stands for the size of each step's batch."""

    then: steps.Steps
    now: steps.Steps
    #: Of today's first step, which the others leave out.
    first: float


def redrawn(measurement: Measurement, old: MemoryBaseline) -> Sizes | None:
    """None unless the batches are others than the baseline's."""
    if (counted := measurement.work) is None or old.work is None:
        return None
    counters = work.gated(counted, old.work)
    for name in ("flops", "bytes"):  # Few changes to the memory move the first.
        then, now = counters.get(name, (None, None))
        if then and now and not (then.is_steady or now.is_steady):
            sizes = Sizes(then, now, counted.first.get(name, math.inf))
            return sizes if steps.are_redrawn(then, now, Margin(THRESHOLDS.work)) else None
    return None


def have_a_chance_order(measurement: Measurement, old: MemoryBaseline) -> bool:
    """Chance would neither sort the batches nor draw the same ones in another order."""
    if (sizes := redrawn(measurement, old)) is None:
        return False
    each = [sizes.first, *sizes.now.each]
    is_sorted = len(each) >= THRESHOLDS.sorted_steps and each == sorted(each)
    return not is_sorted and not Counter(sizes.then.each) <= Counter(each)


def added_bytes(measurement: Measurement, old: MemoryBaseline) -> int:
    """The most that steps which are heavier than all of the baseline's have added to the peak."""
    if (sizes := redrawn(measurement, old)) is None or measurement.composition is None:
        return 0
    model_bytes = sum(measurement.composition.categories.get(name, 0) for name in _OF_THE_MODEL)
    each, since, peaks, held = [sizes.first, *sizes.now.each], 0, [0], [0]
    for sample in measurement.series:
        heaviest = max(each[since : sample.step]) if sample.step <= len(each) else math.inf
        # Attention's memory grows with the square of a length, and no step's work less than it.
        share = (sizes.then.high / max(heaviest, sizes.then.high)) ** 2
        peaks.append(peak := sample.peak_bytes or 0)
        held.append(round(peak - max(0, peak - model_bytes) * (1 - share)))
        since = sample.step
    return max(peaks) - max(held)


def chance_of_a_slowdown(measurement: Measurement, old: MemoryBaseline) -> float:
    """The share by which other batches may have made the mean timed step heavier."""
    if (sizes := redrawn(measurement, old)) is None:
        return 0.0
    each, timed = sizes.now.each, max(1, len(measurement.times_s))
    return THRESHOLDS.deviations * stdev(each) / fmean(each) * math.sqrt(2 / timed)


def time(check: Check, chance: float, floor: float) -> Check:
    """A failed check of the time, unless what chance leaves of its slowdown is under the floor."""
    if not chance or check.change is None or check.change >= chance + floor:
        return check
    finding = Finding("time_of_other_batches", slower=check.finding)
    return check.as_noise(finding)
