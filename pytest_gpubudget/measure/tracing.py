"""When things happened in the first steps of a measurement, for a trace viewer."""

from __future__ import annotations

from pytest_gpubudget.details import Span, Trace, Track
from pytest_gpubudget.measure import clock

_STEPS, _SPANS = 10, 500


class Tracing:
    def __init__(self) -> None:
        self._began, self._began_unix_s = clock.now(), clock.unix_time()
        self._spans: list[Span] = []
        self._steps = 0

    def add(self, track: Track, name: str, start: float, end: float) -> None:
        """`start` and `end` are readings of `clock.now`."""
        if self._steps < _STEPS and (len(self._spans) < _SPANS or track == "steps"):
            start_s, end_s = (round(max(0.0, at - self._began), 6) for at in (start, end))
            self._spans.append(Span(track, name, start_s, max(start_s, end_s)))

    def add_step(self, start: float, end: float) -> None:
        self.add("steps", f"step {self._steps + 1}", start, end)
        self._steps += 1

    def trace(self) -> Trace:
        return Trace(self._began_unix_s, tuple(self._spans))
