"""Step time against its ceiling and against its baseline. docs/timing.md explains the rule."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from pytest_gpubudget import stats
from pytest_gpubudget.model import Check, Run, TimeBaseline
from pytest_gpubudget.units import counted, format_change, format_duration

#: Fresh runs in a baseline, and before a slowdown is reported.
RUNS = 8
#: Fresh runs after which a slowdown that cannot fail is dropped, or a ceiling is judged.
FEW_RUNS = 3
#: The one-sided p that a slowdown has to beat.
ALPHA = 0.001
#: How far a machine may have moved since the baseline, which the runs of one sitting cannot show.
DRIFT = 0.05


@dataclass
class Samples:
    """The runs of one measurement so far."""

    name: str
    #: The run in pytest's own process. It can clear a test, but is never a sample of the t-test.
    first: Run
    fresh: list[Run] = field(default_factory=list)
    #: Why no more fresh runs can be had.
    error: str | None = None

    @property
    def runs(self) -> list[Run]:
        return self.fresh or [self.first]

    @property
    def steps_s(self) -> list[float]:
        return [run.step_s for run in self.runs]


def gate_needs_run(samples: Samples, slowdown: float, baseline: TimeBaseline) -> bool:
    """Stopping early can only clear a test, so the repeated looks add no false alarms."""
    old = _seconds(baseline)
    if len(samples.fresh) >= RUNS or stats.change(samples.steps_s, old) < slowdown / 2:
        return False
    if len(samples.fresh) < FEW_RUNS:
        return True
    return stats.change(_quiet(samples.fresh, baseline), old) >= slowdown


def check_gate(
    samples: Samples, slowdown: float, baseline: TimeBaseline | None, torch: str
) -> Check:
    check = partial(Check, "time", measurement=samples.name, value=stats.centre(samples.steps_s))
    if baseline is None:
        return check(
            "no-baseline",
            "No timing baseline for this hardware: record one with --update-baselines",
        )
    old = _seconds(baseline)
    seen = stats.compare(samples.steps_s, old)
    check = partial(check, reference=stats.centre(old), interval=seen.interval, p=seen.p)
    figures = _figures(samples, baseline, seen, torch)

    if gate_needs_run(samples, slowdown, baseline):
        return check("inconclusive", f"Step time {figures} is not confirmed: {samples.error}")
    if seen.change < slowdown:
        if stats.spread(old) > 2 * max(slowdown, DRIFT):
            return check(
                "inconclusive",
                f"Step time {figures}: the baseline's runs vary by {stats.spread(old):.0%}, which "
                "hides a slowdown. Record it again on a quiet machine.",
            )
        if seen.interval[1] <= -slowdown:
            return check(
                "improved", f"Step time improved: {figures}. Keep it with --update-baselines."
            )
        return check("pass", f"Step time matches the baseline: {figures}")
    if doubt := _doubt(samples.fresh, slowdown, baseline):
        return check("inconclusive", f"Step time {figures}, but {doubt}")
    return check(
        "fail",
        f"Slower than the baseline: step time {figures}\n"
        f"A slowdown fails from {slowdown * 100:g}%. "
        "If it is intended, accept it with --update-baselines.",
    )


def ceiling_needs_run(samples: Samples, ceiling_s: float) -> bool:
    return len(samples.fresh) < FEW_RUNS and statistics.median(samples.steps_s) > ceiling_s


def check_ceiling(samples: Samples, ceiling_s: float) -> Check:
    step_s = statistics.median(samples.steps_s)
    check = partial(Check, "budget", measurement=samples.name, value=step_s, reference=ceiling_s)
    step, ceiling = format_duration(step_s), format_duration(ceiling_s)
    if step_s <= ceiling_s:
        return check("pass", f"The median step of {step} is within step_ms, {ceiling}")
    figures = f"{step} > {ceiling} ({format_change(step_s / ceiling_s - 1)})"
    doubt = _disturbance(samples.runs)
    if min(run.quiet_s for run in samples.runs) <= ceiling_s:
        doubt = "waiting for a core, or the spread between runs, could explain it"
    elif min(run.quiet_s - run.overhead_s for run in samples.runs) <= ceiling_s:
        doubt = "memory tracking could explain it; rerun=True times the test without it"
    if doubt:
        return check("inconclusive", f"The median step is over step_ms, {figures}, but {doubt}")
    return check("fail", f"Step time budget (step_ms) exceeded: {figures}")


def update(
    samples: Samples, slowdown: float, old: TimeBaseline | None, torch: str
) -> tuple[TimeBaseline | None, Check]:
    """The baseline to store, which is `old` unless the time really changed."""
    steps_s = samples.steps_s
    check = partial(Check, "time", measurement=samples.name, value=stats.centre(steps_s))
    if len(samples.fresh) < RUNS:
        return old, check("inconclusive", f"No timing baseline recorded: {samples.error}")
    new = TimeBaseline(
        runs_ms=tuple(sorted(_rounded_ms(step_s) for step_s in steps_s)),
        reference_ms=_rounded_ms(statistics.median(run.reference_s for run in samples.fresh)),
        threads=samples.fresh[0].threads,
        torch=torch,
    )
    after = f"{format_duration(stats.centre(steps_s))} ±{stats.spread(steps_s):.1%}"
    if noise := _disturbance(samples.fresh) or _contention(samples.fresh):
        after += f", recorded while {noise}"
    if old is None:
        return new, check("pass", f"step time none → {after}")
    old_s = _seconds(old)
    before, change = format_duration(stats.centre(old_s)), stats.change(steps_s, old_s)
    check = partial(check, reference=stats.centre(old_s))
    steadier = stats.spread(old_s) > max(slowdown / 2, 2 * stats.spread(steps_s))
    faster = change <= -slowdown and stats.compare(steps_s, old_s).interval[1] < -DRIFT
    doubt = _doubt(samples.fresh, slowdown, old) if change >= slowdown else None
    if steadier or faster or (change >= slowdown and not doubt):
        return new, check("pass", f"step time {before} → {after} ({format_change(change)})")
    if doubt:
        return old, check(
            "inconclusive",
            f"The timing baseline stays at {before}: the step took {after}, but {doubt}. "
            "To replace it all the same, delete its entry.",
        )
    return old, check("pass", f"step time unchanged at {before} (now {format_change(change)})")


def _doubt(runs: Sequence[Run], slowdown: float, baseline: TimeBaseline) -> str | None:
    """Why a slowdown past the floor cannot be blamed on the code; None if it can."""
    if disturbance := _disturbance(runs):
        return disturbance
    old, quiet = _seconds(baseline), _quiet(runs, baseline)
    if len(runs) >= RUNS and stats.change(quiet, old) >= slowdown:
        drifted = [step_s * (1 + DRIFT) for step_s in old]
        # The correction for noise adds spread of its own, so the test is on the raw times,
        # lowered by the mean correction.
        raw = [run.step_s for run in runs]
        lowered = [step_s * (1 + stats.change(quiet, raw)) for step_s in raw]
        p = stats.compare(lowered, drifted).p
        if p is not None and p < ALPHA:
            return None
    if contention := _contention(runs):
        return contention
    if (pace := _pace(runs, baseline)) > 1.02:
        return f"the machine itself is {pace - 1:.0%} slower than when the baseline was recorded"
    return "that is within the noise between runs and between days"


def _quiet(runs: Sequence[Run], baseline: TimeBaseline) -> list[float]:
    """Step times with all that the machine can be blamed for taken off."""
    return [run.quiet_s / _pace(runs, baseline) for run in runs]


def _pace(runs: Sequence[Run], baseline: TimeBaseline) -> float:
    """How many times slower the machine is now. A faster one is not held against the code."""
    return max(1.0, stats.centre([run.reference_s for run in runs]) * 1e3 / baseline.reference_ms)


def _contention(runs: Sequence[Run]) -> str | None:
    lost = -stats.change([run.quiet_s for run in runs], [run.step_s for run in runs])
    if lost < 0.05:
        return None
    return f"the machine was busy: up to {lost:.0%} of a step went on waiting for a core"


def _disturbance(runs: Sequence[Run]) -> str | None:
    return next((run.disturbance for run in runs if run.disturbance), None)


def _figures(samples: Samples, baseline: TimeBaseline, seen: stats.Comparison, torch: str) -> str:
    before = format_duration(stats.centre(_seconds(baseline)))
    after = format_duration(stats.centre(samples.steps_s))
    interval = " to ".join(format_change(end) for end in seen.interval)
    if seen.p is None:
        evidence = f"95% prediction interval {interval}; one run has no p"
    else:
        evidence = (
            f"95% CI {interval}, p = {seen.p:.2g}, "
            f"{counted(len(samples.fresh), 'fresh run')} against {len(baseline.runs_ms)}"
        )
    if baseline.torch != torch:
        evidence += f"; the baseline is from torch {baseline.torch}, this is {torch}"
    if baseline.threads != (threads := samples.runs[0].threads):
        evidence += f"; torch had {counted(baseline.threads, 'thread')} then, {threads} now"
    return f"{before} → {after} ({format_change(seen.change)}, {evidence})"


def _seconds(baseline: TimeBaseline) -> list[float]:
    return [step_ms / 1e3 for step_ms in baseline.runs_ms]


def _rounded_ms(seconds: float) -> float:
    return float(f"{seconds * 1e3:.4g}")
