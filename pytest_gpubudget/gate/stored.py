"""Judging a test against its stored baselines, or recording them."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from pytest_gpubudget.baselines.store import Key, Store
from pytest_gpubudget.diagnose import time
from pytest_gpubudget.gate.rules import coarse, gpu_time, memory, timing, work
from pytest_gpubudget.gate.trial import Judgement, Trial
from pytest_gpubudget.model.baseline import Entry, FileKind, MemoryBaseline, TimeBaseline
from pytest_gpubudget.model.checks import Check, Finding, Strictness
from pytest_gpubudget.model.errors import BaselineError
from pytest_gpubudget.model.measurement import Manner, Measurement, Numbered


def key_for(kind: FileKind, environment: Mapping[str, Any], nodeid: str) -> Key:
    return Key(kind, environment[f"{kind}_key"], nodeid)


@dataclasses.dataclass(frozen=True)
class StoredBaselines:
    """One test's baselines in one environment."""

    store: Store
    environment: Mapping[str, Any]
    nodeid: str
    #: The id under which a test without baselines may have left some, if only one can be meant.
    find_former: Callable[[Key], str | None] = lambda key: None

    def _key(self, kind: FileKind) -> Key:
        return key_for(kind, self.environment, self.nodeid)

    def _load(self, trial: Trial, key: Key) -> dict[str, Any] | None:
        try:
            return {} if self._is_another_cases(trial) else self.store.get(key)
        except BaselineError as error:
            trial.judgement.add(Check(key.kind, "fail", Finding("text", text=str(error))))
            return None

    def _is_another_cases(self, trial: Trial) -> bool:
        """Whether what is stored under its id is that of a case which has moved."""
        with suppress(BaselineError):  # Judging reports it.
            old = _numbered(self.store.get(self._key("memory")))
            return any(each.is_another_case_than(old) for each in trial.judgement.measurements)
        return False

    def manners(self) -> dict[str, Manner]:
        """For the first look, which can clear a test only if it is timed as the baseline was."""
        with suppress(BaselineError):  # Judging reports it.
            times = _from_fresh_runs(self.store.get(self._key("time"))).items()
            return {name: dataclasses.replace(t.manner, step_by_step=False) for name, t in times}
        return {}

    def check(self, trial: Trial) -> None:
        former = self._former_id(trial)
        own = dataclasses.replace(self, nodeid=former or self.nodeid)
        own._check_exact(trial)
        own._check_times(trial)
        if former is not None:
            trial.judgement.warnings.append(Finding("renamed", former=former))

    def _check_exact(self, trial: Trial) -> None:
        judgement, key = trial.judgement, self._key("memory")
        if (old := self._load(trial, key)) is None:
            return
        if old:
            judgement.measurements = trial.with_counters(judgement.measurements)
        for measurement in judgement.measurements:
            trial.compare(measurement, old.get(measurement.name))
        if not old and (names := self.store.other_environments(key)):
            for finding in (c.finding for c in judgement.checks if c.verdict == "no-baseline"):
                finding.facts["others"] = Finding("other_peaks", names=names, own=key.environment)

    def _check_times(self, trial: Trial) -> None:
        judgement, slowdown, key = trial.judgement, trial.slowdown, self._key("time")
        if (slowdown, trial.coarse_slowdown) == (None, None):
            return
        loaded = self._load(trial, key)
        # In a baseline without `own_threads`, each optimizer's turn was a step.
        outdated = {n for n, old in _from_fresh_runs(loaded or {}).items() if not old.own_threads}
        outdated &= {each.name for each in judgement.measurements if each.in_turns}
        loaded = loaded and {name: old for name, old in loaded.items() if name not in outdated}
        for each in judgement.measurements:
            if trial.coarse_slowdown is not None and (old := (loaded or {}).get(each.name)):
                judgement.add(coarse.check(each, trial.coarse_slowdown, old, trial.against))
        if slowdown is None or loaded is None:
            return
        times = _from_fresh_runs(loaded)
        trial.old_profile = lambda name: times[name].profile if name in times else None
        for samples in trial.samples:
            if samples.name in times:
                samples.time_in(times[samples.name].manner)
        trial.take_runs(
            lambda s: (
                s.name in times and timing.needs_run(s, slowdown, times[s.name], trial.against)
            )
        )
        plain = key._replace(environment=key.environment.replace("-redirected", ""))
        for samples in trial.samples:
            if (name := samples.name) in times:
                judgement.add(timing.check(samples, slowdown, times[name], trial.against))
            elif name in outdated:
                judgement.not_checked.append(Finding("other_timed_steps"))
            elif name in (self._load(trial, plain) or ()):
                judgement.not_checked.append(Finding("unredirected"))
            else:
                finding = Finding("no_time_baseline", others=self.store.other_environments(key))
                judgement.add(Check("time", "no-baseline", finding, name, value=samples.step_s))

    def _former_id(self, trial: Trial) -> str | None:
        """Whose baselines a test without its own takes over, if it does much the same work."""
        key = self._key("memory")
        with suppress(BaselineError):  # Judging reports it.
            if former := self._former_number(trial):
                return former
            if self.store.get(key) or (former := self.find_former(key)) is None:
                return None
            old: dict[str, Any] = self.store.get(key._replace(nodeid=former))
            measurements = trial.with_counters(trial.judgement.measurements)
            pairs = [(m.work, old[m.name].work) for m in measurements if m.name in old]
            if pairs and all(not (a and b) or _alike(a.calls, b.calls) for a, b in pairs):
                return former
        return None

    def _former_number(self, trial: Trial) -> str | None:
        """The id that these parameters had, if pytest numbered them otherwise then."""
        own = next((m.numbered.own for m in trial.judgement.measurements if m.numbered), None)
        cases = self.store.cases(self._key("memory")) if own else {}
        same = [name for name, entry in cases.items() if (n := _numbered(entry)) and n.own == own]
        return same[0] if same and self.nodeid not in same else None

    def update(self, trial: Trial) -> None:
        former = self._former_id(trial)
        for measurement in trial.judgement.measurements:
            trial.check_leak(measurement)
        self._record(trial, is_timed=True)
        entry: dict[str, Any] = trial.judgement.baselines.get("memory", {})
        if former is not None:
            entry |= {name: replace(baseline, formerly=former) for name, baseline in entry.items()}

    def propose(self, strictness: Strictness, trial: Trial) -> None:
        """After a failed check: the baselines that would accept the change, where they differ."""
        judged = trial.judgement
        if not any(map(strictness.fails, judged.checks)):
            return
        times = {check.verdict for check in judged.checks if check.kind == "time"}
        trial.judgement = Judgement(judged.measurements, judged.against)
        self._record(trial, is_timed=bool(times & {"fail", "no-baseline"}))
        judged.baselines = {
            kind: entry
            for kind, entry in trial.judgement.baselines.items()
            if entry and entry != self.store.get(self._key(kind))
        }
        trial.judgement = judged

    def _record(self, trial: Trial, is_timed: bool) -> None:
        judgement, old = trial.judgement, self._load(trial, self._key("memory"))
        is_timed = is_timed and (trial.slowdown, trial.coarse_slowdown) != (None, None)
        times = self._load(trial, self._key("time")) if is_timed else None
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


