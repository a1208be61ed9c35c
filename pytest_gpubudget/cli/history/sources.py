"""Each figure's points, from a folder of reports or from the commits to a baseline folder."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from pytest_gpubudget.baselines.format import LIMITS, decode
from pytest_gpubudget.cli.history.cases import Cases
from pytest_gpubudget.cli.history.series import History, Series
from pytest_gpubudget.gate.reports import memory_kind
from pytest_gpubudget.gate.rules import few_runs, gpu_time
from pytest_gpubudget.model.baseline import (
    KINDS,
    Baseline,
    FileKind,
    MemoryBaseline,
)
from pytest_gpubudget.model.errors import BaselineError, ReportError, SettingError
from pytest_gpubudget.model.measurement import Measurement, Numbered
from pytest_gpubudget.model.settings import Settings
from pytest_gpubudget.report import loading
from pytest_gpubudget.report.summary import completed, label_of
from pytest_gpubudget.system.git import git

_DEFAULTS = Settings()


def is_baseline_folder(folder: Path) -> bool:
    return any(any((folder / kind).glob("*/**/*.json")) for kind in KINDS)


class _Figure(NamedTuple):
    """A call of one of History's methods, which waits until its test's last id is known."""

    add: Callable[..., None]
    nodeid: str
    #: Of its measurement.
    name: str
    figure: str
    environment: str
    arguments: tuple[Any, ...]


class _Stage(NamedTuple):
    """What one report or commit gives."""

    at: tuple[str, str]
    figures: list[_Figure]
    numbered: Mapping[str, Numbered | None]


def _history(stages: Sequence[_Stage], skipped: list[str]) -> History:
    history, cases = History(count=len(stages), skipped=skipped), Cases()
    names = [cases.names(stage.numbered, stage.at[0]) for stage in reversed(stages)]
    for stage, name_of in zip(stages, reversed(names), strict=True):
        for each in stage.figures:
            label = label_of({"nodeid": name_of[each.nodeid]}, each.name)
            key = Series(label, each.figure, each.environment)
            each.add(history, key, stage.at, *each.arguments)
    return history


def from_reports(folder: Path) -> History:
    """In the order of their dates. Only one report is in memory at a time."""
    found, skipped = [], []
    for path in sorted(folder.rglob("*.json")):
        try:
            report = loading.load(path)
        except ReportError as error:
            skipped.append(str(error))
            continue
        name = path.relative_to(folder).as_posix()
        when = datetime.fromisoformat(report["date"]).timestamp() if report["date"] else 0
        figures: list[_Figure] = []
        numbered = {}
        for test, entry in completed(report):
            each = loading.measurement_of(entry)
            numbered[test["nodeid"]] = each.numbered
            figures += _of_measurement(test, each, report["environment"])
        found.append((when, name, report["commit"], figures, numbered))
    are_several = len({commit for _, _, commit, _, _ in found}) > 1
    stages = [
        _Stage((commit[:7], name) if commit and are_several else (name, ""), figures, numbered)
        for _, name, commit, figures, numbered in sorted(found, key=lambda each: each[:2])
    ]
    return _history(stages, skipped)


def _of_measurement(
    test: Mapping[str, Any], each: Measurement, environment: Mapping[str, Any]
) -> Iterator[_Figure]:
    settings, of = loading.settings_of(test), (test["nodeid"], each.name)
    peak = each.memory.peak(settings.metric) or each.memory.peak_allocated_bytes
    parts = each.composition.categories if each.composition else {}
    figures = peak, parts, each.work.counts if each.work else {}
    kind = memory_kind(each, environment)
    yield _Figure(History.add_memory, *of, "memory", kind, (figures, settings))
    if each.gpu_time is not None:
        time = gpu_time.baseline_of(each.gpu_time, environment["torch"])
        yield _Figure(History.add_gpu_time, *of, "gpu_time", kind, (time, settings))
    if times := few_runs.as_baseline(each, environment["torch"]):
        hardware = environment["time_key"] or "unknown hardware"
        phases = each.profile.phases_s if each.profile else {}
        yield _Figure(History.add_time, *of, "time", hardware, (times, phases, settings))


def from_git(folder: Path) -> History:
    """Along the first parents of HEAD. A test has a point wherever its entry changed."""
    stages, skipped = [], []
    log = git(folder, "log", "--first-parent", "--reverse", "-z", "--format=%H %cs %s", "--", ".")
    if git(folder, "rev-parse", "--is-shallow-repository").strip() == "true":
        skipped.append("This is a shallow clone: `git fetch --unshallow` gets older commits")
    blobs: dict[str, str] = {}
    entries: dict[tuple[str, ...], Baseline] = {}
    numbered: dict[str, Numbered | None] = {}  # Only memory baselines say.
    for line in filter(None, log.split("\0")):
        commit, _, about = line.partition(" ")
        figures: list[_Figure] = []
        for kind, path, blob, size in _files(folder, commit):
            if blobs.get(path) == blob:
                continue
            blobs[path] = blob
            try:
                LIMITS.check_size(size)
                file = decode(os.fsencode(git(folder, "cat-file", "blob", blob)), kind)
            except (BaselineError, SettingError, ValueError) as error:
                skipped.append(f"Cannot use {path} in {commit[:7]}: {error}")
                continue
            for test, entry in file.tests.items():
                for name, baseline in entry.items():
                    key = f"{file.module}::{test}", name, kind, path.split("/")[1]
                    if entries.get(key) != baseline:
                        entries[key] = baseline
                        figures += _of_baseline(key, baseline)
                        if isinstance(baseline, MemoryBaseline):
                            numbered[key[0]] = baseline.numbered
        cases = {each.nodeid: numbered.get(each.nodeid) for each in figures}
        stages.append(_Stage((commit[:7], about), figures, cases))
    return _history(stages, skipped)


def _files(folder: Path, commit: str) -> Iterator[tuple[FileKind, str, str, int]]:
    for line in filter(None, git(folder, "ls-tree", "-rlz", commit, "--", ".").split("\0")):
        facts, _, path = line.partition("\t")
        _, what, blob, size = facts.split()
        for kind in KINDS:
            if what == "blob" and path.startswith(f"{kind}/") and path.endswith(".json"):
                yield kind, path, blob, int(size)


def _of_baseline(key: tuple[str, str, str, str], baseline: Baseline) -> Iterator[_Figure]:
    if isinstance(baseline, MemoryBaseline):
        parts = baseline.composition.categories if baseline.composition else {}
        counts = baseline.work.counts if baseline.work else {}
        figures = baseline.peak_allocated_bytes, parts, counts
        yield _Figure(History.add_memory, *key, (figures, _DEFAULTS))
        if baseline.gpu_time is not None:
            yield _Figure(History.add_gpu_time, *key, (baseline.gpu_time, _DEFAULTS))
    else:
        phases = baseline.profile.phases if baseline.profile else {}
        yield _Figure(History.add_time, *key, (baseline, phases, _DEFAULTS))
