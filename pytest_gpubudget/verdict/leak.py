"""Step-by-step growth, held to the `leaks` keyword."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from pytest_gpubudget import trend
from pytest_gpubudget.details import LEAKING_HOST_BYTES, Leak
from pytest_gpubudget.diagnose.text import shortened
from pytest_gpubudget.model import Check, Measurement
from pytest_gpubudget.settings import Settings
from pytest_gpubudget.units import format_size
from pytest_gpubudget.verdict.against import Against

#: A leak that the baseline has is new again at this many times its rate.
_WORSE = 2


def is_judged(measurement: Measurement, settings: Settings) -> bool:
    return settings.leaks is not None and len(measurement.series) >= trend.LEAST_POINTS


def baseline_of(measurement: Measurement, old: Mapping[str, int] | None) -> dict[str, int]:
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
    measurement: Measurement, settings: Settings, old: Mapping[str, int] | None, against: Against
) -> tuple[Check | None, str | None]:
    """The check, and the warning about a leak that does not fail. `old` is None if not known."""
    leak, result = measurement.leak, partial(Check, "leak", measurement=measurement.name)
    if not is_judged(measurement, settings):
        if settings.leaks != "any":
            return None, None
        message = f"A leak cannot be seen in under {trend.LEAST_POINTS} sampled steps"
        return result("inconclusive", message), None
    if leak is None or leak.is_faint:
        return result("pass", f"No leak in {measurement.memory.window_steps} steps"), None

    rate = leak.bytes_per_step or 0
    before = None if old is None else old.get(leak.where, 0)
    result = partial(result, value=leak.bytes_per_step, reference=before)
    message = describe(leak, measurement, settings)
    if settings.leaks == "any":
        return result("fail", message), None
    # When a cycle is collected is a matter of chance, so the baseline may have missed it.
    if leak.nodes_per_step and not leak.is_cycle:
        return result("fail", f"{message}\nDetach what you keep, or keep .item()."), None
    if before is not None and (not before or rate > _WORSE * before) and not leak.is_cycle:
        return result(
            "fail", f"{message}\nIt is new since {against.name}.{against.to_accept}"
        ), None
    return result("pass", message), "; ".join(line.strip() for line in message.splitlines())


def describe(leak: Leak, measurement: Measurement, settings: Settings) -> str:
    memory, rate = measurement.memory, leak.bytes_per_step
    amount = f"{format_size(rate)} a step on the {leak.where}" if rate else ""
    if rate and leak.where == "device" and memory.prediction:
        amount += f", predicted for {memory.prediction.gpu}"
    if leak.nodes_per_step:
        graph = f"an autograd graph is kept ({leak.nodes_per_step:g} nodes a step)"
        amount = f"{amount}; {graph}" if amount else graph
    lines = [f"Memory leaks: {amount or 'more tensors in each step'}"]
    if leak.line:
        lines.append(f"  made by {leak.line}  {shortened(leak.source or '')}")
    if leak.holder:
        lines.append(f"  held by {leak.holder}")
    if leak.where == "device":
        budget, used = settings.budget_bytes, memory.peak(settings.metric)
    else:
        budget, used = settings.host_bytes, measurement.host.growth_bytes
    if rate and budget and used is not None and used < budget and not leak.is_cycle:
        lines.append(f"  the budget would be hit after {int((budget - used) / rate):,} more steps")
    return "\n".join(lines)
