"""The peak of a test's body outside its measuring calls, which no budget covers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pytest_gpubudget import frames
from pytest_gpubudget.census import Line
from pytest_gpubudget.measure.backend import Backend
from pytest_gpubudget.model import Measurement
from pytest_gpubudget.units import MIB, format_size

#: It is named if it is over the measured peak by this share and a MiB, or is over the budget.
_NOTABLE = 0.1


class Outside:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._restarts = self._peak_bytes = 0
        self._largest: list[tuple[Line, int]] = []

    def read(self, measured: Sequence[Measurement]) -> None:
        """While no measurement is open, and before the peaks are reset."""
        if self._restarts != self._backend.restarts:
            self._restarts, self._peak_bytes = self._backend.restarts, 0
        peak_bytes = self._backend.peaks().peak_allocated_bytes or 0
        if peak_bytes <= max(self._peak_bytes, _highest(measured)):
            return
        self._peak_bytes, lines = peak_bytes, Counter[Line]()
        if (census := self._backend.census) is not None:
            for held in census.at(max(census.phases.values(), key=lambda mark: mark.size_bytes)):
                if held.origin and (line := held.origin.place.line):
                    lines[line] += held.size_bytes
        self._largest = lines.most_common(1)

    def warning(self, measured: Sequence[Measurement], budget_bytes: int | None) -> str | None:
        inside = _highest(measured)
        is_over = budget_bytes is not None and inside <= budget_bytes < self._peak_bytes
        if not is_over and self._peak_bytes - inside < max(MIB, _NOTABLE * inside):
            return None
        cause = "".join(
            f" ({format_size(size)} from {frames.place(*line)})" for line, size in self._largest
        )
        return (
            f"outside the measured steps the test peaked at {format_size(self._peak_bytes)}{cause}"
            f"{', over its budget' if is_over else ''}: measure that with profiler.measure()"
        )


def _highest(measured: Sequence[Measurement]) -> int:
    return max((each.memory.peak_allocated_bytes or 0 for each in measured), default=0)
