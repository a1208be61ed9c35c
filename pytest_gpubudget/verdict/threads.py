"""Whether a step is timed on one of torch's threads or on all.

One thread's time is steady, and its waiting is known exactly. But it overstates the part of a step
that threads would share, and so hides serial work that is added to a step which they speed up much.
"""

from __future__ import annotations

from pytest_gpubudget import pace
from pytest_gpubudget.model import Measurement, Run, TimeBaseline

#: From this speed-up a step is timed on all threads; with a baseline of either kind, from these.
_WORTH_IT, _STAYS_ON_ALL, _LEAVES_ONE = 1.4, 1.25, 1.6
#: More than one core manages, so that the speed-up which follows is a lower bound.
_FLOPS, _BYTES_A_SECOND = 150e9, 50e9


def has_a_choice(measurement: Measurement) -> bool:
    run = measurement.run
    is_alone_on_a_cpu = measurement.memory.source != "measured" and not measurement.distributed
    return is_alone_on_a_cpu and run is not None and (run.own_threads or 1) > 1


def least_speedup(measurement: Measurement) -> float:
    """By the counters."""
    if measurement.work is None or measurement.run is None:
        return 0.0
    flops, moved = (measurement.work.counts[name].median for name in ("flops", "bytes"))
    return (flops / _FLOPS + moved / _BYTES_A_SECOND) / measurement.run.cost_s


def speedup(on_one: Run, on_all: Run) -> float:
    """A lower bound, if `on_all` was tracked or disturbed."""
    its_pace = pace.pace(on_one.reference_s, on_all.reference_s, {"python": 1})
    return pace.rescale(on_one.cost_s, on_one.busy or 0, its_pace) / on_all.cost_s


def are_worth_it(speedup: float, old: TimeBaseline | None) -> bool:
    if old is None or old.own_threads is None:
        return speedup >= _WORTH_IT
    return speedup >= (_LEAVES_ONE if old.threads == 1 else _STAYS_ON_ALL)
