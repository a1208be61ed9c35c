"""Each figure's points, from a folder of reports or from the commits to a baseline folder."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from pytest_gpubudget.baselines.format import LIMITS, decode
from pytest_gpubudget.cli.history.trends import Point
from pytest_gpubudget.gate.reports import memory_kind
from pytest_gpubudget.gate.rules import few_runs, gpu_time
from pytest_gpubudget.model.baseline import (
    KINDS,
    Baseline,
    FileKind,
    GpuTimeBaseline,
    MemoryBaseline,
    TimeBaseline,
)
from pytest_gpubudget.model.errors import BaselineError, ReportError, SettingError
from pytest_gpubudget.model.measurement import Count
from pytest_gpubudget.model.settings import Settings
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.model.units import Margin
from pytest_gpubudget.report import loading
from pytest_gpubudget.report.summary import completed, label_of
from pytest_gpubudget.stats import pace, ttest
from pytest_gpubudget.system.git import git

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


def is_baseline_folder(folder: Path) -> bool:
    return any(any((folder / kind).glob("*/**/*.json")) for kind in KINDS)


def from_reports(folder: Path) -> History:
    """In the order of their dates. Only one report is in memory at a time."""
    history, found = History(), []
    for path in sorted(folder.rglob("*.json")):
        try:
            report = loading.load(path)
        except ReportError as error:
            history.skipped.append(str(error))
            continue
        name = path.relative_to(folder).as_posix()
        when = datetime.fromisoformat(report["date"]).timestamp() if report["date"] else 0
        found.append((when, name, report["commit"], list(_figures(report))))
    commits = [commit for _, _, commit, _ in found]
    for _, name, commit, figures in sorted(found, key=lambda each: each[:2]):
        at = (commit[:7], name) if commit and len(set(commits)) > 1 else (name, "")
        for add, key, *rest in figures:
            add(history, key, at, *rest)
    history.count = len(found)
    return history


def _figures(report: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    environment = report["environment"]
    for test, entry in completed(report):
        each, settings = loading.measurement_of(entry), loading.settings_of(test)
        label = label_of(test, each.name)
        peak = each.memory.peak(settings.metric) or each.memory.peak_allocated_bytes
        parts = each.composition.categories if each.composition else {}
        figures = peak, parts, each.work.counts if each.work else {}
        yield (
            History.add_memory,
            Series(label, "memory", memory_kind(each, environment)),
            figures,
            settings,
        )
        if each.gpu_time is not None:
            key = Series(label, "gpu_time", memory_kind(each, environment))
            time = gpu_time.baseline_of(each.gpu_time, environment["torch"])
            yield History.add_gpu_time, key, time, settings
        if times := few_runs.as_baseline(each, environment["torch"]):
            key = Series(label, "time", environment["time_key"] or "unknown hardware")
            phases = each.profile.phases_s if each.profile else {}
            yield History.add_time, key, times, phases, settings


def from_git(folder: Path) -> History:
    """Along the first parents of HEAD. A test has a point wherever its entry changed."""
    history = History()
    log = git(folder, "log", "--first-parent", "--reverse", "-z", "--format=%H %cs %s", "--", ".")
    if git(folder, "rev-parse", "--is-shallow-repository").strip() == "true":
        history.skipped.append(
            "This is a shallow clone: `git fetch --unshallow` gets older commits"
        )
    blobs: dict[str, str] = {}
    entries: dict[Series, Baseline] = {}
    for line in filter(None, log.split("\0")):
        commit, _, about = line.partition(" ")
        history.count += 1
        for kind, path, blob, size in _files(folder, commit):
            if blobs.get(path) == blob:
                continue
            blobs[path] = blob
            try:
                LIMITS.check_size(size)
                file = decode(os.fsencode(git(folder, "cat-file", "blob", blob)), kind)
            except (BaselineError, SettingError, ValueError) as error:
                history.skipped.append(f"Cannot use {path} in {commit[:7]}: {error}")
                continue
            for test, entry in file.tests.items():
                for name, baseline in entry.items():
                    label = label_of({"nodeid": f"{file.module}::{test}"}, name)
                    key = Series(label, kind, path.split("/")[1])
                    if entries.get(key) != baseline:
                        entries[key] = baseline
                        _add_baseline(history, key, (commit[:7], about), baseline)
    return history


def _files(folder: Path, commit: str) -> Iterator[tuple[FileKind, str, str, int]]:
    for line in filter(None, git(folder, "ls-tree", "-rlz", commit, "--", ".").split("\0")):
        facts, _, path = line.partition("\t")
        _, what, blob, size = facts.split()
        for kind in KINDS:
            if what == "blob" and path.startswith(f"{kind}/") and path.endswith(".json"):
                yield kind, path, blob, int(size)


def _add_baseline(history: History, key: Series, at: tuple[str, str], baseline: Baseline) -> None:
    if isinstance(baseline, MemoryBaseline):
        parts = baseline.composition.categories if baseline.composition else {}
        counts = baseline.work.counts if baseline.work else {}
        history.add_memory(key, at, (baseline.peak_allocated_bytes, parts, counts), Settings())
        if baseline.gpu_time is not None:
            history.add_gpu_time(key, at, baseline.gpu_time, Settings())
    else:
        phases = baseline.profile.phases if baseline.profile else {}
        history.add_time(key, at, baseline, phases, Settings())
