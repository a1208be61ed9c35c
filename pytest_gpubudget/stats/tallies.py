"""Count, mean, extremes and deviation of durations, without keeping them."""

import math

from pytest_gpubudget.model.details import Tally


class RunningTally:
    def __init__(self) -> None:
        self._count = 0
        self._mean = self._squares = self._max = 0.0
        self._min = math.inf

    def add(self, seconds: float) -> None:
        """Welford's method."""
        self._count += 1
        before, self._mean = self._mean, self._mean + (seconds - self._mean) / self._count
        self._squares += (seconds - before) * (seconds - self._mean)
        self._min, self._max = min(self._min, seconds), max(self._max, seconds)

    def tally(self) -> Tally:
        count, mean = self._count, self._mean
        deviation = math.sqrt(self._squares / (count - 1)) if count > 1 else None
        return Tally(count, count * mean, mean, self._min, self._max, deviation)
