"""What reports say and draw of the predicted GPU time."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from pytest_gpubudget.model.gpu_time import Stretch
from pytest_gpubudget.model.units import counted, format_duration
from pytest_gpubudget.report.figures import Json, card_of


class Piece(NamedTuple):
    """A stretch of the timeline, in per cent of the step."""

    left: float
    width: float
    title: str
    is_waiting: bool


def sentence(measurement: Json) -> str | None:
    """The predicted step with its range, and what bounds it."""
    if (time := measurement.get("gpu_time")) is None:
        return None
    step_s, busy_s = time["step_s"][1], time["busy_s"][1]
    text = f"Predicted for {time['gpu']}: {format_duration(step_s)} a step"
    if None not in (ends := (time["least_s"], time["most_s"])):
        text += f" (likely {' to '.join(map(format_duration, ends))})"
    bound = ", so the host holds it up" if busy_s < time["host_s"] else ""
    return f"{text}. The card works for {format_duration(busy_s)}{bound}."


def lines(document: Json) -> Iterator[str]:
    """Accounts for the times that are incomplete, and for those that are missing."""
    not_derived: Counter[str] = Counter()
    for test in document["tests"]:
        times = filter(None, (each.get("gpu_time") for each in test["measurements"]))
        not_derived.update({name: 1 for time in times for name in time["not_derived"]})
    if not_derived:
        names = ", ".join(f"{name} ({counted(n, 'test')})" for name, n in not_derived.items())
        yield f"Not derived, so the real GPU step may differ: {names}."
    measurements = (each for test in document["tests"] for each in test["measurements"])
    for card in dict.fromkeys(card_of(each) for each in measurements if _lacks_speeds(each)):
        yield (
            f"No GPU step is predicted for {card}, as its line in gpubudget_cards has no speeds. "
            "`gpubudget selfcheck` on that card prints them."
        )


def _lacks_speeds(measurement: Json) -> bool:
    return bool((measurement["memory"].get("prediction") or {}).get("lacks_speeds"))


def stretches(measurement: Json) -> list[Stretch]:
    time = measurement.get("gpu_time")
    return [Stretch(*each) for each in time["timeline"]] if time else []


def lanes(measurement: Json) -> dict[str, list[Piece]]:
    found, by_lane = stretches(measurement), dict[str, list[Piece]]()
    whole_s = max((each.end_s for each in found), default=0) or 1
    for lane, name, start_s, end_s, is_waiting in found:
        title = f"{name}: {format_duration(end_s - start_s)}"
        left, width = (round(100 * s / whole_s, 2) for s in (start_s, end_s - start_s))
        by_lane.setdefault(lane, []).append(Piece(left, width, title, is_waiting))
    return by_lane
