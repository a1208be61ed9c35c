"""Adding its cause to each failed check."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from pytest_gpubudget.diagnose import advice, memory, time
from pytest_gpubudget.gate.common import Trial
from pytest_gpubudget.model import Check, Measurement


def explain(trial: Trial) -> None:
    """Once for memory and once for time in each measurement, at the first such failure."""
    checks, done = trial.judgement.checks, set()
    for index, check in enumerate(checks):
        measurement = next(
            (m for m in trial.judgement.measurements if m.name == check.measurement), None
        )
        if check.verdict != "fail" or measurement is None:
            continue
        subject = _subject(check, measurement, trial)
        if subject is None or (subject, measurement.name) in done:
            continue
        done.add((subject, measurement.name))
        parts = (_on_memory if subject == "memory" else _on_time)(trial, measurement)
        checks[index] = replace(check, message="\n".join([check.message, *filter(None, parts)]))
    lines = _lines_of(trial) if trial.judgement.failed else ()
    checks[:] = [
        replace(c, line=_first_named(c, lines)) if c.verdict == "fail" else c for c in checks
    ]


def _lines_of(trial: Trial) -> set[str]:
    found: set[str | None] = set()
    for each in (*trial.judgement.measurements, *trial.seen_instrumented()):
        found |= (
            {tensors.line for tensors in each.composition.tensors} if each.composition else set()
        )
        found |= {line.line for line in each.profile.lines} if each.profile else set()
        found |= {each.leak.line} if each.leak else set()
        if each.work is not None:
            largest = (text.partition(", ")[2] for text in each.work.largest.values())
            found |= {*each.work.lines.values(), *largest}
    return {line for line in found if line and line[-1].isdigit()}


def _first_named(check: Check, lines: Iterable[str]) -> str | None:
    """A message lists its causes in order, so this is the culprit."""
    pattern = "|".join(map(re.escape, lines))
    found = re.search(rf"(?<!\S)({pattern})(?!\d)", check.message) if pattern else None
    return found[1] if found else None


def _subject(check: Check, measurement: Measurement, trial: Trial) -> str | None:
    if check.kind != "budget":
        return {"memory": "memory", "time": "time"}.get(check.kind)
    if check.value == measurement.memory.peak(trial.settings.metric):
        return "memory"
    return "time" if check.reference == trial.settings.step_s else None


def _on_memory(trial: Trial, measurement: Measurement) -> list[str]:
    if measurement.composition is None:
        (measurement,) = trial.instrumented([measurement])
    if measurement.composition is None:
        return []
    parts = [memory.explain(measurement.composition, trial.old_composition.get(measurement.name))]
    if (leak := measurement.leak) is not None and leak.is_cycle:
        parts.append(f"Only the garbage collector frees what {leak.line} makes: {leak.holder}.")
    return [*parts, advice.explain(advice.of(measurement), on_memory=True)]


def _on_time(trial: Trial, measurement: Measurement) -> list[str]:
    (measurement,) = trial.instrumented([measurement])
    if measurement.profile is None:
        return []
    cause = time.explain(measurement.profile, trial.old_profile(measurement.name))
    return [cause, advice.explain(advice.of(measurement), on_memory=False)]
