"""Step time against its stored baseline. docs/timing.md explains the rule and its constants."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from pytest_gpubudget import pace, sampling, stats
from pytest_gpubudget.model import Check, Manner, Run, TimeBaseline, Work
from pytest_gpubudget.units import counted, format_change, format_duration
from pytest_gpubudget.verdict.against import Against

#: Fresh runs in a baseline.
RUNS = 8
#: A test can fail only after one of these numbers of fresh runs; the looks share its error rate.
LOOKS = (8, 16)
ALPHA = 0.0005
ALPHA_PER_LOOK = ALPHA / len(LOOKS)
#: A check that could not have seen this many times its floor is inconclusive, not a pass.
BLIND = 3
#: From this speed-up a step is timed on all of torch's threads.
THREADS_WORTH_IT = 1.4
TRACED = "it ran under coverage or a debugger, which changes its speed"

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
#: A shared host's own speed changes twofold, and the reference step takes most of that off.
_BEYOND_NOISE = 4


@dataclass
class Samples:
    """The runs of one measurement so far."""

    name: str
    #: The run in pytest's own process. It can clear a test, but is never a sample of the t-test.
    first: Run
    work: Work | None = None
    fresh: list[Run] = field(default_factory=list)
    #: Why no more fresh runs can be had.
    error: str | None = None
    #: Of the fresh runs.
    manner: Manner = field(default_factory=Manner)
    #: As in `TimeBaseline`.
    speedup: float | None = None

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
        return stats.centre([run.step_s for run in self.runs])


class _Evidence:
    """The runs at the baseline's pace: the most and the least that the code can be blamed for."""

    def __init__(self, samples: Samples, baseline: TimeBaseline, against: Against) -> None:
        self.samples, self.baseline, self.against = samples, baseline, against
        runs = samples.runs
        moved = pace.moved_parts(baseline, runs[0].threads, against.torch, pace.REFERENCE_VERSION)
        then = {part: ms / 1e3 for part, ms in baseline.reference_ms.items() if part not in moved}
        paces = [pace.pace(run.reference_s, then, baseline.weights) for run in runs]
        is_rough = any(
            weight and not (part in then and any(part in run.reference_s for run in runs))
            for part, weight in baseline.weights.items()
        )
        self.pace = stats.centre(paces)
        self.most = list(map(_most, runs, paces))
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
            scaled * _DRIFT_LONG_STEP * min(1, stats.centre(self.old) / _LONG_STEP_S) ** 2,
        )

    @property
    def shrinking(self) -> float:
        """On one thread, serial work looks smaller by as much as threads speed the step up."""
        if not self.samples.runs[0].is_narrowed:
            return 1.0
        return max(1, self.baseline.speedup or THREADS_WORTH_IT)

    def test(self, sample: Sequence[float]) -> stats.Comparison:
        return stats.welch(sample, self.old, self.drift)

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
        limit = max(self.old) * max(_BEYOND_NOISE, 1 + 2 * slowdown)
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
        can_clear = count > 1 or not (count or is_unlike)
        if can_clear and stats.change(self.most, self.old) * self.shrinking < slowdown / 2:
            return False
        if count < RUNS // 2:
            return True
        return stats.change(self.likely, self.old) >= slowdown * (0.75 if count < RUNS else 1)

    def detectable(self, slowdown: float) -> float:
        """The smallest slowdown that would have failed, had all the runs been taken."""
        enough = len(self.samples.fresh) >= RUNS
        seen = self.test(self.least if enough else self.old)
        # The gap between the bounds hides nothing if even the upper one is under the floor.
        is_over = stats.change(self.most, self.old) >= slowdown
        unknown = stats.centre(self.most) / stats.centre(self.least) if is_over else 1
        least = (1 + max(slowdown, seen.detectable(ALPHA_PER_LOOK))) * unknown - 1
        return least * self.shrinking

    def noise(self) -> str:
        if reason := disturbance(self.samples.runs) or contention(self.samples.runs):
            return reason
        clock_mhz, then_mhz = _clock_mhz(self.samples.runs), self.baseline.clock_mhz
        if clock_mhz and then_mhz and clock_mhz < _SAME_CLOCK * then_mhz:
            return f"the GPU's clock was {clock_mhz} MHz, and {then_mhz} MHz for the baseline"
        if self.pace < 0.8:
            return f"the machine ran {1 / self.pace:.1f} times as fast as for the baseline"
        if self.baseline.disturbed:
            return "the baseline was recorded on a busy machine; record it again"
        spreads = f"the baseline's runs vary by {stats.spread(self.old):.1%}"
        if len(self.most) > 1:
            spreads += f", today's by {stats.spread(self.most):.1%}"
        return f"{spreads}, and {self.drift:.1%} of drift is allowed for"

    def figures(self, seen: stats.Comparison) -> str:
        baseline, runs = self.baseline, self.samples.runs
        if len(runs) == 1:
            evidence = f"95% prediction interval {format_interval(seen)}; one run has no p"
        else:
            evidence = (
                f"95% CI {format_interval(seen)}, p = {seen.p:.2g}, "
                f"{counted(len(runs), 'fresh run')} against {len(self.old)}"
            )
        text = (
            f"{format_change(seen.change)} ({evidence}); raw median step "
            f"{format_duration(raw_step_s(baseline))} → "
            f"{format_duration(self.samples.step_s)}, reference step {format_change(self.pace - 1)}"
        )
        then, now = (each.own_threads or each.threads for each in (baseline, runs[0]))
        if then != now:
            text += f"; torch had {counted(then, 'thread')} then, {now} now"
        if baseline.is_narrowed:
            text += "; timed on one thread" + ("" if runs[0].is_narrowed else " then")
        return text + self.against.version_note(baseline.torch)


