"""What judging against a baseline and against a revision have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn, Protocol

from pytest_gpubudget.baselines.format import Entry, FileKind
from pytest_gpubudget.details import Category, CompositionBaseline, ProfileBaseline
from pytest_gpubudget.diagnose import memory as causes
from pytest_gpubudget.errors import RunError
from pytest_gpubudget.model import Check, Manner, Measurement, MemoryBaseline, TimeBaseline
from pytest_gpubudget.settings import Settings
from pytest_gpubudget.verdict import ceiling, coarse, leak, memory, rules, threads, timing, work
from pytest_gpubudget.verdict.against import Against

#: What one process measured, by name.
Measured = Mapping[str, Measurement]

FRESH_RUN_TRACED = "a fresh process was under coverage or a debugger"


class Reruns(Protocol):
    """Fresh processes for one test. Each call may raise RunError."""

    def timed(self, index: int, manners: Mapping[str, Manner]) -> Measured: ...

    def counted(self, revision: bool) -> Measured:
        """Instrumented: with the counters, which a GPU's own run lacks, and sampled lines."""

    def of_revision(self) -> Measured: ...

    def in_turns(self, index: int, manners: Mapping[str, Manner]) -> tuple[Measured, Measured]:
        """The work tree's side, and the revision's."""


@dataclass(frozen=True)
class NoReruns:
    error: Callable[[], Exception]

    def timed(self, *asked: object, **named: object) -> NoReturn:
        raise self.error()

    counted = of_revision = in_turns = timed


@dataclass
class Judgement:
    measurements: Sequence[Measurement]
    checks: list[Check] = field(default_factory=list)
    #: What was asked for, or could be expected, and was not checked.
    not_checked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: What an update should store if the test passes.
    baselines: dict[FileKind, Entry] = field(default_factory=dict)

    def add(self, *checks: Check | None) -> None:
        self.checks.extend(check for check in checks if check is not None)

    @property
    def failed(self) -> bool:
        return any(check.verdict == "fail" for check in self.checks)


