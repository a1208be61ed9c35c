"""Figures against their ceilings: `mb`, `host_mb`, `step_ms`, and the size of the card."""

import statistics
from dataclasses import replace
from functools import partial

from pytest_gpubudget.gate.rules.evidence import TimedRuns, disturbance
from pytest_gpubudget.model.checks import Check, Finding
from pytest_gpubudget.model.measurement import Measurement, Memory, Metric
from pytest_gpubudget.model.settings import Settings
from pytest_gpubudget.model.thresholds import THRESHOLDS


def check_peak(measurement: Measurement, settings: Settings) -> Check | None:
    budget, memory, metric = settings.budget_bytes, measurement.memory, settings.metric
    if budget is None:
        return None
    peak = memory.peak(metric)
    check = partial(Check, "budget", measurement=measurement.name, value=peak, reference=budget)
    if peak is None:
        named = None if metric == "allocated" else metric
        return check("inconclusive", Finding("unchecked", metric=named, why=memory.why_no(metric)))
    limit, kind = budget + settings.tolerance.of(budget), kind_of(memory, metric)
    if (prediction := memory.prediction) is not None:
        least, most = peak - prediction.below_bytes, peak + prediction.above_bytes
        if least <= limit < most:
            return check("inconclusive", Finding("straddled", least=least, most=most, kind=kind))
    if peak > limit:
        notes = (Finding("tolerance", limit=limit),) if limit > budget else ()
        failed = check("fail", Finding("over_budget", kind=kind), notes=notes)
        return with_circumstances(failed, memory, peak - limit)
    if unseen := memory.incomplete or memory.elsewhere:
        return check("inconclusive", Finding("unchecked", metric=None, why=unseen))
    return check("pass", Finding("in_budget" if peak <= budget else "in_tolerance", kind=kind))


def check_fit(measurement: Measurement, settings: Settings) -> Check | None:
    """Only a failure is a check. On the default card, the summary warns instead."""
    memory, prediction = measurement.memory, measurement.memory.prediction
    if not settings.must_fit or prediction is None or prediction.fits is not False:
        return None
    peak, room = (
        memory.peak_reserved_bytes or memory.peak_allocated_bytes,
        prediction.gpu_memory_bytes,
    )
    size = (peak or 0) + prediction.context_bytes
    check = partial(Check, "budget", measurement=measurement.name, value=size, reference=room)
    misfit = Finding("misfit", gpu=prediction.gpu, size=size, room=room)
    if size > room >= size - prediction.below_bytes:
        return check("inconclusive", Finding("may_not_fit", misfit=misfit))
    failed = check("fail", Finding("does_not_fit", misfit=misfit))
    return with_circumstances(failed, memory, max(1, size - room))


def check_host(measurement: Measurement, settings: Settings) -> Check | None:
    budget, growth = settings.host_bytes, measurement.host.growth_bytes
    if budget is None:
        return None
    check = partial(Check, "budget", measurement=measurement.name, value=growth, reference=budget)
    if growth is None:
        return check("inconclusive", Finding("host_unreadable"))
    if growth > budget:
        return check("fail", Finding("over_host_budget"))
    return check("pass", Finding("in_host_budget"))


def kind_of(memory: Memory, metric: Metric) -> Finding:
    """What kind of figure a peak is."""
    gpu = memory.prediction and memory.prediction.gpu
    reason = "predicted_peak" if gpu else "cpu_peak" if memory.source == "cpu" else "measured_peak"
    return Finding(reason, metric=metric, gpu=gpu, worst=memory.worst)


def with_circumstances(failed: Check, memory: Memory, excess_bytes: float) -> Check:
    """Adds what is known of a peak that is too high. Earlier tests' doing is no failure."""
    notes = list(failed.notes)
    if memory.inherited_bytes >= excess_bytes:
        notes.append(Finding("inherited", size=memory.inherited_bytes))
        return replace(failed, verdict="inconclusive", notes=tuple(notes))
    if memory.window_steps > 1 and memory.peak_step is not None:
        notes.append(Finding("peak_step", step=memory.peak_step, steps=memory.window_steps))
    held = [Finding("fixture", name=name, size=size) for name, size in memory.fixture_bytes.items()]
    held += [Finding("used_tensors", size=memory.earlier_bytes)] if memory.earlier_bytes else []
    if largest := sorted(held, key=lambda each: -each.facts["size"])[:5]:
        notes.append(Finding("held_before", held=largest))
    if memory.prediction and memory.prediction.not_derived:
        notes.append(Finding("not_derived", names=memory.prediction.not_derived))
    return replace(failed, notes=tuple(notes))


def ceiling_needs_run(samples: TimedRuns, ceiling_s: float) -> bool:
    return len(samples.fresh) < THRESHOLDS.ceiling_runs and _median_s(samples) > ceiling_s


def check_ceiling(samples: TimedRuns, ceiling_s: float) -> Check:
    step_s = _median_s(samples)
    result = partial(Check, "budget", measurement=samples.name, value=step_s, reference=ceiling_s)
    if step_s <= ceiling_s:
        return result("pass", Finding("in_ceiling"))
    doubt: Finding | str | None = None
    least = [(min(run.step_s, run.least_s) * run.own_share, run.overhead_s) for run in samples.runs]
    if is_noise := any(least_s <= ceiling_s for least_s, _ in least):
        doubt = disturbance(samples.runs) or Finding("waiting")
    elif any(least_s - overhead_s <= ceiling_s for least_s, overhead_s in least):
        doubt = Finding("tracking")
    elif any(run.was_traced for run in samples.runs):
        doubt = Finding("traced")
    excess = step_s / ceiling_s - 1
    if doubt:
        finding = Finding("may_be_over_ceiling", excess=excess, doubt=doubt)
        return result("inconclusive", finding, is_noise=is_noise)
    notes = (Finding("not_timed_again", why=samples.error),) if samples.error else ()
    return result("fail", Finding("over_ceiling", excess=excess), notes=notes)


def _median_s(samples: TimedRuns) -> float:
    return statistics.median(run.step_s for run in samples.runs)
