"""Judging a test against its stored baselines, or recording them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pytest_gpubudget.baselines.format import Entry, FileKind
from pytest_gpubudget.baselines.store import Key, Store
from pytest_gpubudget.diagnose import time
from pytest_gpubudget.errors import BaselineError
from pytest_gpubudget.gate.common import Judgement, Trial
from pytest_gpubudget.model import Check, Manner, Measurement, MemoryBaseline, TimeBaseline
from pytest_gpubudget.verdict import coarse, memory, rules, timing, work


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
    if trial.coarse_slowdown is not None:
        _check_coarsely(trial, _load(trial, store, key) or {}, trial.coarse_slowdown)
    if slowdown is None or (loaded := _load(trial, store, key)) is None:
        return
    times = _from_fresh_runs(loaded)
    trial.old_profile = lambda name: times[name].profile if name in times else None
    for samples in trial.samples:
        if samples.name in times:
            samples.time_in(times[samples.name].manner)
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


def _check_coarsely(trial: Trial, times: Mapping[str, TimeBaseline], slowdown: float) -> None:
    for measurement in trial.judgement.measurements:
        if (old := times.get(measurement.name)) is not None:
            trial.judgement.add(coarse.check(measurement, slowdown, old, trial.against))


def _from_fresh_runs(times: Mapping[str, Any]) -> dict[str, TimeBaseline]:
    return {name: baseline for name, baseline in times.items() if not baseline.coarse}


def manners(store: Store, environment: Mapping[str, Any], nodeid: str) -> dict[str, Manner]:
    """For the first look, which can clear a test only if it is timed as the baseline was."""
    with suppress(BaselineError):  # Judging reports it.
        times = _from_fresh_runs(store.get(key_for("time", environment, nodeid)))
        return {name: replace(old.manner, step_by_step=False) for name, old in times.items()}
    return {}


def former_id(
    trial: Trial,
    store: Store,
    environment: Mapping[str, Any],
    nodeid: str,
    find: Callable[[Key], str | None],
) -> str | None:
    """Whose baselines a test without its own takes over, if it does much the same work."""
    key = key_for("memory", environment, nodeid)
    with suppress(BaselineError):  # Judging reports it.
        if store.get(key) or (former := find(key)) is None:
            return None
        old: dict[str, Any] = store.get(key._replace(nodeid=former))
        measurements = trial.with_counters(trial.judgement.measurements)
        pairs = [(m.work, old[m.name].work) for m in measurements if m.name in old]
        if pairs and all(
            not (now and then) or _alike(now.calls, then.calls) for now, then in pairs
        ):
            return former
    return None


def _alike(now: Mapping[str, float], then: Mapping[str, float]) -> bool:
    """Most of the operators of one are among the other's."""
    return 2 * len(now.keys() & then.keys()) > min(len(now), len(then)) or not (now and then)


def update(
    trial: Trial, store: Store, environment: Mapping[str, Any], nodeid: str, former: str | None
) -> None:
    for measurement in trial.judgement.measurements:
        trial.check_leak(measurement, None)
    _record(trial, store, environment, nodeid, is_timed=True)
    entry: dict[str, Any] = trial.judgement.baselines.get("memory", {})
    if former is not None:
        entry |= {name: replace(baseline, formerly=former) for name, baseline in entry.items()}


def propose(trial: Trial, store: Store, environment: Mapping[str, Any], nodeid: str) -> None:
    """After a failed check: the baselines that would accept the change, where they differ."""
    judged = trial.judgement
    is_timed = any(c.kind == "time" and c.verdict in ("fail", "no-baseline") for c in judged.checks)
    trial.judgement = Judgement(judged.measurements)
    _record(trial, store, environment, nodeid, is_timed)
    judged.baselines = {
        kind: entry
        for kind, entry in trial.judgement.baselines.items()
        if entry and entry != store.get(key_for(kind, environment, nodeid))
    }
    trial.judgement = judged


def _record(
    trial: Trial, store: Store, environment: Mapping[str, Any], nodeid: str, is_timed: bool
) -> None:
    judgement = trial.judgement
    old = _load(trial, store, key_for("memory", environment, nodeid))
    is_timed = is_timed and (trial.slowdown, trial.coarse_slowdown) != (None, None)
    times = _load(trial, store, key_for("time", environment, nodeid)) if is_timed else None
    if old is None or judgement.failed:
        return
    judgement.measurements = trial.with_counters(judgement.measurements)
    judgement.baselines["memory"] = {
        measurement.name: baseline
        for measurement in judgement.measurements
        if (baseline := _exact_baseline(trial, measurement, old.get(measurement.name)))
    }
    if times is not None and trial.slowdown is not None:
        _record_times(trial, _from_fresh_runs(times), trial.slowdown)
    elif times is not None:
        _record_coarsely(trial, times)


def _record_coarsely(trial: Trial, times: Mapping[str, TimeBaseline]) -> None:
    entry: Entry = {}
    for measurement in trial.judgement.measurements:
        new, result = coarse.update(measurement, times.get(measurement.name), trial.against.torch)
        trial.judgement.add(result)
        entry |= {measurement.name: new} if new else {}
    if entry or times:
        trial.judgement.baselines["time"] = entry


def _record_times(trial: Trial, times: Mapping[str, TimeBaseline], slowdown: float) -> None:
    judgement = trial.judgement
    trial.choose_threads(times)
    trial.take_runs(lambda samples: len(samples.fresh) < 2)
    for samples in trial.samples:
        old = times.get(samples.name)
        # A busy machine may never leave all the threads alone.
        is_hopeless = samples.speedup and not (samples.clear or samples.manner.one_thread_of)
        if is_hopeless and (old is None or old.disturbed):
            samples.time_in(Manner(one_thread_of=samples.first.own_threads))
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
    formerly = old.formerly if old else None
    new, result = memory.update(measurement, settings, old, torch)
    trial.judgement.add(result)
    if old and result and result.verdict == "pass" and rules.differ(measurement, old):
        new, old = memory.baseline_of(measurement, settings, torch), None
    counters = old.work if old else None
    new = new and replace(new, formerly=formerly)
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
