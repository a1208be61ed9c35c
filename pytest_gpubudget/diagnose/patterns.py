"""The shape of memory over the steps."""

from __future__ import annotations

import itertools
import statistics
from dataclasses import dataclass
from typing import Literal

from pytest_gpubudget.model import Measurement

#: A spike is this much over the median step; a swing is a change of this share from step to step.
_SPIKE = _SWING = 0.2
#: Growth that has levelled off is worth a word from this share.
_GROWTH = 0.05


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


def of(measurement: Measurement) -> Pattern | None:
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
