"""What the summary says about predicted peaks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from pytest_gpubudget.units import counted, format_size

Json = Mapping[str, Any]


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
    size, room = needs(memory), memory["prediction"]["gpu_memory_bytes"]
    why = f"of {format_size(room)}" if size > room else "and the allocator's settings allow less"
    return (
        f"does not fit the {card_of(measurement)}: predicted to need {format_size(size)} {why}, "
        "CUDA context included"
    )


def lines(document: Json) -> Iterator[str]:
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
