"""The median step against step_ms."""

from __future__ import annotations

import statistics
from functools import partial

from pytest_gpubudget.model import Check
from pytest_gpubudget.units import format_change, format_duration
from pytest_gpubudget.verdict.timing import TRACED, Samples, disturbance

#: Fresh runs that have to be over the ceiling, where a test may be run again.
RUNS = 3


def needs_run(samples: Samples, ceiling_s: float) -> bool:
    return len(samples.fresh) < RUNS and _median_s(samples) > ceiling_s


def check(samples: Samples, ceiling_s: float) -> Check:
    step_s = _median_s(samples)
    result = partial(Check, "budget", measurement=samples.name, value=step_s, reference=ceiling_s)
    step, ceiling = format_duration(step_s), format_duration(ceiling_s)
    if step_s <= ceiling_s:
        return result("pass", f"The median step of {step} is within step_ms, {ceiling}")
    figures = f"{step} > {ceiling} ({format_change(step_s / ceiling_s - 1)})"
    doubt = None
    least = [(min(run.step_s, run.least_s) * run.own_share, run.overhead_s) for run in samples.runs]
    if is_noise := any(least_s <= ceiling_s for least_s, _ in least):
        doubt = disturbance(samples.runs) or (
            "waiting for a core, or the spread between runs, could explain it"
        )
    elif any(least_s - overhead_s <= ceiling_s for least_s, overhead_s in least):
        doubt = "tracking could explain it; rerun=True times the test without it"
    elif any(run.was_traced for run in samples.runs):
        doubt = TRACED
    if doubt:
        message = f"The median step is over step_ms, {figures}, but {doubt}"
        return result("inconclusive", message, is_noise=is_noise)
    return result("fail", f"Step time budget (step_ms) exceeded: {figures}")


def _median_s(samples: Samples) -> float:
    return statistics.median(run.step_s for run in samples.runs)
