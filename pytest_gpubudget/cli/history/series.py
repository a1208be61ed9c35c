"""The series that each figure belongs to, and its points there."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_gpubudget.cli.history.trends import Point
from pytest_gpubudget.model.baseline import (
    GpuTimeBaseline,
    TimeBaseline,
)
from pytest_gpubudget.model.measurement import Count
from pytest_gpubudget.model.settings import Settings
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.model.units import Margin
from pytest_gpubudget.stats import pace, ttest

#: How the key of a time begins unless a GPU's name comes first.
_CPU_KEYS = ("linux", "darwin", "windows")


class Series(NamedTuple):
    label: str
    #: memory, time, gpu_time, gpu_work, operators or flops.
    figure: str
    #: Figures of another kind or from other hardware are a series of their own.
    environment: str


@dataclass
class History:
    """The points of each series, as they are read."""

    points: dict[Series, list[Point]] = field(default_factory=dict)
    #: From which change the gate fails, by the latest settings.
    margins: dict[Series, Margin] = field(default_factory=dict)
    #: How many reports or commits were read, and why each other file was not.
    count: int = 0
    skipped: list[str] = field(default_factory=list)
    _first_times: dict[Series, TimeBaseline] = field(default_factory=dict)
    _first_models: dict[Series, str] = field(default_factory=dict)

    def _add(self, key: Series, point: Point, margin: Margin) -> None:
        if point.value > 0:
            self.points.setdefault(key, []).append(point)
            self.margins[key] = margin

    def add_memory(
        self,
        key: Series,
        at: tuple[str, str],
        figures: tuple[int | None, Mapping[Any, int], Mapping[str, Count]],
        settings: Settings,
    ) -> None:
        peak, parts, counts = figures
        self._add(key, Point(at[0], peak or 0, parts, about=at[1]), settings.margin("memory"))
        for name in ("operators", "flops") if counts else ():
            point = Point(at[0], counts[name].median, about=at[1])
            self._add(key._replace(figure=name), point, settings.margin(name))

    def add_gpu_time(
        self, key: Series, at: tuple[str, str], time: GpuTimeBaseline, settings: Settings
    ) -> None:
        """Times from other rules, or other figures for the card, are a series of their own."""
        if self._first_models.setdefault(key, time.model) != time.model:
            key = key._replace(environment=f"{key.environment}, model {time.model}")
        for index, (figure, spread) in enumerate(
            (("gpu_work", time.busy_s), ("gpu_time", time.step_s))
        ):
            parts = {reason.replace("_", " "): ms[index] for reason, ms in time.reasons.items()}
            point = Point(at[0], spread.median, parts, about=at[1])
            self._add(key._replace(figure=figure), point, settings.margin(figure))

    def add_time(
        self,
        key: Series,
        at: tuple[str, str],
        times: TimeBaseline,
        phases: Mapping[Any, float],
        settings: Settings,
    ) -> None:
        """At the pace of the first point's machine."""
        if times.disturbed or times.coarse:
            return
        if times.is_narrowed:
            key = key._replace(environment=f"{key.environment}, on one thread")
        first = self._first_times.setdefault(key, times)
        moved = pace.moved_parts(first, times.threads, times.torch, times.reference_version)
        then = {part: ms / 1e3 for part, ms in first.reference_ms.items() if part not in moved}
        now = {part: ms / 1e3 for part, ms in times.reference_ms.items()}
        its_pace = pace.pace(now, then, first.weights) ** pace.FOLLOWED
        busy = (
            times.busy if times.busy is not None else float(key.environment.startswith(_CPU_KEYS))
        )
        step_s = pace.rescale(ttest.centre(times.runs_ms) / 1e3, busy, its_pace)
        point = Point(at[0], step_s, phases, len(times.runs_ms) < THRESHOLDS.runs // 2, at[1])
        self._add(key, point, settings.margin("time"))