def needs_run(samples: Samples, slowdown: float, baseline: TimeBaseline, against: Against) -> bool:
    return _Evidence(samples, baseline, against).needs_run(slowdown)


def check(samples: Samples, slowdown: float, baseline: TimeBaseline, against: Against) -> Check:
    if any(run.was_traced for run in samples.runs):
        message = f"Step time was not compared: {TRACED}, and {samples.error}"
        return Check("time", "inconclusive", message, samples.name, value=samples.step_s)
    evidence = _Evidence(samples, baseline, against)
    if samples.is_first_unlike and not (samples.fresh or evidence.is_beyond_noise(slowdown)):
        message = f"Step time was not compared: {samples.error}"
        return Check("time", "inconclusive", message, samples.name, value=samples.step_s)
    is_slower = evidence.is_slower(slowdown)
    seen = evidence.test(evidence.likely if is_slower else evidence.most)
    figures, detectable = evidence.figures(seen), evidence.detectable(slowdown)
    result = partial(
        Check,
        "time",
        measurement=samples.name,
        value=samples.step_s,
        reference=raw_step_s(baseline),
        change=seen.change,
        interval=seen.interval,
        p=seen.p if len(samples.runs) > 1 else None,
        detectable=detectable,
    )
    if is_slower:
        return result("fail", slower_message(figures, slowdown, against))
    if evidence.needs_run(slowdown) and evidence.is_beyond_noise(slowdown):
        doubt = f"No noise explains that, so it fails without more runs: {samples.error}"
        return result("fail", f"{slower_message(figures, slowdown, against)}\n{doubt}")
    if evidence.needs_run(slowdown):
        return result("inconclusive", f"Step time {figures}. Not confirmed: {samples.error}")
    if seen.interval[1] <= -slowdown and not baseline.disturbed:
        return result("improved", f"Step time improved: {figures}.{against.to_keep}")
    if seen.change >= slowdown or detectable > BLIND * slowdown or baseline.disturbed:
        return result(
            "inconclusive", hidden_message(figures, evidence.noise(), detectable), is_noise=True
        )
    return result("pass", f"Step time matches the baseline: {figures}")


def change_bounds(
    samples: Samples, baseline: TimeBaseline, against: Against
) -> tuple[float, float]:
    """The least and the most that the code can be blamed for, without a test."""
    evidence = _Evidence(samples, baseline, against)
    return stats.change(evidence.least, evidence.old), stats.change(evidence.most, evidence.old)


def raw_step_s(baseline: TimeBaseline) -> float:
    return stats.centre(baseline.raw_ms) / 1e3


def update_needs_run(samples: Samples) -> bool:
    clear = len(samples.clear)
    # Further runs replace disturbed ones, unless the machine is busy all the time.
    return len(samples.fresh) < RUNS or (0 < clear < RUNS and len(samples.fresh) < LOOKS[-1])


