"""Comparisons of samples of positive numbers.

Times vary by factors, so everything is done on logarithms: means are geometric, and a change
is a ratio minus one.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

CONFIDENCE = 0.95


@dataclass(frozen=True)
class TTest:
    """A difference of mean logarithms, with its standard error and degrees of freedom."""

    difference: float
    error: float
    freedom: float

    @property
    def change(self) -> float:
        return math.expm1(self.difference)

    @property
    def interval(self) -> tuple[float, float]:
        reach = self._reach((1 - CONFIDENCE) / 2)
        return _as_change(self.difference - reach), _as_change(self.difference + reach)

    @property
    def p(self) -> float:
        """One-sided, for "the new sample is larger"."""
        from scipy import special  # Student's t, without the seconds that scipy.stats imports for.

        if self.error == 0:
            return 0.5 if self.difference == 0 else float(self.difference < 0)
        return float(special.stdtr(self.freedom, -self.difference / self.error))

    def detectable(self, alpha: float) -> float:
        """The smallest change that would have had a p below `alpha`."""
        return _as_change(self._reach(alpha))

    def _reach(self, tail: float) -> float:
        from scipy import special

        return -float(special.stdtrit(self.freedom, tail)) * self.error


def centre(sample: Sequence[float]) -> float:
    return statistics.geometric_mean(sample)


def change(new: Sequence[float], old: Sequence[float]) -> float:
    return centre(new) / centre(old) - 1


def spread(sample: Sequence[float]) -> float:
    """The standard deviation, as a share of the centre."""
    return statistics.stdev(map(math.log, sample))


def welch(new: Sequence[float], old: Sequence[float], drift: float = 0.0) -> TTest:
    """Welch's t-test. `drift` is the deviation of an offset that all of one sample shares.

    One new value is taken to vary as the old ones do, which gives a prediction interval.
    """
    old_part = spread(old) ** 2 / len(old)
    if len(new) == 1:
        parts = [(old_part + spread(old) ** 2, len(old) - 1)]
    else:
        parts = [(old_part, len(old) - 1), (spread(new) ** 2 / len(new), len(new) - 1)]
    variance = sum(part for part, _ in parts) + drift**2
    # Welch-Satterthwaite. The drift is assumed, not estimated, so it has no term here.
    doubt = sum((part / variance) ** 2 / freedom for part, freedom in parts) if variance else 0
    difference = statistics.fmean(map(math.log, new)) - statistics.fmean(map(math.log, old))
    return TTest(difference, math.sqrt(variance), 1 / max(doubt, 1e-6))


def paired(new: Sequence[float], old: Sequence[float], drift: float = 0.0) -> TTest:
    """The paired t-test, for two or more pairs."""
    ratios = [a / b for a, b in zip(new, old, strict=True)]
    return welch(ratios, [1.0, 1.0], drift)


def _as_change(log: float) -> float:
    return math.expm1(min(log, 700))  # More would overflow.
