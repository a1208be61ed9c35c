"""Comparisons of two samples of positive numbers.

Times vary by factors, so everything is done on logarithms: means are geometric, and a change
is a ratio minus one.
"""

from __future__ import annotations

import math
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Comparison:
    change: float
    interval: tuple[float, float]
    #: One-sided, for "the new sample is larger". None for a sample of one.
    p: float | None


def centre(sample: Sequence[float]) -> float:
    return statistics.geometric_mean(sample)


def change(new: Sequence[float], old: Sequence[float]) -> float:
    return centre(new) / centre(old) - 1


def spread(sample: Sequence[float]) -> float:
    """The standard deviation, as a share of the centre."""
    return statistics.stdev(_logs(sample))


def compare(new: Sequence[float], old: Sequence[float]) -> Comparison:
    """Welch's t-test. One new value has no p, and gets the old sample's prediction interval."""
    from scipy import stats

    new_logs, old_logs = _logs(new), _logs(old)
    difference = statistics.fmean(new_logs) - statistics.fmean(old_logs)
    p: float | None
    if len(new) == 1:
        quantile = stats.t.ppf((1 + CONFIDENCE) / 2, len(old) - 1)
        reach, p = quantile * spread(old) * math.sqrt(1 + 1 / len(old)), None
    elif len(set(new_logs)) == len(set(old_logs)) == 1:
        reach, p = 0.0, 0.0 if new[0] > old[0] else 1.0 if new[0] < old[0] else 0.5
    else:
        with warnings.catch_warnings():
            # scipy warns of lost precision when one sample is constant.
            warnings.simplefilter("ignore", RuntimeWarning)
            test = stats.ttest_ind(new_logs, old_logs, equal_var=False, alternative="greater")
        # The lower end of a one-sided 97.5% interval is that of the two-sided 95% one.
        reach = max(0.0, difference - test.confidence_interval((1 + CONFIDENCE) / 2).low)
        p = float(test.pvalue)
    low, middle, high = (math.expm1(min(difference + d, 700)) for d in (-reach, 0, reach))
    return Comparison(middle, (low, high), p)


def _logs(sample: Sequence[float]) -> list[float]:
    return [math.log(value) for value in sample]