class Trial:
    """One test while it is judged. It begins with the budgets, which need nothing to compare."""

    def __init__(
        self,
        measurements: Sequence[Measurement],
        settings: Settings,
        reruns: Reruns,
        against: Against,
    ) -> None:
        self.judgement = Judgement(measurements)
        self.settings = settings
        self.reruns = reruns
        self.against = against
        #: What a failure is explained against, by measurement.
        self.old_composition: dict[str, CompositionBaseline | None] = {}
        self.old_profile: Callable[[str], ProfileBaseline | None] = lambda name: None
        self._instrumented: dict[bool, Measured | RunError] = {}
        self.samples = [
            timing.Samples(m.name, m.run, m.work) for m in measurements if m.run is not None
        ]
        #: The floor of the timing gate; None if times are not gated.
        self.slowdown = settings.slowdown if settings.rerun else None
        #: As that, for a test that is not run again.
        self.coarse_slowdown = None if settings.rerun or settings.fake else settings.slowdown
        if settings.fake:
            self.judgement.not_checked.append("time is not measured on tensors without data")
        elif self.coarse_slowdown is not None:
            self.judgement.not_checked.append(
                f"time fails only if repeated steps take {coarse.FACTOR} times as long, "
                "as rerun is off"
            )
        for measurement in measurements:
            checks = (memory.check_budget, memory.check_fit, memory.check_host)
            self.judgement.add(*(check(measurement, settings) for check in checks))

    def check_ceiling(self, applies: bool) -> None:
        ceiling_s = self.settings.step_s
        if ceiling_s is None or self.settings.fake:
            return
        if not applies:
            reason = "step_ms applies on a CPU only with --gpu-budget-device=cpu"
            self.judgement.not_checked.append(reason)
            return
        if self.settings.rerun:
            self.take_runs(lambda samples: ceiling.needs_run(samples, ceiling_s))
        self.judgement.add(*(ceiling.check(samples, ceiling_s) for samples in self.samples))

    def take_runs(self, needs_run: Callable[[timing.Samples], bool]) -> None:
        """One run serves all the measurements of the test that still need one."""
        while waiting := [s for s in self.samples if not s.error and needs_run(s)]:
            index = min(len(samples.fresh) for samples in waiting)
            measured: Measured = {}
            try:
                measured = self.reruns.timed(index, {s.name: s.manner for s in waiting})
                error = "a fresh run lacked this measurement"
            except RunError as failure:
                error = f"{failure}. If the test cannot run twice, mark it rerun=False"
            for samples in waiting:
                if len(samples.fresh) != index:
                    continue
                run = measured[samples.name].run if samples.name in measured else None
                if run is None or run.was_traced:
                    samples.error = error if run is None else FRESH_RUN_TRACED
                else:
                    samples.fresh.append(run)

    def choose_threads(self, old: Mapping[str, TimeBaseline]) -> None:
        """Sets each measurement's manner. Its first runs on one thread tell what threads gain."""
        by_name, trying = {m.name: m for m in self.judgement.measurements}, set()
        for samples in self.samples:
            manner, measurement = Manner(), by_name[samples.name]
            if threads.has_a_choice(measurement):
                least = threads.least_speedup(measurement)
                if threads.are_worth_it(least, old.get(samples.name)):
                    samples.speedup = least
                else:
                    manner = Manner(one_thread_of=samples.first.own_threads)
                    trying.add(samples.name)
            samples.time_in(manner)
        self.take_runs(lambda s: s.name in trying and threads.needs_run(s, old.get(s.name)))
        for samples in (samples for samples in self.samples if samples.name in trying):
            if not samples.fresh:  # The test may need its threads.
                samples.time_in(Manner())
                samples.error = None
            elif not samples.first.is_narrowed:
                speedup = threads.speedup(samples)
                if threads.are_worth_it(speedup, old.get(samples.name)):
                    samples.time_in(Manner())
                elif samples.first.overhead_s or not samples.first.is_clear:
                    continue
                samples.speedup = speedup

    def keep_runs(self) -> None:
        fresh = {samples.name: tuple(samples.fresh) for samples in self.samples}
        self.judgement.measurements = [
            replace(m, fresh_runs=fresh.get(m.name, ())) for m in self.judgement.measurements
        ]

    def with_counters(
        self, measurements: Sequence[Measurement], revision: bool = False
    ) -> Sequence[Measurement]:
        """On a GPU, counting would change the peak, so it takes a run of its own."""
        if self.settings.work is None or all(m.memory.source != "measured" for m in measurements):
            return measurements
        if not self.settings.rerun:
            self.judgement.not_checked.append("work is not counted on a GPU, as rerun is off")
            return measurements
        if isinstance(error := self._instrumented_run(revision), RunError):
            self.judgement.add(Check("work", "inconclusive", f"Work was not counted: {error}"))
        return self.instrumented(measurements, revision)

    def instrumented(
        self, measurements: Sequence[Measurement], revision: bool = False
    ) -> Sequence[Measurement]:
        """With what only an instrumented fresh run can tell, if one can be had."""
        if not self.settings.rerun or isinstance(run := self._instrumented_run(revision), RunError):
            return measurements
        return [merged(m, run[m.name]) if m.name in run else m for m in measurements]

    def seen_instrumented(self) -> list[Measurement]:
        """Of the instrumented run, if one has been taken."""
        run = self._instrumented.get(False, {})
        return [] if isinstance(run, RunError) else list(run.values())

    def _instrumented_run(self, revision: bool) -> Measured | RunError:
        if revision not in self._instrumented:
            try:
                self._instrumented[revision] = self.reruns.counted(revision)
            except RunError as error:
                self._instrumented[revision] = error
        return self._instrumented[revision]

    def compare(self, measurement: Measurement, baseline: MemoryBaseline | None) -> None:
        """The figures that are exact: memory, leaks and counters."""
        if measurement.largest_batch is not None:
            return
        self.old_composition[measurement.name] = baseline.composition if baseline else None
        if baseline is not None and rules.differ(measurement, baseline):
            # Counters, and where a leak shows, follow the rules too.
            self.judgement.add(
                rules.check_growth(measurement, self.settings, baseline, self.against)
            )
            self.judgement.not_checked.append(rules.RECORD_AGAIN)
            self.check_leak(measurement, None)
            return
        self.judgement.add(memory.check_growth(measurement, self.settings, baseline, self.against))
        self.check_leak(measurement, baseline.leak_bytes if baseline else None)
        if self.settings.work is not None and measurement.work is not None and baseline is not None:
            self.judgement.add(
                work.check(
                    measurement.name,
                    measurement.work,
                    self.settings.work,
                    baseline.work,
                    self.against,
                )
            )

    def compare_with(self, measurement: Measurement, old: Measurement, torch: str) -> None:
        """With another measurement in place of a stored baseline."""
        if old.memory.peak_allocated_bytes is not None:
            counters = None if old.work is None else work.baseline_of(old.work, torch)
            baseline = replace(memory.baseline_of(old, self.settings, torch), work=counters)
            self.compare(measurement, self.with_details(baseline, old))
        elif measurement.memory.peak_allocated_bytes is not None:
            message = f"Memory cannot be compared: no tensor was seen in {self.against.name}"
            self.judgement.add(Check("memory", "inconclusive", message, measurement.name))

    def check_leak(self, measurement: Measurement, old: Mapping[str, int] | None) -> None:
        check, warning = leak.check(measurement, self.settings, old, self.against)
        self.judgement.add(check)
        self.judgement.warnings += [warning] if warning else []

    def with_details(self, baseline: MemoryBaseline, measurement: Measurement) -> MemoryBaseline:
        if baseline.composition is None and measurement.composition is not None:
            baseline = replace(baseline, composition=causes.baseline_of(measurement.composition))
        if leak.is_judged(measurement, self.settings):
            return replace(baseline, leak_bytes=leak.baseline_of(measurement, baseline.leak_bytes))
        return baseline


def merged(own: Measurement, instrumented: Measurement) -> Measurement:
    if own.memory.source != "measured":
        return replace(own, profile=instrumented.profile)
    # What the tensors leave of a GPU's peak is workspaces and rounding.
    if (composition := instrumented.composition) is not None:
        rest = (own.memory.peak_allocated_bytes or 0) - sum(composition.categories.values())
        workspace: dict[Category, int] = {"workspace": rest}
        composition = replace(
            composition,
            categories=composition.categories | workspace,
            phases={name: each | workspace for name, each in composition.phases.items()},
        )
        composition = composition if rest >= 0 else None
    is_whole = len(instrumented.series) == len(own.series)
    # The card's figures alone cannot tell a longer batch from a tensor that is made longer.
    is_unconfirmed = is_whole and own.leak and own.leak.where == "device" and not own.leak.holder
    return replace(
        own,
        work=instrumented.work,
        trace=instrumented.trace or own.trace,
        profile=instrumented.profile,
        composition=composition,
        leak=instrumented.leak or (None if is_unconfirmed else own.leak),
        series=tuple(
            replace(sample, peak_bytes=seen.peak_bytes, categories=seen.categories)
            for sample, seen in zip(own.series, instrumented.series, strict=True)
        )
        if is_whole
        else own.series,
    )
