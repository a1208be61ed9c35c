"""Statistics of the step times and of the losses."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_gpubudget.model import Measurement
from pytest_gpubudget.units import MIB


@dataclass(frozen=True)
class Statistics:
    mean_s: float
    median_s: float
    min_s: float
    max_s: float
    deviation_s: float | None
    p95_s: float
    #: These go by the median step, as `step_ms` does.
    steps_per_s: float
    items_per_s: float | None
    parameters_per_s: float | None
    #: Items a second, or else steps, for each MiB of the peak.
    throughput_per_mb: float | None


@dataclass(frozen=True)
class Convergence:
    final_loss: float
    #: How much the loss falls in a step, by a straight line through the finite losses.
    rate: float | None
    #: 1 less the scatter around that line over the mean size of the loss.
    stability: float | None
    #: Counted from 1.
    first_not_finite_step: int | None


def statistics_of(measurement: Measurement) -> Statistics | None:
    times = sorted(measurement.times_s)
    if not times or measurement.run is None:
        return None
    rate, peak = 1 / measurement.run.step_s, measurement.memory.peak_allocated_bytes
    return Statistics(
        mean_s=statistics.fmean(times),
        median_s=statistics.median(times),
        min_s=times[0],
        max_s=times[-1],
        deviation_s=statistics.stdev(times) if len(times) > 1 else None,
        p95_s=times[math.ceil(0.95 * len(times)) - 1],
        steps_per_s=rate,
        items_per_s=measurement.items_per_s,
        parameters_per_s=measurement.parameters * rate if measurement.parameters else None,
        throughput_per_mb=(measurement.items_per_s or rate) / (peak / MIB) if peak else None,
    )


def convergence_of(losses: Sequence[float]) -> Convergence | None:
    if not losses:
        return None
    steps = [step for step, loss in enumerate(losses, 1) if math.isfinite(loss)]
    broken = next((step for step, loss in enumerate(losses, 1) if not math.isfinite(loss)), None)
    if len(steps) < 2:
        return Convergence(losses[-1], None, None, broken)
    scale = max(abs(losses[step - 1]) for step in steps) or 1  # A diverging loss would overflow.
    scaled = [losses[step - 1] / scale for step in steps]
    slope, start = statistics.linear_regression(steps, scaled)
    errors = (loss - start - slope * step for step, loss in zip(steps, scaled, strict=True))
    scatter = math.sqrt(statistics.fmean(error**2 for error in errors))
    stability = max(0.0, 1 - scatter / (statistics.fmean(map(abs, scaled)) or 1))
    return Convergence(losses[-1], -slope * scale, stability, broken)