def update(
    samples: Samples, slowdown: float, old: TimeBaseline | None, against: Against
) -> tuple[TimeBaseline | None, Check]:
    """The baseline to store, which is `old` unless the time really changed."""
    result = partial(Check, "time", measurement=samples.name, value=samples.step_s)
    if len(samples.fresh) < RUNS:
        return old, result("inconclusive", f"No timing baseline recorded: {samples.error}")
    new = baseline_of(samples, against.torch)
    after = f"{format_duration(samples.step_s)} ±{stats.spread(new.runs_ms):.1%}"
    after += " on one thread" if new.is_narrowed else ""
    noise = disturbance(samples.runs) or contention(samples.runs)
    if old is None:
        if new.disturbed:
            return new, result(
                "inconclusive", f"Step time recorded as {after}, but {noise}", is_noise=True
            )
        return new, result("pass", f"step time none → {after}")

    if old.block != new.block and not new.disturbed:
        before = format_duration(raw_step_s(old))
        return new, result("pass", f"step time {before} → {after} (now timed in blocks of steps)")
    if old.manner != new.manner and not new.disturbed:
        before = format_duration(raw_step_s(old))
        return new, result("pass", f"step time {before} → {after} (now timed in another way)")

    evidence = _Evidence(samples, old, against)
    seen, before = evidence.test(evidence.most), format_duration(raw_step_s(old))
    result = partial(result, reference=raw_step_s(old), change=seen.change)
    change = f"{format_change(seen.change)} at the same pace"
    moved = abs(seen.change) >= slowdown / 2 and not 0.005 < seen.p < 0.995
    if new.disturbed and not old.disturbed and not evidence.is_slower(slowdown):
        return old, result(
            "inconclusive", f"The timing baseline stays at {before}, as {noise}", is_noise=True
        )
    steadier = stats.spread(old.runs_ms) > max(slowdown, 2 * stats.spread(new.runs_ms))
    is_outdated = old.reference_version != new.reference_version
    if moved or steadier or is_outdated or (old.disturbed and not new.disturbed):
        return new, result("pass", f"step time {before} → {after} ({change})")
    return old, result("pass", f"step time unchanged at {before} ({change})")


def slower_message(figures: str, slowdown: float, against: Against) -> str:
    return (
        f"Slower than {against.name}: step time {figures}\n"
        f"A slowdown fails from {slowdown * 100:g}%.{against.to_accept}"
    )


def hidden_message(figures: str, noise: str, detectable: float) -> str:
    seen = f"{detectable:.0%}" if detectable < 10 else "over 1000%"
    return (
        f"Step time {figures}. Noise hides the answer: {noise}. "
        f"The smallest slowdown that could have been seen is {seen}"
    )


def format_interval(seen: stats.Comparison) -> str:
    return " to ".join(format_change(end) for end in seen.interval)


def contention(runs: Sequence[Run]) -> str | None:
    if all(run.least_s == run.cost_s for run in runs):
        return None
    return "other processes kept the test's threads waiting for a core"


def disturbance(runs: Sequence[Run]) -> str | None:
    return next((run.disturbance for run in runs if run.disturbance), None)


def baseline_of(samples: Samples, torch: str) -> TimeBaseline:
    runs = samples.runs
    reference_s = {
        part: stats.centre(times)
        for part in pace.PARTS
        if len(times := [r.reference_s[part] for r in runs if part in r.reference_s]) * 2
        > len(runs)
    }
    busy_s = statistics.fmean(run.cost_s * (run.busy or 0) for run in runs)
    weights = pace.weights_for(samples.work, busy_s, reference_s)
    return TimeBaseline(
        runs_ms=tuple(_ms(_most(r, pace.pace(r.reference_s, reference_s, weights))) for r in runs),
        raw_ms=tuple(_ms(run.step_s) for run in runs),
        reference_ms={part: _ms(time_s) for part, time_s in reference_s.items()},
        weights=weights,
        threads=runs[0].threads,
        torch=torch,
        disturbed=not all(run.is_clear for run in runs),
        reference_version=pace.REFERENCE_VERSION,
        busy=round(statistics.fmean(run.busy or 0 for run in runs), 2),
        block=runs[0].block if runs[0].block > 1 else None,
        clock_mhz=_clock_mhz(runs),
        own_threads=runs[0].own_threads,
        speedup=samples.speedup and round(samples.speedup, 2),
    )


def _most(run: Run, its_pace: float) -> float:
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


def _clock_mhz(runs: Sequence[Run]) -> int | None:
    known = [run.clock_mhz for run in runs if run.clock_mhz]
    return round(statistics.median(known)) if known else None


def _ms(seconds: float) -> float:
    return float(f"{seconds * 1e3:.4g}")
