"""Judging a test against its stored baselines, or recording them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pytest_gpubudget.baselines.format import Entry, FileKind
from pytest_gpubudget.baselines.store import Key, Store
from pytest_gpubudget.diagnose import time
from pytest_gpubudget.errors import BaselineError
from pytest_gpubudget.gate.common import Judgement, Trial
from pytest_gpubudget.model import Check, Measurement, MemoryBaseline, TimeBaseline
from pytest_gpubudget.verdict import memory, rules, timing, work


def key_for(kind: FileKind, environment: Mapping[str, Any], nodeid: str) -> Key:
    return Key(kind, environment[f"{kind}_key"], nodeid)


def _without_redirection(key: Key) -> Key:
    return key._replace(environment=key.environment.replace("-redirected", ""))


def check(trial: Trial, store: Store, environment: Mapping[str, Any], nodeid: str) -> None:
    judgement, slowdown = trial.judgement, trial.slowdown
    key = key_for("memory", environment, nodeid)
    if (old := _load(trial, store, key)) is not None:
        if old:
            judgement.measurements = trial.with_counters(judgement.measurements)
        for measurement in judgement.measurements:
            trial.compare(measurement, old.get(measurement.name))
        if not old and (others := store.other_environments(key)):
            note = f" (peaks from {', '.join(others)} are not comparable with {key.environment})"
            judgement.checks = [
                replace(c, message=c.message + note) if c.verdict == "no-baseline" else c
                for c in judgement.checks
            ]

    key = key_for("time", environment, nodeid)
    if slowdown is None or (times := _load(trial, store, key)) is None:
        return
    trial.old_profile = lambda name: times[name].profile if name in times else None
    for samples in trial.samples:
        samples.time_step_by_step(samples.name in times and times[samples.name].block is None)
    trial.take_runs(
        lambda s: s.name in times and timing.needs_run(s, slowdown, times[s.name], trial.against)
    )
    for samples in trial.samples:
        if samples.name in times:
            judgement.add(timing.check(samples, slowdown, times[samples.name], trial.against))
            continue
        if samples.name in (_load(trial, store, _without_redirection(key)) or ()):
            judgement.not_checked.append(rules.TIME_AGAIN)
            continue
        message = "No timing baseline for this hardware: record one with --update-baselines"
        if others := store.other_environments(key):
            message += f" (times from {', '.join(others)} are not comparable)"
        judgement.add(Check("time", "no-baseline", message, samples.name, value=samples.step_s))


def update(trial: Trial, store: Store, environment: Mapping[str, Any], nodeid: str) -> None:
    for measurement in trial.judgement.measurements:
        trial.check_leak(measurement, None)
    _record(trial, store, environment, nodeid, trial.slowdown)


def propose(trial: Trial, store: Store, environment: Mapping[str, Any], nodeid: str) -> None:
    """After a failed check: the baselines that would accept the change, where they differ."""
    judged = trial.judgement
    is_timed = any(c.kind == "time" and c.verdict in ("fail", "no-baseline") for c in judged.checks)
    trial.judgement = Judgement(judged.measurements)
    _record(trial, store, environment, nodeid, trial.slowdown if is_timed else None)
    judged.baselines = {
        kind: entry
        for kind, entry in trial.judgement.baselines.items()
        if entry and entry != store.get(key_for(kind, environment, nodeid))
    }
    trial.judgement = judged


def _record(
    trial: Trial, store: Store, environment: Mapping[str, Any], nodeid: str, slowdown: float | None
) -> None:
    judgement = trial.judgement
    old = _load(trial, store, key_for("memory", environment, nodeid))
    times = None if slowdown is None else _load(trial, store, key_for("time", environment, nodeid))
    if old is None or judgement.failed:
        return
    judgement.measurements = trial.with_counters(judgement.measurements)
    judgement.baselines["memory"] = {
        measurement.name: baseline
        for measurement in judgement.measurements
        if (baseline := _exact_baseline(trial, measurement, old.get(measurement.name)))
    }
    if times is None or slowdown is None:
        return
    for samples in trial.samples:
        samples.time_step_by_step(False)
    trial.take_runs(timing.update_needs_run)
    entry: Entry = judgement.baselines.setdefault("time", {})
    for samples in trial.samples:
        recorded, result = timing.update(samples, slowdown, times.get(samples.name), trial.against)
        judgement.add(result)
        if recorded is not None:
            entry[samples.name] = _with_profile(trial, samples.name, recorded)


def _with_profile(trial: Trial, name: str, baseline: TimeBaseline) -> TimeBaseline:
    if baseline.profile is not None:
        return baseline
    (found,) = trial.instrumented([m for m in trial.judgement.measurements if m.name == name])
    return replace(baseline, profile=time.baseline_of(found.profile) if found.profile else None)


def _exact_baseline(
    trial: Trial, measurement: Measurement, old: MemoryBaseline | None
) -> MemoryBaseline | None:
    if measurement.largest_batch is not None:
        return None
    settings, torch = trial.settings, trial.against.torch
    new, result = memory.update(measurement, settings, old, torch)
    trial.judgement.add(result)
    if old and result and result.verdict == "pass" and rules.differ(measurement, old):
        new, old = memory.baseline_of(measurement.memory, settings, torch), None
    counters = old.work if old else None
    if new is not None and settings.work is not None and measurement.work is not None:
        counters, result = work.update(
            measurement.name, measurement.work, settings.work, counters, torch
        )
        trial.judgement.add(result)
    return None if new is None else trial.with_details(replace(new, work=counters), measurement)


def _load(trial: Trial, store: Store, key: Key) -> dict[str, Any] | None:
    try:
        return store.get(key)
    except BaselineError as error:
        trial.judgement.add(Check(key.kind, "fail", str(error)))
        return None
