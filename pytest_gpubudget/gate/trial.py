"""One test while it is judged: its checks so far, and the fresh runs that they have needed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn, Protocol

from msgspec import structs

from pytest_gpubudget.diagnose import memory as causes
from pytest_gpubudget.gate.rules import batches, gpu_time, leak, memory, placement, threads, work
from pytest_gpubudget.gate.rules.evidence import TimedRuns
from pytest_gpubudget.model.baseline import (
    CompositionBaseline,
    Entry,
    FileKind,
    GpuTimeBaseline,
    MemoryBaseline,
    ProfileBaseline,
    TimeBaseline,
)
from pytest_gpubudget.model.checks import Against, Check, Finding
from pytest_gpubudget.model.details import Category
from pytest_gpubudget.model.errors import RunError
from pytest_gpubudget.model.measurement import Manner, Measured, Measurement
from pytest_gpubudget.model.settings import Settings
from pytest_gpubudget.system.heap import MAPPED_BYTES


class RunSource(Protocol):
    """Fresh processes for one test. Each call may raise RunError."""

    def timed(self, index: int, manners: Mapping[str, Manner]) -> Measured: ...

    def counted(self, revision: bool) -> Measured:
        """Instrumented: with the counters, which a GPU's own run lacks, and sampled lines."""

    def of_revision(self) -> Measured: ...

    def in_turns(self, index: int, manners: Mapping[str, Manner]) -> tuple[Measured, Measured]:
        """The work tree's side, and the revision's."""


@dataclass(frozen=True)
class NoRuns:
    """A source that has no runs to give."""

    error: Callable[[], Exception]

    def timed(self, *asked: object, **named: object) -> NoReturn:
        raise self.error()

    counted = of_revision = in_turns = timed


@dataclass
class Judgement:
    """All that judging has found out about one test."""

    measurements: Sequence[Measurement]
    against: Against
    checks: list[Check] = field(default_factory=list)
    #: What was asked for, or could be expected, and was not checked.
    not_checked: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    #: What an update should store if the test passes.
    baselines: dict[FileKind, Entry] = field(default_factory=dict)

    def add(self, *checks: Check | None) -> None:
        self.checks.extend(check for check in checks if check is not None)

    @property
    def failed(self) -> bool:
        return any(check.verdict == "fail" for check in self.checks)


