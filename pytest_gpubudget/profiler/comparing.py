"""Variants of a training: memory one at a time, and time in turns."""

import random
import statistics
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace

from pytest_gpubudget.measure.meter import Meter
from pytest_gpubudget.model.details import Variant
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.model.units import MIB
from pytest_gpubudget.profiler.arguments import built_step
from pytest_gpubudget.profiler.repeating import DEFAULT_WARMUP, Repeater
from pytest_gpubudget.stats import sampling, ttest

__tracebackhide__ = True

Builder = Callable[[], Callable[[], object]]

#: Tracked steps of each variant, and the parts into which its timed steps are put for the t-test.
_MEMORY_STEPS, _PARTS = 4, 10


def built(name: str, build: Builder) -> Callable[[], object]:
    return built_step(build(), f"compare: {name!r}")


def memory_of(meter: Meter, name: str, build: Builder) -> Measurement:
    """From an empty cache, with nothing of the other variants alive. It is not timed."""
    meter.backend.release()
    recording = meter.begin(name)
    try:
        if meter.tracks:
            Repeater(meter, recording, built(name, build)).take(_MEMORY_STEPS)
    finally:
        meter.finish(recording)
    meter.measurements[-1] = replace(meter.measurements[-1], run=None, times_s=())
    return meter.measurements[-1]


def times_of(
    meter: Meter, builders: Mapping[str, Builder], steps: int
) -> tuple[dict[str, list[float]], int]:
    """A turn for each in every round, in random order, so that all feel the same machine.

    Returns the steps of a turn too: one, or on a GPU a block.
    """
    meter.backend.release()
    chance = random.Random(0)  # Its own, as the global one is the user's.
    with meter.backend.pause() if meter.tracks else nullcontext():
        calls = {name: built(name, build) for name, build in builders.items()}
        block = min(sampling.BLOCK, steps // 2)
        watches = {name: meter.backend.stopwatch(False, block) for name in calls}
        turn = next(iter(watches.values())).block
        for total in (DEFAULT_WARMUP, steps):
            for done in range(0, total, turn):
                for name in chance.sample(list(calls), len(calls)):
                    for _ in range(min(turn, total - done)):
                        watches[name].start()
                        calls[name]()
                        watches[name].stop()
                    watches[name].settle()
    times_s = {
        name: [sampling.cost(step) or step.wall_s for step in watch.steps[-steps:]]
        for name, watch in watches.items()
    }
    return times_s, turn


def variants(
    times_s: Mapping[str, list[float]],
    peaks: Mapping[str, int | None],
    baseline: str,
    turn: int = 1,
) -> tuple[Variant, ...]:
    def parts(times: list[float]) -> list[float]:
        size = max(turn, len(times) // _PARTS)
        return [statistics.fmean(times[n : n + size]) for n in range(0, len(times), size)]

    found = []
    for name, times in times_s.items():
        seen = ttest.paired(parts(times_s[baseline]), parts(times))
        speed, (low, high) = 1 + seen.change, (1 + end for end in seen.interval)
        peak, usual = peaks[name], peaks[baseline]
        memory = peak / usual if peak and usual else None
        found.append(
            Variant(
                name=name,
                step_ms=statistics.median(times) * 1e3,
                spread=statistics.stdev(times) / statistics.fmean(times),
                peak_mb=peak / MIB if peak else None,
                speed=speed,
                speed_interval=(low, high),
                memory=memory,
                efficiency=speed / memory if memory else None,
                efficiency_interval=(low / memory, high / memory) if memory else None,
            )
        )
    return tuple(found)
