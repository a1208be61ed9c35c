"""A predicted peak against a baseline that other rules of prediction made."""

from __future__ import annotations

from dataclasses import replace

from pytest_gpubudget.model import Check, Measurement, MemoryBaseline
from pytest_gpubudget.settings import Settings
from pytest_gpubudget.verdict import memory
from pytest_gpubudget.verdict.against import Against

RECORD_AGAIN = (
    "the baseline is from other rules of prediction, so only a much larger model can fail: "
    "record it again with --update-baselines"
)
TIME_AGAIN = (
    "time is not gated, as its baseline was taken without the predicted GPU: "
    "record it again with --update-baselines"
)
#: Rules decide what is saved and for how long, but hardly how large the model is.
_MUCH_LARGER = 1.5


def differ(measurement: Measurement, baseline: MemoryBaseline) -> bool:
    prediction = measurement.memory.prediction
    return prediction is not None and prediction.rules != (baseline.rules or 1)


def check_growth(
    measurement: Measurement, settings: Settings, baseline: MemoryBaseline, against: Against
) -> Check | None:
    """None if the rules could explain the change."""
    check = memory.check_growth(measurement, settings, baseline, against)
    if check is None or check.verdict == "pass":
        return check
    what, ratio = _size_of_the_model(measurement, baseline)
    if check.verdict != "fail" or ratio < _MUCH_LARGER:
        return None
    note = f"The rules of prediction have changed too, but {what} are ×{ratio:.1f}."
    return replace(check, message=f"{check.message}\n{note}")


def _size_of_the_model(measurement: Measurement, old: MemoryBaseline) -> tuple[str, float]:
    now, then = (
        each.composition.categories.get("parameters", 0) if each.composition else 0
        for each in (measurement, old)
    )
    if then:
        return "the model's parameters", now / then
    if measurement.work and old.work and (flops := old.work.counts["flops"].median):
        return "a step's FLOPs", measurement.work.counts["flops"].median / flops
    return "", 1.0
