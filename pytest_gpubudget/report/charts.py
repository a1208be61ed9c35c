"""The geometry of the pages' charts. The templates draw it as SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

WIDTH, HEIGHT = 560, 200
LEFT, RIGHT, TOP, BOTTOM = 52, 550, 10, 178


@dataclass
class Chart:
    unit: str
    #: Positions with their labels.
    y_ticks: list[tuple[float, str]]
    x_ticks: list[tuple[float, str]]
    #: By name: the points of a polygon.
    areas: dict[str, str] = field(default_factory=dict)
    line: str = ""
    #: Position, label, and whether it stands out.
    dots: list[tuple[float, float, str, bool]] = field(default_factory=list)
    limit: float | None = None


def stacked(
    steps: Sequence[int], layers: Mapping[str, Sequence[float]], limit: float | None, unit: str
) -> Chart:
    """A value holds from the step before it to its own."""
    totals = [sum(column) for column in zip(*layers.values(), strict=True)]
    y, y_ticks = _axis(0, max(*totals, limit or 0))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / max(*steps, 1), 1)

    def outline(heights: Sequence[float]) -> list[str]:
        edges = zip([0, *steps], steps, heights, strict=False)
        return [f"{x(step)},{y(height)}" for start, end, height in edges for step in (start, end)]

    marked = [int(step) for step in _round_numbers(0, max(*steps, 1)) if step == int(step)]
    x_ticks = [(x(step - 0.5), str(step)) for step in {1, *marked} if 0 < step <= steps[-1]]
    chart = Chart(unit, y_ticks, sorted(x_ticks), limit=None if limit is None else y(limit))
    below = [0.0] * len(steps)
    for name, values in layers.items():
        above = [base + value for base, value in zip(below, values, strict=True)]
        chart.areas[name] = " ".join([*outline(above), *reversed(outline(below))])
        below = above
    return chart


def line(labels: Sequence[str], values: Sequence[float], marked: Sequence[int], unit: str) -> Chart:
    """The axis spans at least a fifth of the figure, so that noise looks as small as it is."""
    room = max(0.0, max(values) / 5 - (max(values) - min(values))) / 2
    y, y_ticks = _axis(max(0.0, min(values) - room), max(values) + room)
    xs = [round(LEFT + (RIGHT - LEFT) * (n + 0.5) / len(values), 1) for n in range(len(values))]
    every = math.ceil(len(values) / 6)
    chart = Chart(unit, y_ticks, [(xs[n], labels[n][:12]) for n in range(0, len(values), every)])
    chart.line = " ".join(f"{x},{y(value)}" for x, value in zip(xs, values, strict=True))
    chart.dots = [
        (xs[n], y(value), f"{labels[n]}: {value:,.2f} {unit}", n in marked)
        for n, value in enumerate(values)
    ]
    return chart


def _axis(low: float, high: float) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    ticks = _round_numbers(low, high + (high - low) / 20 if high > low else low + 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)

    return y, [(y(tick), f"{tick:,.6g}") for tick in ticks]


def _round_numbers(low: float, high: float) -> list[float]:
    """Up to about six, which enclose both."""
    power = 10 ** math.floor(math.log10((high - low) / 5))
    stride = next(power * n for n in (1, 2, 5, 10, 20) if power * n * 5 >= high - low)
    return [n * stride for n in range(math.floor(low / stride), math.ceil(high / stride) + 1)]
