"""Figures that only stand for the step's time, where that itself has improved.

Autocast adds operators and slows a CPU, and fused attention adds FLOPs. Neither is a regression.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pytest_gpubudget.model.baseline import ProfileBaseline
from pytest_gpubudget.model.checks import Check, Finding
from pytest_gpubudget.model.details import Profile
from pytest_gpubudget.model.gpu_time import COMPILED
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.model.thresholds import THRESHOLDS

#: The other counters fail even where they cost a small model nothing.
_PROXIES = {"operators", "flops", "bytes", "plain_flops", "transposes"}


def has_improved(measurement: Measurement, checks: Sequence[Check]) -> bool:
    """By the predicted time, if that is compared and has left nothing out; else by the measured."""
    if predicted := _predicted(measurement, checks):
        # The mean will do: a short last batch may gain nothing, or lose.
        is_shorter = predicted.verdict == "pass" and (predicted.change or 0) <= -THRESHOLDS.slowdown
        return is_shorter or predicted.verdict == "improved"
    own = (each for each in checks if each.measurement == measurement.name)
    return any((each.kind, each.verdict) == ("time", "improved") for each in own)


def _predicted(measurement: Measurement, checks: Sequence[Check]) -> Check | None:
    time = measurement.gpu_time
    if time is None or set(time.not_derived) - {COMPILED}:  # The kernels of those count.
        return None
    own = (each for each in checks if each.measurement == measurement.name)
    return next((each for each in own if each.kind == "gpu_time"), None)


def work(check: Check, measurement: Measurement, checks: Sequence[Check]) -> Check:
    """A wait costs a small model little, so to spare one it is enough not to be slower."""
    counters, predicted = check.finding.facts["counters"], _predicted(measurement, checks)
    if has_improved(measurement, checks):
        finding = Finding("work_outweighed", counters=counters)
    elif check.finding.facts["waits_less"] and predicted and predicted.verdict == "pass":
        finding = Finding("work_for_waits", counters=counters)
    else:
        return check
    if not all(map(_is_priced, counters)):
        return check
    return replace(check, verdict="pass", finding=finding, notes=())


def _is_priced(counter: Finding) -> bool:
    if (name := counter.facts.get("name")) in ("syncs", "gpu_syncs"):
        added: float = counter.facts["new"] - counter.facts["old"]
        return added <= THRESHOLDS.scalers_syncs
    return name in _PROXIES


def cpu_time(check: Check, now: Profile | None, old: ProfileBaseline | None) -> Check:
    """It still fails if most of the growth lies between operators, where no GPU helps."""
    if now is not None and old is not None and check.value and check.reference:
        slowest = Counter(now.operators_s).most_common(len(old.operators))
        between_s = now.step_s - sum(seconds for _, seconds in slowest)
        before_s = (sum(old.phases.values()) - sum(old.operators.values())) / 1e3
        if 2 * (between_s - before_s) > check.value - check.reference:
            return check
    finding = Finding("time_outweighed", slower=check.finding)
    return replace(check, verdict="inconclusive", finding=finding, notes=())
