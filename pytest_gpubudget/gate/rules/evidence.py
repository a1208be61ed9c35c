"""The timed runs of a measurement, and what they show against a baseline. See docs/timing.md."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pytest_gpubudget.model.baseline import TimeBaseline
from pytest_gpubudget.model.checks import Against, Finding
from pytest_gpubudget.model.measurement import Manner, Run, Work
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.stats import pace, sampling, ttest

RUNS, LOOKS = THRESHOLDS.runs, THRESHOLDS.looks
ALPHA_PER_LOOK = THRESHOLDS.alpha / len(LOOKS)


# Deviations between the day of the baseline and today, which the runs of one day cannot show:
# of any step, of computing on one thread and on several, and per unit of change in the pace,
# which is rough where a part of the reference is missing. A faster pace counts squared, as a step
# follows a small change well and a doubling badly.
_DRIFT, _DRIFT_ONE_THREAD, _DRIFT_THREADS = 0.01, 0.02, 0.045
#: Of a step that its threads speed up much, and of that speed-up.
_DRIFT_SHARED_WELL, _DRIFT_SPEEDUP = 0.03, 0.05
_DRIFT_PER_SLOWER, _DRIFT_PER_FASTER, _DRIFT_PER_ROUGH_PACE = 0.04, 0.1, 0.4
#: The t-test that fails a test allows for a slower pace in full, and a faster one to this power.
_LEAST_FOLLOWED = 0.9
#: The reference follows a long step less well: it is two milliseconds in many, from cold memory.
_LONG_STEP_S, _DRIFT_LONG_STEP = 0.05, 0.015
_SAME_CLOCK = 0.98


@dataclass
class TimedRuns:
    """The runs of one measurement so far."""

    name: str
    #: The run in pytest's own process. It can clear a test, but is never a sample of the t-test.
    first: Run
    work: Work | None = None
    fresh: list[Run] = field(default_factory=list)
    #: Why no more fresh runs can be had.
    error: Finding | str | None = None
    #: Of the fresh runs.
    manner: Manner = field(default_factory=Manner)
    #: As in `TimeBaseline`.
    speedup: float | None = None
    #: What a buffer that glibc maps anew costs depends on the history of the process's heap.
    maps_buffers: bool = False

    def time_in(self, manner: Manner) -> None:
        """Drops the runs that were timed in another."""
        manner = replace(manner, step_by_step=manner.step_by_step and self.first.block > 1)
        if manner != self.manner:
            self.manner, self.fresh = manner, []

    @property
    def is_first_unlike(self) -> bool:
        """Whether it was timed in another manner than the fresh runs are."""
        return self.manner.step_by_step or self.manner.one_thread_of == self.first.threads

    @property
    def runs(self) -> list[Run]:
        """The undisturbed runs, if there are enough of them to go by."""
        return clear if len(clear := self.clear) >= RUNS // 2 else self.fresh or [self.first]

    @property
    def clear(self) -> list[Run]:
        return sampling.without_strays([run for run in self.fresh if run.is_clear])

    @property
    def step_s(self) -> float:
        if not self.fresh and self.first.is_narrowed:  # Its median step is on all threads.
            return self.first.cost_s
        return ttest.centre([run.step_s for run in self.runs])


class Evidence:
    """Weighs runs against a baseline: the most and the least that the code can be blamed for."""

    def __init__(self, samples: TimedRuns, baseline: TimeBaseline, against: Against) -> None:
        self.samples, self.baseline = samples, baseline
        runs = samples.runs
        moved = pace.moved_parts(baseline, runs[0].threads, against.torch, pace.REFERENCE_VERSION)
        then = {part: ms / 1e3 for part, ms in baseline.reference_ms.items() if part not in moved}
        paces = [pace.pace(run.reference_s, then, baseline.weights) for run in runs]
        is_rough = any(
            weight and not (part in then and any(part in run.reference_s for run in runs))
            for part, weight in baseline.weights.items()
        )
        self.pace = ttest.centre(paces)
        self.most = list(map(most_of, runs, paces))
        paces = [self.pace if r.busy is None else own for r, own in zip(runs, paces, strict=True)]
        #: The size of a slowdown goes by `likely`, and whether there is one by `least`.
        self.least = [
            _least(run, max(own, own**_LEAST_FOLLOWED)) * _own_share(run, baseline)
            for run, own in zip(runs, paces, strict=True)
        ]
        self.likely = [
            least if run.busy is None else _least(run, own**pace.FOLLOWED) * run.own_share
            for run, own, least in zip(runs, paces, self.least, strict=True)
        ]
        # The code has changed the number of threads, so its time on the former number counts.
        gain = baseline.speedup if baseline.is_narrowed and not runs[0].is_narrowed else None
        self.old = [run_ms / 1e3 / (gain or 1) for run_ms in baseline.runs_ms]
        busy = statistics.fmean(1.0 if run.busy is None else run.busy for run in runs)
        computing = _DRIFT_ONE_THREAD
        if runs[0].busy is not None and max(runs[0].threads, baseline.threads) > 1:
            is_shared_well = runs[0].threads == baseline.threads and baseline.speedup
            computing = _DRIFT_SHARED_WELL if is_shared_well else _DRIFT_THREADS
        # Runs in one process share whatever its memory layout costs.
        if is_rough or runs[0].shares_process:
            computing = _DRIFT_THREADS
        scaled = statistics.fmean(run.busy or 0 for run in runs)
        per_pace = _DRIFT_PER_SLOWER if self.pace > 1 else _DRIFT_PER_FASTER * math.log(self.pace)
        self.drift = math.hypot(
            _DRIFT,
            busy * computing,
            _DRIFT_SPEEDUP if gain else 0,
            scaled * (_DRIFT_PER_ROUGH_PACE if is_rough else per_pace) * math.log(self.pace),
            scaled * _DRIFT_LONG_STEP * min(1, ttest.centre(self.old) / _LONG_STEP_S) ** 2,
        )

    @property
    def shrinking(self) -> float:
        """On one thread, serial work looks smaller by as much as threads speed the step up."""
        if not self.samples.runs[0].is_narrowed:
            return 1.0
        return max(1, self.baseline.speedup or THRESHOLDS.threads_worth_it)

    def test(self, sample: Sequence[float]) -> ttest.TTest:
        return ttest.welch(sample, self.old, self.drift)

    def is_slower(self, slowdown: float) -> bool:
        if len(self.samples.fresh) not in LOOKS:
            return False
        seen = self.test(self.likely)
        # A neighbour can mislead the reference for seconds on end, so a close call waits.
        is_last = len(self.samples.fresh) == LOOKS[-1]
        change = seen.change if is_last else seen.interval[0]
        return change >= slowdown and self.test(self.least).p < ALPHA_PER_LOOK

    def is_beyond_noise(self, slowdown: float) -> bool:
        """Every run that there is, with all that tracking may have cost taken off."""
        limit = max(self.old) * max(THRESHOLDS.beyond_noise, 1 + 2 * slowdown)
        return all(
            run.is_clear and min(least, run.step_s) - run.overhead_s >= limit
            for run, least in zip(self.samples.runs, self.least, strict=True)
        )

    def needs_run(self, slowdown: float) -> bool:
        """Stopping between the looks can only clear a test, so it adds no false alarms."""
        count = len(self.samples.fresh)
        if count >= LOOKS[-1] or self.is_slower(slowdown):
            return False
        first = self.samples.first
        is_unlike = first.was_predicting or first.was_traced or self.samples.is_first_unlike
        can_clear = count > 1 or not (count or is_unlike or self.samples.maps_buffers)
        if can_clear and ttest.change(self.most, self.old) * self.shrinking < slowdown / 2:
            return False
        if count < RUNS // 2:
            return True
        return ttest.change(self.likely, self.old) >= slowdown * (0.75 if count < RUNS else 1)

    def detectable(self, slowdown: float) -> float:
        """The smallest slowdown that would have failed, had all the runs been taken."""
        enough = len(self.samples.fresh) >= RUNS
        seen = self.test(self.least if enough else self.old)
        # The gap between the bounds hides nothing if even the upper one is under the floor.
        is_over = ttest.change(self.most, self.old) >= slowdown
        unknown = ttest.centre(self.most) / ttest.centre(self.least) if is_over else 1
        least = (1 + max(slowdown, seen.detectable(ALPHA_PER_LOOK))) * unknown - 1
        return least * self.shrinking

    def noise(self) -> Finding | str:
        if reason := hindrance(self.samples.runs):
            return reason
        clock_mhz, then_mhz = clock_of(self.samples.runs), self.baseline.clock_mhz
        if clock_mhz and then_mhz and clock_mhz < _SAME_CLOCK * then_mhz:
            return Finding("lower_clock", now=clock_mhz, then=then_mhz)
        if self.pace < 0.8:
            return Finding("faster_machine", ratio=1 / self.pace)
        if self.baseline.disturbed:
            return Finding("busy_baseline")
        today = ttest.spread(self.most) if len(self.most) > 1 else None
        return Finding("runs_vary", then=ttest.spread(self.old), today=today, drift=self.drift)

    def figures(self) -> Finding:
        baseline, runs = self.baseline, self.samples.runs
        then, now = (each.own_threads or each.threads for each in (baseline, runs[0]))
        reason = "one_run" if len(runs) == 1 else "fresh_runs"
        return Finding(
            "times",
            basis=Finding(reason, runs=len(runs), old_runs=len(self.old)),
            pace=self.pace - 1,
            threads=then != now and Finding("threads", then=then, now=now),
            narrowed=baseline.is_narrowed and Finding("one_thread", then=not runs[0].is_narrowed),
            torch=baseline.torch,
        )


def raw_step_s(baseline: TimeBaseline) -> float:
    return ttest.centre(baseline.raw_ms) / 1e3


def hindrance(runs: Sequence[Run]) -> Finding | str | None:
    had_to_wait = any(run.least_s != run.cost_s for run in runs)
    return disturbance(runs) or (Finding("contention") if had_to_wait else None)


def disturbance(runs: Sequence[Run]) -> str | None:
    return next((run.disturbance for run in runs if run.disturbance), None)


def most_of(run: Run, its_pace: float) -> float:
    return pace.rescale(run.cost_s, run.busy or 0, its_pace**pace.FOLLOWED)


def _least(run: Run, its_pace: float) -> float:
    if run.busy is not None:
        return pace.rescale(run.least_s, run.busy, its_pace)
    # A slower host may or may not slow such a step, so it can only ever excuse one.
    return max(run.least_s / max(1, its_pace), run.least_s - run.host_share * run.cost_s)


def _own_share(run: Run, baseline: TimeBaseline) -> float:
    """A lower clock than the baseline's, as under a power cap, excuses as much as it is lower."""
    if run.clock_mhz and baseline.clock_mhz:
        return min(run.own_share, run.clock_mhz / baseline.clock_mhz)
    return run.own_share


def clock_of(runs: Sequence[Run]) -> int | None:
    known = [run.clock_mhz for run in runs if run.clock_mhz]
    return round(statistics.median(known)) if known else None
