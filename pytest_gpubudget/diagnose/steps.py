"""What the steps show over time: statistics of times and losses, and the shape of memory."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.model.units import MIB

#: A spike is this much over the median step; a swing is a change of this share from step to step.
_SPIKE = _SWING = 0.2
#: Growth that has levelled off is worth a word from this share.
_GROWTH = 0.05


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


@dataclass(frozen=True)
class Summary:
    initial_bytes: int
    mean_bytes: float
    peak_bytes: int
    final_bytes: int
    growth_bytes: int


@dataclass(frozen=True)
class Pattern:
    kind: Literal["stable", "growing", "leaking", "spiking", "thrashing"]
    #: 1 less the deviation of the steps' peaks over their mean.
    stability: float
    spikes: int
    largest_spike_bytes: int
    swings: int
    largest_swing_bytes: int
    #: Of the steps' peaks on the device, and of resident memory at their ends.
    device: Summary
    host: Summary


def pattern_of(measurement: Measurement) -> Pattern | None:
    if len(samples := measurement.series) < 3:
        return None
    everything = [sample.peak_bytes or sample.live_bytes for sample in samples]
    peaks = everything[1:]  # The first step has no optimizer state yet, and holds the set-up.
    usual = statistics.median_low(peaks)
    changes = [after - before for before, after in itertools.pairwise(peaks)]
    swings = [abs(change) for change in changes if abs(change) > _SWING * usual]
    runs = itertools.groupby(peaks, key=lambda peak: peak > usual * (1 + _SPIKE))
    is_growing = min(changes) >= 0 and peaks[-1] > peaks[0] * (1 + _GROWTH)
    spikes = [] if is_growing else [max(run) - usual for is_high, run in runs if is_high]
    kind: Literal["stable", "growing", "leaking", "spiking", "thrashing"] = "stable"
    if measurement.leak is not None and not measurement.leak.is_faint:
        kind = "leaking"
    elif is_growing:
        kind = "growing"
    elif len(swings) >= max(3, len(changes) / 2):
        kind = "thrashing"
    elif spikes:
        kind = "spiking"
    mean = statistics.fmean(peaks)
    return Pattern(
        kind=kind,
        stability=round(max(0, 1 - statistics.pstdev(peaks) / mean), 3) if mean else 1.0,
        spikes=len(spikes),
        largest_spike_bytes=max(spikes, default=0),
        swings=len(swings),
        largest_swing_bytes=max(swings, default=0),
        device=_summary(everything),
        host=_summary([sample.host_bytes for sample in samples]),
    )


def _summary(sizes: list[int]) -> Summary:
    return Summary(sizes[0], statistics.fmean(sizes), max(sizes), sizes[-1], sizes[-1] - sizes[0])
