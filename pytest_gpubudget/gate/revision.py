"""Judging a test against the same test in a git revision, measured now."""

from pytest_gpubudget.diagnose import time
from pytest_gpubudget.gate.rules import coarse, pairs
from pytest_gpubudget.gate.rules.evidence import TimedRuns
from pytest_gpubudget.gate.trial import Trial
from pytest_gpubudget.model.baseline import ProfileBaseline
from pytest_gpubudget.model.checks import Check, Finding, Kind, Verdict
from pytest_gpubudget.model.errors import NoSuchTest, RunError
from pytest_gpubudget.model.measurement import Manner, Measured, Measurement
from pytest_gpubudget.stats.sampling import paired_costs


def check(trial: Trial) -> None:
    judgement = trial.judgement
    try:
        found = list(trial.reruns.of_revision().values())
    except NoSuchTest:
        _not_compared(trial, "no-baseline", Finding("new_test"))
        return
    except RunError as error:
        _not_compared(trial, "inconclusive", Finding("revision_failed", why=str(error)))
        return
    if any(m.is_another_case_than(old.numbered) for m in judgement.measurements for old in found):
        _not_compared(trial, "no-baseline", Finding("other_case"))
        return

    def old_profile(name: str) -> ProfileBaseline | None:
        sides = trial.instrumented([m for m in found if m.name == name], revision=True)
        return next((time.baseline_of(side.profile) for side in sides if side.profile), None)

    trial.old_profile = old_profile
    judgement.measurements = trial.with_counters(judgement.measurements)
    old = {m.name: m for m in trial.with_counters(found, revision=True)}
    for measurement in judgement.measurements:
        if measurement.name not in old:
            _not_compared(trial, "no-baseline", Finding("new_measurement"), measurement.name)
        else:
            trial.compare_with(measurement, old[measurement.name], trial.against.torch)
    if trial.coarse_slowdown is not None:
        for each in (each for each in judgement.measurements if each.name in old):
            if baseline := coarse.baseline_of(old[each.name], trial.against.torch):
                judgement.add(coarse.check(each, trial.coarse_slowdown, baseline, trial.against))
    if trial.slowdown is not None:
        trial.choose_threads({})
        everything = [
            pairs.Pairs(s.name, manner=s.manner if _same_threads(s, old[s.name]) else Manner())
            for s in trial.samples
            if s.name in old
        ]
        _take_pairs(trial, everything, trial.slowdown)
        judgement.add(*(pairs.check(each, trial.slowdown) for each in everything))


def _same_threads(samples: TimedRuns, old: Measurement) -> bool:
    return old.run is not None and old.run.own_threads == samples.first.own_threads


def _not_compared(
    trial: Trial, verdict: Verdict, finding: Finding, name: str | None = None
) -> None:
    kinds: list[Kind] = ["memory"] if trial.slowdown is None else ["memory", "time"]
    trial.judgement.add(*(Check(kind, verdict, finding, name) for kind in kinds))
    for measurement in trial.judgement.measurements:
        if name in (None, measurement.name):
            trial.check_leak(measurement)


def _take_pairs(trial: Trial, everything: list[pairs.Pairs], slowdown: float) -> None:
    for index in range(pairs.LOOKS[-1]):
        waiting = [
            each for each in everything if not each.error and pairs.needs_pair(each, slowdown)
        ]
        if not waiting:
            return
        sides: tuple[Measured, Measured] = ({}, {})
        error: Finding | str = Finding("run_lacks_it")
        try:
            sides = trial.reruns.in_turns(index, {each.name: each.manner for each in waiting})
        except RunError as failure:
            error = str(failure)
        for each in waiting:
            new, old = (side.get(each.name) for side in sides)
            if new is None or old is None or new.run is None or old.run is None:
                each.error = error
                continue
            if new.run.was_traced or old.run.was_traced:
                each.error = Finding("run_traced")
                continue
            new_s, old_s = paired_costs(new.steps, old.steps)
            each.is_lopsided = new.run.shares_process
            each.new_s.append(new_s)
            each.old_s.append(old_s)
            each.disturbance = each.disturbance or new.run.disturbance or old.run.disturbance
