"""Whether a step is timed on one of torch's threads or on all.

One thread's time is steady, and its waiting is known exactly. But it overstates the part of a step
that threads would share, and so hides serial work that is added to a step which they speed up much.
"""

from pytest_gpubudget.gate.rules.evidence import TimedRuns
from pytest_gpubudget.model.baseline import TimeBaseline
from pytest_gpubudget.model.measurement import Measurement, Run
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.stats import pace

#: With a baseline of either kind, a step is timed on all threads from these speed-ups.
_STAYS_ON_ALL, _LEAVES_ONE = 1.25, 1.6
_CLOSE = 1.15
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


def speedup(samples: TimedRuns) -> float:
    """From runs on one thread. A lower bound, if the first look was tracked or disturbed."""
    first = samples.first

    def at_its_pace(run: Run) -> float:
        its_pace = pace.pace(run.reference_s, first.reference_s, {"python": 1})
        return pace.rescale(run.cost_s, run.busy or 0, its_pace)

    return min(map(at_its_pace, samples.fresh)) / first.cost_s


def needs_run(samples: TimedRuns, old: TimeBaseline | None) -> bool:
    """A close call for all threads gets a second run."""
    if len(samples.fresh) != 1:
        return not samples.fresh
    return are_worth_it(gain := speedup(samples), old) and not are_worth_it(gain / _CLOSE, old)


def are_worth_it(speedup: float, old: TimeBaseline | None) -> bool:
    if old is None or old.own_threads is None:
        return speedup >= THRESHOLDS.threads_worth_it
    return speedup >= (_LEAVES_ONE if old.threads == 1 else _STAYS_ON_ALL)
