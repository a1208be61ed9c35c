"""The one way from measurements to checks: for a live test, a revision and saved reports alike."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from pytest_gpubudget.diagnose import advice, memory, time
from pytest_gpubudget.gate.rules import batches, budgets, gpu_time, outweighed
from pytest_gpubudget.gate.trial import Judgement, Trial
from pytest_gpubudget.model.checks import Finding
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.model.thresholds import THRESHOLDS

#: Adds the checks against a baseline: a stored one, a revision's, or that of another report.
Reference = Callable[[Trial], None]
#: By the reason of a failure: in which figure its cause lies.
_SUBJECTS = {
    **dict.fromkeys(("over_budget", "grew"), "memory"),
    **dict.fromkeys(("over_ceiling", "slower", "far_slower"), "time"),
    **dict.fromkeys(("over_gpu_ceiling", "gpu_slower", "gpu_busier"), "gpu_time"),
}


@dataclass(frozen=True)
class Scope:
    """What judging covers, besides the comparison."""

    #: Those of a saved report stand as they were.
    budgets: bool = True
    #: A CPU that stands in for a missing GPU says nothing about a ceiling on time.
    ceiling: bool = True
    #: Take as many fresh runs as a baseline has, and an instrumented one, even if all is well.
    full_runs: bool = False
    details: bool = False


def judge(
    trial: Trial, reference: Reference, scope: Scope, propose: Reference | None = None
) -> Judgement:
    """Budgets, then the baseline, then the cause of each failure."""
    if scope.budgets:
        _check_budgets(trial, scope)
    reference(trial)
    _weigh(trial)
    _explain(trial)
    if propose is not None:
        propose(trial)
    judgement = trial.judgement
    if scope.full_runs and trial.slowdown is not None:
        is_compared = any(check.kind == "time" and check.reference for check in judgement.checks)
        if not (is_compared or "time" in judgement.baselines):
            trial.choose_threads({})
        trial.take_runs(lambda samples: len(samples.fresh) < THRESHOLDS.runs)
    is_on_a_gpu = any(each.memory.source == "measured" for each in judgement.measurements)
    if is_on_a_gpu and (scope.details or judgement.failed):
        judgement.measurements = trial.instrumented(judgement.measurements)
    trial.keep_runs()
    return judgement


def _check_budgets(trial: Trial, scope: Scope) -> None:
    judgement, settings = trial.judgement, trial.settings
    if settings.fake:
        judgement.not_checked.append(Finding("no_data"))
    elif trial.coarse_slowdown is not None:
        judgement.not_checked.append(Finding("no_rerun", factor=THRESHOLDS.coarse))
    for measurement in judgement.measurements:
        checks = (budgets.check_peak, budgets.check_fit, budgets.check_host)
        judgement.add(*(check(measurement, settings) for check in checks))
    if (ceiling_s := settings.step_s) is None:
        return
    if settings.fake or not scope.ceiling:
        _check_predicted_ceiling(judgement, ceiling_s)
        return
    if settings.rerun:
        trial.take_runs(lambda samples: budgets.ceiling_needs_run(samples, ceiling_s))
    judgement.add(*(budgets.check_ceiling(samples, ceiling_s) for samples in trial.samples))


def _check_predicted_ceiling(judgement: Judgement, ceiling_s: float) -> None:
    for each in judgement.measurements:
        if each.gpu_time is None:
            judgement.not_checked.append(Finding("cpu_ceiling"))
        elif check := gpu_time.check_ceiling(each.name, each.gpu_time, ceiling_s):
            judgement.add(check)
        else:
            judgement.not_checked.append(Finding("ceiling_in_range"))


def _weigh(trial: Trial) -> None:
    checks = trial.judgement.checks
    by_name = {each.name: each for each in trial.judgement.measurements}
    for index, check in enumerate(checks):
        if check.verdict == "fail" and check.kind == "time":
            chance = trial.chance.get(check.measurement or "", 0.0)
            check = checks[index] = batches.time(check, chance, trial.settings.slowdown or 0)
        if check.verdict != "fail" or (own := by_name.get(check.measurement or "")) is None:
            continue
        if check.finding.reason == "more_work":
            checks[index] = outweighed.work(check, own, checks)
        elif check.kind == "time" and outweighed.has_improved(own, checks):
            now, old = trial.instrumented([own])[0].profile, trial.old_profile(own.name)
            checks[index] = outweighed.cpu_time(check, now, old)


def _explain(trial: Trial) -> None:
    """Once for each figure of each measurement, at the first such failure."""
    checks, done = trial.judgement.checks, set()
    by_name = {each.name: each for each in trial.judgement.measurements}
    for index, check in enumerate(checks):
        subject, name = _SUBJECTS.get(check.finding.reason), check.measurement
        if check.verdict == "fail" and subject and name in by_name and (subject, name) not in done:
            done.add((subject, name))
            causes = _CAUSES[subject](trial, by_name[name])
            checks[index] = replace(check, notes=(*check.notes, *causes))


def _in_memory(trial: Trial, measurement: Measurement) -> Iterator[Finding]:
    if measurement.composition is None:
        (measurement,) = trial.instrumented([measurement])
    if measurement.composition is not None:
        old = trial.old_composition.get(measurement.name)
        yield from memory.causes(measurement.composition, old)
        if (leak := measurement.leak) is not None and leak.is_cycle:
            yield Finding("cycle", line=leak.line, holder=leak.holder)
        yield Finding("advice", advice=advice.of(measurement), subject="memory")


def _in_time(trial: Trial, measurement: Measurement) -> Iterator[Finding]:
    (measurement,) = trial.instrumented([measurement])
    if measurement.profile is not None:
        yield from time.causes(measurement.profile, trial.old_profile(measurement.name))
        yield Finding("advice", advice=advice.of(measurement), subject="time")


def _in_gpu_time(trial: Trial, measurement: Measurement) -> Iterator[Finding]:
    yield Finding("advice", advice=advice.of(measurement), subject="gpu_time")


_CAUSES = {"memory": _in_memory, "time": _in_time, "gpu_time": _in_gpu_time}
