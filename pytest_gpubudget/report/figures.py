"""A measurement's main figures as a flat list, for the formats that hold only numbers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pytest_gpubudget.report.prediction import Json, card_of
from pytest_gpubudget.units import MIB


class Figure(NamedTuple):
    #: A name for programs, and one for people, which says what kind of figure a peak is.
    key: str
    title: str
    value: float
    unit: str


def kind_of(measurement: Json) -> str:
    if card := card_of(measurement):
        return f"predicted for {card}"
    return "measured" if measurement["memory"]["source"] == "measured" else "CPU tensor bytes"


def of(measurement: Json) -> Iterator[Figure]:
    """Smaller is better for all of them. One that is not known is left out."""
    memory, kind = measurement["memory"], kind_of(measurement)
    prefix = {"measured": "", "predicted": "predicted_", "cpu": "cpu_"}[memory["source"]]
    for metric in ("allocated", "reserved"):
        if (peak := memory[f"peak_{metric}_bytes"]) is not None:
            title = f"peak {metric}, {kind}"
            yield Figure(f"{prefix}peak_{metric}_mb", title, round(peak / MIB, 4), "MiB")
    if (step_ms := measurement["step_ms"]) is not None:
        if measurement["step_includes_tracking"]:
            yield Figure("tracked_step_ms", "step time, with tracking", round(step_ms, 4), "ms")
        else:
            yield Figure("step_ms", "step time", round(step_ms, 4), "ms")
    if work := measurement["work"]:
        yield Figure("operators", "operators", work["counts"]["operators"]["median"], "a step")
        yield Figure("flops", "FLOPs", work["counts"]["flops"]["median"], "a step")
    if (ranks := measurement["distributed"]) and ranks["collective_s"] is not None:
        milliseconds = round(ranks["collective_s"] * 1e3, 4)
        yield Figure("collective_ms", "time in collectives", milliseconds, "ms")
        yield Figure("bytes_sent", "bytes sent", ranks["bytes_sent"], "B a step")
