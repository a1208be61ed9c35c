"""A peak that includes garbage, and so moves with the moment at which the collector runs."""

from __future__ import annotations

import itertools
import statistics

from pytest_gpubudget.model import GarbageBaseline, Measurement

#: Less garbage than this share of the peak is not stored.
_LEAST = 0.005


def baseline_of(measurement: Measurement) -> GarbageBaseline | None:
    memory = measurement.memory
    if memory.collected_bytes <= _LEAST * (memory.peak_allocated_bytes or 0):
        return None
    live = [sample.live_bytes for sample in measurement.series]
    rises = [after - before for before, after in itertools.pairwise(live) if after > before]
    # The collector may come just before or after a step's garbage, and that of the set-up.
    slack = 2 * round(statistics.median(rises or [0])) + memory.collected_early_bytes
    return GarbageBaseline(memory.collected_bytes, _floor(measurement) + slack)


def could_explain(
    measurement: Measurement, change_bytes: int, old: GarbageBaseline | None, threshold: float
) -> bool:
    """A cycle that the baseline did not have explains no growth."""
    if change_bytes < 0:
        return -change_bytes - measurement.memory.collected_bytes < threshold
    if old is None:
        return False
    unexplained = max(change_bytes - old.collected_bytes, _floor(measurement) - old.floor_bytes)
    return unexplained < threshold


def _floor(measurement: Measurement) -> int:
    """The peak without what has piled up between the steps."""
    live = [sample.live_bytes for sample in measurement.series] or [0]
    return max(1, (measurement.memory.peak_allocated_bytes or 0) - (max(live) - min(live)))