class Trial:
    """Gathers what the rules need for one test, and keeps their checks."""

    def __init__(
        self,
        measurements: Sequence[Measurement],
        settings: Settings,
        reruns: RunSource,
        against: Against,
    ) -> None:
        self.judgement = Judgement(measurements, against)
        self.settings = settings
        self.reruns = reruns
        self.against = against
        #: What a failure is explained against, by measurement.
        self.old_composition: dict[str, CompositionBaseline | None] = {}
        self.old_profile: Callable[[str], ProfileBaseline | None] = lambda name: None
        #: By measurement: the share by which batches that were drawn anew may have slowed it.
        self.chance: dict[str, float] = {}
        self._instrumented: dict[bool, Measured | RunError] = {}
        timed = ((m, m.run) for m in measurements if m.run is not None)
        self.samples = [
            TimedRuns(m.name, r, m.work, maps_buffers=_maps_buffers(m)) for m, r in timed
        ]
        #: The floor of the timing gate; None if times are not gated.
        self.slowdown = settings.slowdown if settings.rerun else None
        #: As that, for a test that is not run again.
        self.coarse_slowdown = None if settings.rerun or settings.fake else settings.slowdown

    def take_runs(self, needs_run: Callable[[TimedRuns], bool]) -> None:
        """One run serves all the measurements of the test that still need one."""
        while waiting := [s for s in self.samples if not s.error and needs_run(s)]:
            index = min(len(samples.fresh) for samples in waiting)
            measured: Measured = {}
            try:
                measured = self.reruns.timed(index, {s.name: s.manner for s in waiting})
                error = Finding("run_lacks_it")
            except RunError as failure:
                error = Finding("run_failed", why=str(failure))
            for samples in waiting:
                if len(samples.fresh) != index:
                    continue
                run = measured[samples.name].run if samples.name in measured else None
                if run is None or run.was_traced:
                    samples.error = error if run is None else Finding("run_traced")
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
            self.judgement.not_checked.append(Finding("no_rerun_to_count"))
            return measurements
        if isinstance(error := self._instrumented_run(revision), RunError):
            self.judgement.add(Check("work", "inconclusive", Finding("uncounted", why=str(error))))
        return self.instrumented(measurements, revision)

    def instrumented(
        self, measurements: Sequence[Measurement], revision: bool = False
    ) -> Sequence[Measurement]:
        """With what only an instrumented fresh run can tell, if one can be had."""
        if not self.settings.rerun or isinstance(run := self._instrumented_run(revision), RunError):
            return measurements
        return [merged(m, run[m.name]) if m.name in run else m for m in measurements]

    def _instrumented_run(self, revision: bool) -> Measured | RunError:
        if revision not in self._instrumented:
            try:
                self._instrumented[revision] = self.reruns.counted(revision)
            except RunError as error:
                self._instrumented[revision] = error
        return self._instrumented[revision]

    def compare(self, measurement: Measurement, baseline: MemoryBaseline | None) -> None:
        """The figures that are exact: memory, leaks, counters and the predicted time."""
        if measurement.largest_batch is not None:
            return
        name, settings, judgement = measurement.name, self.settings, self.judgement
        self.old_composition[name] = baseline.composition if baseline else None
        judgement.add(memory.check(measurement, settings, baseline, self.against))
        if baseline is not None and memory.has_other_rules(measurement, baseline):
            judgement.not_checked.append(Finding("other_rules"))
            baseline = None  # Counters, and where a leak shows, follow the rules too.
        elif baseline is not None and memory.has_other_steps(measurement, baseline):
            judgement.not_checked.append(Finding("other_counted_steps"))
            baseline = None
        self.check_leak(measurement, baseline.leak_bytes if baseline else None)
        now, then = measurement.work, baseline.work if baseline else None
        if now and then and now.has_set_up and not then.has_set_up:
            judgement.not_checked.append(Finding("lone_step"))
            return
        if baseline is None or placement.only_handles_data(measurement, then):
            return
        self.chance[name] = batches.chance_of_a_slowdown(measurement, baseline)
        checks = []
        if settings.work is not None and now is not None:
            checks.append(work.check(name, now, settings.work, then, self.against))
        moved = placement.share_brought_over(now, then)
        checks += filter(None, [self._compare_gpu_time(measurement, baseline.gpu_time, moved)])
        is_unlike = now and then and now.has_set_up and now.inherits != then.inherits
        judgement.add(*(map(_of_the_order, checks) if is_unlike else checks))

    def _compare_gpu_time(
        self, measurement: Measurement, old: GpuTimeBaseline | None, moved: float
    ) -> Check | None:
        """A baseline that cannot tell fails no test, not even in a strict run."""
        floor, now = self.settings.gpu_slowdown, measurement.gpu_time
        if floor is None or now is None:
            return None
        if old is not None and old.model == now.model:
            return gpu_time.check(measurement.name, now, floor, old, self.against, moved)
        reason = "no_gpu_time_baseline" if old is None else "other_time_model"
        self.judgement.not_checked.append(Finding(reason))
        return None

    def compare_with(self, measurement: Measurement, old: Measurement, torch: str) -> None:
        """With another measurement in place of a stored baseline."""
        if old.memory.peak_allocated_bytes is not None:
            counters = None if old.work is None else work.baseline_of(old.work, torch)
            time = old.gpu_time and gpu_time.baseline_of(old.gpu_time, torch)
            baseline = memory.baseline_of(old, self.settings, torch)
            baseline = structs.replace(baseline, work=counters, gpu_time=time)
            self.compare(measurement, self.with_details(baseline, old))
        elif measurement.memory.peak_allocated_bytes is not None:
            finding = Finding("nothing_seen")
            self.judgement.add(Check("memory", "inconclusive", finding, measurement.name))

    def check_leak(self, measurement: Measurement, old: leak.Rates | None = None) -> None:
        check, warning = leak.check(measurement, self.settings, old)
        self.judgement.add(check)
        self.judgement.warnings += [warning] if warning else []

    def with_details(self, baseline: MemoryBaseline, measurement: Measurement) -> MemoryBaseline:
        composition, rates = baseline.composition, baseline.leak_bytes
        if composition is None and measurement.composition is not None:
            composition = causes.baseline_of(measurement.composition)
        if leak.is_judged(measurement, self.settings):
            rates = leak.baseline_of(measurement, rates)
        return structs.replace(baseline, composition=composition, leak_bytes=rates)


def _of_the_order(check: Check) -> Check:
    """Only one of the two steps has found a cache filled, or gradients to add to."""
    if check.verdict != "fail":
        return check
    finding = Finding("other_order", grown=check.finding)
    return check.as_noise(finding)


def _maps_buffers(measurement: Measurement) -> bool:
    composition, is_on_the_host = measurement.composition, measurement.memory.source != "measured"
    groups = composition.tensors if composition and is_on_the_host else ()
    return any(each.size_bytes >= MAPPED_BYTES * each.count for each in groups)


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
