"""Gathers what the decision rules need for one test, baselines and fresh runs, and applies them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from pytest_gpubudget.baselines.format import Entry, FileKind
from pytest_gpubudget.baselines.store import Key, Store
from pytest_gpubudget.errors import BaselineError, RunError
from pytest_gpubudget.model import Check, Measurement, MemoryBaseline, Run, TimeBaseline
from pytest_gpubudget.settings import Settings
from pytest_gpubudget.verdict import memory, timing

#: Runs the test in fresh process number n, and returns a run for each measurement, by name.
FreshRun = Callable[[int], Mapping[str, Run]]


@dataclass
class Judgement:
    checks: list[Check] = field(default_factory=list)
    #: What was asked for, or could be expected, and was not checked.
    not_checked: list[str] = field(default_factory=list)
    #: What an update should store if the test passes.
    baselines: dict[FileKind, Entry] = field(default_factory=dict)

    def add(self, *checks: Check | None) -> None:
        self.checks.extend(check for check in checks if check is not None)

    @property
    def failed(self) -> bool:
        return any(check.verdict == "fail" for check in self.checks)


@dataclass(frozen=True)
class Gate:
    store: Store
    environment: Mapping[str, Any]
    updating: bool
    #: False on a CPU that stands in for a GPU, where a ceiling on time means nothing.
    step_ms_applies: bool

    def judge(
        self, nodeid: str, measurements: Sequence[Measurement], settings: Settings, run: FreshRun
    ) -> Judgement:
        judgement = Judgement()
        for measurement in measurements:
            judgement.add(
                memory.check_budget(measurement, settings), memory.check_host(measurement, settings)
            )
        if (old := self._load("memory", nodeid, judgement)) is not None:
            self._judge_memory(judgement, measurements, settings, cast(Any, old))

        old_times = None
        if settings.slowdown is not None and settings.rerun:
            old_times = self._load("time", nodeid, judgement)
        elif settings.slowdown is not None:
            judgement.not_checked.append("time is shown but not gated, as rerun is off")
        if not (self.updating and judgement.failed):
            samples = [timing.Samples(m.name, m.run) for m in measurements if m.run is not None]
            self._judge_time(judgement, samples, settings, cast(Any, old_times), run)
        return judgement

    def _load(self, kind: FileKind, nodeid: str, judgement: Judgement) -> Entry | None:
        try:
            return self.store.get(key_for(kind, self.environment, nodeid))
        except BaselineError as error:
            judgement.add(Check(kind, "fail", str(error)))
            return None

    def _judge_memory(
        self,
        judgement: Judgement,
        measurements: Sequence[Measurement],
        settings: Settings,
        old: Mapping[str, MemoryBaseline],
    ) -> None:
        torch, recording = self.environment["torch"], self.updating and not judgement.failed
        entry: Entry = {}
        for measurement in measurements:
            baseline = old.get(measurement.name)
            if recording:
                baseline, check = memory.update(measurement, settings, baseline, torch)
                entry.update({measurement.name: baseline} if baseline else {})
                judgement.add(check)
            elif baseline is not None or not self.updating:
                judgement.add(memory.check_growth(measurement, settings, baseline, torch))
        if recording:
            judgement.baselines["memory"] = entry

    def _judge_time(
        self,
        judgement: Judgement,
        everything: Sequence[timing.Samples],
        settings: Settings,
        old: Mapping[str, TimeBaseline] | None,
        run: FreshRun,
    ) -> None:
        """`old` is None if times are not gated."""
        slowdown, ceiling_s = settings.slowdown, settings.step_s
        if ceiling_s is not None and not self.step_ms_applies:
            judgement.not_checked.append(
                "step_ms applies on a CPU only with --gpu-budget-device=cpu"
            )
            ceiling_s = None

        def needs_run(samples: timing.Samples) -> bool:
            if ceiling_s is not None and timing.ceiling_needs_run(samples, ceiling_s):
                return True
            if old is None or slowdown is None:
                return False
            if self.updating:
                return len(samples.fresh) < timing.RUNS
            return samples.name in old and timing.gate_needs_run(
                samples, slowdown, old[samples.name]
            )

        if settings.rerun:
            _take_runs(everything, needs_run, run)
        if ceiling_s is not None:
            judgement.add(*(timing.check_ceiling(samples, ceiling_s) for samples in everything))
        if old is None or slowdown is None or (self.updating and judgement.failed):
            return
        entry: Entry = {}
        for samples in everything:
            arguments = (samples, slowdown, old.get(samples.name), self.environment["torch"])
            if self.updating:
                baseline, check = timing.update(*arguments)
                entry.update({samples.name: baseline} if baseline else {})
                judgement.add(check)
            else:
                judgement.add(timing.check_gate(*arguments))
        if self.updating:
            judgement.baselines["time"] = entry


def key_for(kind: FileKind, environment: Mapping[str, Any], nodeid: str) -> Key:
    return Key(kind, environment[f"{kind}_key"], nodeid)


def _take_runs(
    everything: Sequence[timing.Samples], needs_run: Callable[[timing.Samples], bool], run: FreshRun
) -> None:
    """One run serves all the measurements of the test that still need one."""
    for index in range(timing.RUNS):
        waiting = [samples for samples in everything if not samples.error and needs_run(samples)]
        if not waiting:
            return
        runs: Mapping[str, Run] = {}
        try:
            runs, error = run(index), "a fresh run did not take this measurement"
        except RunError as failure:
            error = f"{failure}. If the test cannot run twice, mark it rerun=False"
        for samples in waiting:
            if samples.name in runs:
                samples.fresh.append(runs[samples.name])
            else:
                samples.error = error
