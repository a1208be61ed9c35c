"""A history as a table, as a page of plots, and as JSON."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import NamedTuple

from tabulate import tabulate

from pytest_gpubudget.cli.history.series import History, Series
from pytest_gpubudget.cli.history.trends import Analysis, Point, analyse
from pytest_gpubudget.model.units import MIB, counted, format_change, format_duration, format_size
from pytest_gpubudget.report import charts, pages
from pytest_gpubudget.report.terminal import inert, shown_label

_TIMES = ("time", "gpu_time", "gpu_work")
_UNITS = {"memory": ("MiB", MIB), "flops": ("GFLOP", 1e9), **dict.fromkeys(_TIMES, ("ms", 1e-3))}
_WORST_FIRST = ("degrading", "improving", "stable")
_BLOCKS, _SPARKS = "▁▂▃▄▅▆▇█", 20


class Row(NamedTuple):
    key: Series
    points: Sequence[Point]
    analysis: Analysis


def rows(history: History) -> list[Row]:
    """Counters are shown only where they moved."""
    found = (Row(key, ps, analyse(ps, history.margins[key])) for key, ps in history.points.items())
    shown = (
        row
        for row in found
        if row.key.figure in ("memory", "time", "gpu_time")
        or row.analysis.steps
        or row.analysis.drift
    )
    return sorted(shown, key=lambda row: (_WORST_FIRST.index(row.analysis.trend), row.key))


def summary(found: Sequence[Row], source: str) -> str:
    trends = Counter[str](row.analysis.trend for row in found)
    counts = ", ".join(f"{trends[trend]} {trend}" for trend in _WORST_FIRST if trends[trend])
    return f"{counted(len(found), 'figure')} from {source}: {counts}."


def table(found: Sequence[Row]) -> Iterator[str]:
    headers = ("test", "figure", "points", "first", "last", "change", "trend", "bottleneck")
    cells = [
        [
            *(shown_label(row.key.label), inert(_figure(row.key, found)), _sparkline(row.points)),
            *(_amount(row.key, row.points[end].value) for end in (0, -1)),
            format_change(row.analysis.change) if len(row.points) > 1 else "-",
            row.analysis.trend,
            inert(" → ".join(row.analysis.bottlenecks.values()) or "-"),
        ]
        for row in found
    ]
    alignment = ("left", "left", "left", "right", "right", "right", "left", "left")
    yield from tabulate(cells, headers, colalign=alignment, disable_numparse=True).splitlines()
    for row in found:
        if remarks := list(_remarks(row)):
            yield from ("", f"{shown_label(row.key.label)}, {inert(_figure(row.key, found))}")
            yield from (f"  - {inert(remark)}" for remark in remarks)


def _figure(key: Series, found: Sequence[Row] = ()) -> str:
    """The hardware of a time is named only if there are several."""
    first = next((row.key.environment for row in found if row.key.figure == "time"), None)
    is_plain = key.figure == "time" and key.environment == first
    return key.figure if is_plain else f"{key.figure}, {key.environment}"


def _amount(key: Series, value: float) -> str:
    if key.figure in _TIMES:
        return format_duration(value)
    return format_size(value) if key.figure == "memory" else f"{value:,.0f}"


def _sparkline(points: Sequence[Point]) -> str:
    count = min(len(points), _SPARKS)
    values = [points[n * (len(points) - 1) // max(1, count - 1)].value for n in range(count)]
    span = max(max(values) - min(values), max(values) / 5)
    return "".join(_BLOCKS[round(7 * (value - min(values)) / span)] for value in values)


def _remarks(row: Row) -> Iterator[str]:
    key, points, analysis = row

    def at(index: int) -> str:
        return points[index].label + (f" ({about})" if (about := points[index].about) else "")

    for index, change in analysis.steps.items():
        ends = " → ".join(_amount(key, points[n].value) for n in (index - 1, index))
        yield f"stepped by {format_change(change)} at {at(index)}: {ends}"
    if analysis.drift is not None:
        yield (
            f"drifted by {format_change(analysis.drift)} from {points[0].label} to "
            f"{points[-1].label}, in changes that each stayed within the gate's margin"
        )
    for index, name in list(analysis.bottlenecks.items())[1:]:
        yield f"the bottleneck became {name} at {at(index)}"


def page(found: Sequence[Row], source: str) -> str:
    plots = []
    for row in found:
        unit, scale = _UNITS.get(row.key.figure, ("", 1))
        labels, values = [p.label for p in row.points], [p.value / scale for p in row.points]
        remarks = list(_remarks(row))
        if len(names := list(row.analysis.bottlenecks.values())) == 1:
            remarks.append(f"the bottleneck stays {names[0]}")
        plots.append(
            {
                "label": row.key.label,
                "figure": _figure(row.key),
                "trend": row.analysis.trend,
                "chart": charts.line(labels, values, list(row.analysis.steps), unit),
                "remarks": remarks,
            }
        )
    return pages.render("history.html", summary=summary(found, source), plots=plots)


def as_json(found: Sequence[Row]) -> str:
    series = [
        {
            "test": key.label,
            "figure": key.figure,
            "environment": key.environment,
            "points": [{"at": point.label, "value": point.value} for point in points],
            **asdict(analysis),
            "steps": [{"at": points[n].label, "change": c} for n, c in analysis.steps.items()],
            "bottlenecks": [
                {"at": points[n].label, "name": b} for n, b in analysis.bottlenecks.items()
            ],
        }
        for key, points, analysis in found
    ]
    return json.dumps({"schema": 1, "series": series}, indent=2) + "\n"