def _numbered(entry: Mapping[str, Any]) -> Numbered | None:
    return next((baseline.numbered for baseline in entry.values()), None)


def _from_fresh_runs(times: Mapping[str, Any]) -> dict[str, TimeBaseline]:
    return {name: baseline for name, baseline in times.items() if not baseline.coarse}


def _alike(now: Mapping[str, float], then: Mapping[str, float]) -> bool:
    """Most of the operators of one are among the other's."""
    return 2 * len(now.keys() & then.keys()) > min(len(now), len(then)) or not (now and then)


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
    is_outdated = old is not None and (
        memory.has_other_rules(measurement, old) or memory.has_other_steps(measurement, old)
    )
    if is_outdated and result and result.verdict == "pass":
        new, old = memory.baseline_of(measurement, settings, torch), None
    counters = old.work if old else None
    new = new and replace(new, formerly=formerly, numbered=measurement.numbered)
    if new is not None and settings.work is not None and measurement.work is not None:
        counters, result = work.update(
            measurement.name, measurement.work, settings.work, counters, torch
        )
        trial.judgement.add(result)
    if new is None:
        return None
    predicted = old.gpu_time if old else None
    if settings.gpu_slowdown is not None and measurement.gpu_time is not None:
        predicted, result = gpu_time.update(
            measurement.name, measurement.gpu_time, predicted, torch
        )
        trial.judgement.add(result)
    return trial.with_details(replace(new, work=counters, gpu_time=predicted), measurement)
