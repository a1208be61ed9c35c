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
    own = {each.kind: each for each in checks if each.measurement == measurement.name}
    time = measurement.gpu_time
    is_whole = time is not None and set(time.not_derived) <= {COMPILED}  # Their kernels count.
    if is_whole and (predicted := own.get("gpu_time")):
        # The mean will do: a short last batch may gain nothing, or lose.
        is_shorter = predicted.verdict == "pass" and (predicted.change or 0) <= -THRESHOLDS.slowdown
        return is_shorter or predicted.verdict == "improved"
    return "time" in own and own["time"].verdict == "improved"


def work(check: Check) -> Check:
    counters = check.finding.facts["counters"]
    if not all(map(_is_priced, counters)):
        return check
    finding = Finding("work_outweighed", counters=counters)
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
