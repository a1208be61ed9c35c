"""A measurement's main figures as a flat list, and what is said of those that are predicted."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pytest_gpubudget.model.units import MIB, counted, format_size
from pytest_gpubudget.report import causes

Json = Mapping[str, Any]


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
    if time := measurement["gpu_time"]:
        for key, title, seconds in (
            ("step", "step", time["step_s"]),
            ("busy", "work", time["busy_s"]),
        ):
            milliseconds = round(seconds[1] * 1e3, 4)
            yield Figure(f"predicted_gpu_{key}_ms", f"GPU {title}, {kind}", milliseconds, "ms")
    if work := measurement["work"]:
        yield Figure("operators", "operators", work["counts"]["operators"]["median"], "a step")
        yield Figure("flops", "FLOPs", work["counts"]["flops"]["median"], "a step")
    if (ranks := measurement["distributed"]) and ranks["collective_s"] is not None:
        milliseconds = round(ranks["collective_s"] * 1e3, 4)
        yield Figure("collective_ms", "time in collectives", milliseconds, "ms")
        yield Figure("bytes_sent", "bytes sent", ranks["bytes_sent"], "B a step")


def card_of(measurement: Json) -> str | None:
    prediction = measurement["memory"].get("prediction")
    return str(prediction["gpu"]) if prediction else None


def cards_in(document: Json) -> list[str | None]:
    """None stands for the peaks that are not predicted."""
    return list(dict.fromkeys(card_of(m) for t in document["tests"] for m in t["measurements"]))


def needs(memory: Json) -> int:
    """The bytes of the card that it takes, with the CUDA context."""
    peak = memory["peak_reserved_bytes"] or memory["peak_allocated_bytes"]
    return int(peak + memory["prediction"]["context_bytes"])


def misfit(measurement: Json) -> str | None:
    memory = measurement["memory"]
    if not card_of(measurement) or memory["prediction"]["fits"] is not False:
        return None
    room = memory["prediction"]["gpu_memory_bytes"]
    return causes.misfit(memory["prediction"]["gpu"], needs(memory), room)


def prediction_lines(document: Json) -> Iterator[str]:
    by_card: dict[str, list[list[Json]]] = {}
    not_derived: Counter[str] = Counter()
    for test in document["tests"]:
        memories = [m["memory"] for m in test["measurements"] if card_of(m)]
        if memories := [memory for memory in memories if memory["prediction"]["fits"] is not None]:
            by_card.setdefault(memories[0]["prediction"]["gpu"], []).append(memories)
        not_derived.update({name: 1 for m in memories for name in m["prediction"]["not_derived"]})
    for card, tests in by_card.items():
        fitting = sum(all(memory["prediction"]["fits"] for memory in test) for test in tests)
        most = max((memory for test in tests for memory in test), key=needs)
        yield (
            f"Predicted for {card}: {fitting} of {counted(len(tests), 'test')} "
            f"{'fits' if fitting == 1 else 'fit'} the card. The largest needs "
            f"{format_size(needs(most))} of {format_size(most['prediction']['gpu_memory_bytes'])}, "
            "with the allocator's cache and the CUDA context."
        )
    if not_derived:
        names = ", ".join(f"{name} ({counted(n, 'test')})" for name, n in not_derived.items())
        yield f"Not derived, so the real peak may differ: {names}."
