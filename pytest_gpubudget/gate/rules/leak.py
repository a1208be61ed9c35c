"""Step-by-step growth, held to the `leaks` keyword."""

from collections.abc import Iterator
from functools import partial
from typing import Literal

from pytest_gpubudget.model.checks import Check, Finding
from pytest_gpubudget.model.details import LEAKING_HOST_BYTES, Leak
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.model.settings import Settings
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.stats import trend

Rates = dict[Literal["device", "host"], int]


def is_judged(measurement: Measurement, settings: Settings) -> bool:
    return settings.leaks is not None and len(measurement.series) >= trend.LEAST_POINTS


def baseline_of(measurement: Measurement, old: Rates | None) -> Rates:
    """Bytes a step by where they leak; the old figure if it did not really change."""
    if (leak := measurement.leak) is None or leak.is_cycle:
        # Host memory may be noticed in one run and not in the next.
        return {
            where: rate
            for where, rate in (old or {}).items()
            if where == "host" and rate < LEAKING_HOST_BYTES
        }
    rate = max(1, round(leak.bytes_per_step or 0))
    before = (old or {}).get(leak.where, 0)
    return {leak.where: before if before / 1.5 <= rate <= before * 1.5 else rate}


def check(
    measurement: Measurement, settings: Settings, old: Rates | None
) -> tuple[Check | None, Finding | None]:
    """The check, and the warning about a leak that does not fail. `old` is None if not known."""
    leak, result = measurement.leak, partial(Check, "leak", measurement=measurement.name)
    if not is_judged(measurement, settings):
        few = result("inconclusive", Finding("too_few_samples", least=trend.LEAST_POINTS))
        return few if settings.leaks == "any" else None, None
    if leak is None or leak.is_faint:
        return result("pass", Finding("no_leak", steps=measurement.memory.window_steps)), None
    rate, before = leak.bytes_per_step or 0, None if old is None else old.get(leak.where, 0)
    prediction = measurement.memory.prediction if leak.where == "device" else None
    finding = Finding("leaks", leak=leak, gpu=prediction and prediction.gpu)
    result = partial(result, finding=finding, value=leak.bytes_per_step, reference=before)
    notes = tuple(_causes(leak, measurement, settings))
    if settings.leaks == "any":
        return result("fail", notes=notes), None
    # When a cycle is collected is a matter of chance, so the baseline may have missed it.
    if not leak.is_cycle:
        if leak.nodes_per_step:
            return result("fail", notes=(*notes, Finding("detach"))), None
        if before is not None and (not before or rate > THRESHOLDS.worse_leak * before):
            return result("fail", notes=(*notes, Finding("new_leak"))), None
    return result("pass", notes=notes), Finding("known_leak", parts=(finding, *notes))


def _causes(leak: Leak, measurement: Measurement, settings: Settings) -> Iterator[Finding]:
    if leak.line:
        yield Finding("made_by", line=leak.line, source=leak.source or "")
    if leak.holder:
        yield Finding("held_by", holder=leak.holder)
    if leak.where == "device":
        budget, used = settings.budget_bytes, measurement.memory.peak(settings.metric)
    else:
        budget, used = settings.host_bytes, measurement.host.growth_bytes
    if leak.bytes_per_step and budget and used is not None and used < budget and not leak.is_cycle:
        yield Finding("budget_ahead", steps=int((budget - used) / leak.bytes_per_step))
