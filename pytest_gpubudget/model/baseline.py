"""What is stored of a measurement, to compare later ones with. msgspec checks the types."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from pytest_gpubudget.model.details import Category
from pytest_gpubudget.model.gpu_time import Launching, Spread, When
from pytest_gpubudget.model.measurement import (
    COUNTERS,
    LINE_COUNTERS,
    Bytes,
    Count,
    HostCounter,
    Manner,
    Metric,
    Numbered,
)

FileKind = Literal["memory", "time"]
KINDS: tuple[FileKind, ...] = ("memory", "time")
_Whole = Annotated[int, Meta(ge=0)]
_Several = Annotated[int, Meta(gt=0)]
_Amount = Annotated[float, Meta(ge=0, lt=1e24)]
_Positive = Annotated[float, Meta(gt=1e-12, lt=1e24)]
#: One number, or the least, the median and the most. With bounds, this union crashes msgspec.
_Counter = int | tuple[int, int, int]


class _Stored(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """An unknown key is refused, as a rewrite would drop it and a typo would turn a check off."""


class CompositionBaseline(_Stored, frozen=True):
    categories: dict[Category, Bytes]
    #: The largest kinds of tensor, by category, operator, dtype and shape.
    tensors: dict[str, Bytes]
    #: Other threads than the test's own had made some of them.
    has_threads: bool = False


class ProfileBaseline(_Stored, frozen=True):
    """Milliseconds a step. Lines go by their text, so that moving one changes nothing."""

    phases: dict[str, _Positive]
    operators: dict[str, _Positive]
    layers: dict[str, _Positive]
    lines: dict[str, _Positive]
    settings: dict[str, str]


class StageBaseline(_Stored, frozen=True):
    #: Milliseconds of the card's work, and in all.
    ms: tuple[_Amount, _Amount]
    flops: _Several
    lines: dict[str, tuple[_Amount, _Amount]]


class GpuTimeBaseline(_Stored, frozen=True):
    model: str
    torch: str
    steps: _Several
    #: One figure, or the least, the median and the most.
    step_ms: tuple[_Amount, ...]
    busy_ms: tuple[_Amount, ...]
    #: Milliseconds of the card's work, and of the step. Lines go by their text.
    reasons: dict[str, tuple[_Amount, _Amount]]
    lines: dict[str, tuple[_Amount, _Amount]]
    layers: dict[str, tuple[_Amount, _Amount]]
    kernels: dict[str, tuple[_Amount, _Amount]]
    #: Where the steps differ: those in order, or the means of neighbours among them.
    each_step_ms: tuple[_Amount, ...] = ()
    each_busy_ms: tuple[_Amount, ...] = ()
    stages: dict[When, StageBaseline] = {}
    launching: tuple[Launching, ...] = ()

    def __post_init__(self) -> None:
        for ends in (self.step_ms, self.busy_ms):
            if len(ends) not in (1, 3) or sorted(ends) != list(ends):
                raise ValueError("a time should be [ms] or [least, median, most]")

    @property
    def step_s(self) -> Spread:
        return Spread(*(ms / 1e3 for ms in (self.step_ms * 3)[:3]))

    @property
    def busy_s(self) -> Spread:
        return Spread(*(ms / 1e3 for ms in (self.busy_ms * 3)[:3]))


class LineCountsBaseline(_Stored, frozen=True):
    count: _Counter
    #: A step, by the text of the line.
    lines: dict[str, _Amount]

    def __post_init__(self) -> None:
        count_of(self.count, "count")


def count_of(stored: _Counter, name: str) -> Count:
    count = Count(*[stored] * 3 if isinstance(stored, int) else stored)
    if not 0 <= count.low <= count.median <= count.high:
        raise ValueError(f"{name} should be a count or [least, median, most]")
    return count


class WorkBaseline(_Stored, frozen=True):
    steps: _Several
    calls: dict[str, _Amount]
    torch: str
    operators: _Counter
    flops: _Counter
    bytes: _Counter
    syncs: _Counter
    recompiles: _Whole | None = None
    #: As in `Work`, without recompiles.
    by_line: dict[str, LineCountsBaseline] | None = None
    is_second: bool = False
    inherits: bool = False
    #: By counter, where the steps differ: those in order, or the means of neighbours among them.
    each: dict[str, tuple[_Amount, ...]] = {}
    on_host: dict[HostCounter, _Positive] = {}

    def __post_init__(self) -> None:
        for name in COUNTERS:
            count_of(getattr(self, name), name)
        unknown = (self.by_line or {}).keys() - set(LINE_COUNTERS)
        if unknown := unknown | (self.each.keys() - {*COUNTERS, *LINE_COUNTERS}):
            raise ValueError(f"{min(unknown)} is no counter")

    @property
    def has_set_up(self) -> bool:
        return self.steps == 1 and not self.is_second

    @property
    def counts(self) -> dict[str, Count]:
        return {name: count_of(getattr(self, name), name) for name in COUNTERS}


class GarbageBaseline(_Stored, frozen=True):
    #: The peak could have been higher by as much.
    collected_bytes: Bytes
    #: The most that the allocated peak can be without what piles up between steps.
    floor_bytes: Bytes


class MemoryBaseline(_Stored, frozen=True):
    peak_allocated_bytes: Bytes
    torch: str
    peak_reserved_bytes: Bytes | None = None
    peak_process_bytes: Bytes | None = None
    work: WorkBaseline | None = None
    gpu_time: GpuTimeBaseline | None = None
    composition: CompositionBaseline | None = None
    #: Bytes a step; empty without a leak, and None if that is not known.
    leak_bytes: dict[Literal["device", "host"], Bytes] | None = None
    #: Whether the peaks include `Memory.earlier_bytes`.
    counts_earlier: bool = False
    #: Whether they include what `Prediction.on_host` names.
    counts_the_host: bool = False
    #: As in `Prediction`; None for the first version, and for peaks that are not predicted.
    rules: _Several | None = None
    garbage: GarbageBaseline | None = None
    #: The id that the test had before it was renamed, which no other test is then matched to.
    formerly: str | None = None
    numbered: Numbered | None = None

    def peak(self, metric: Metric) -> int | None:
        figure: int | None = getattr(self, f"peak_{metric}_bytes")
        return figure


class TimeBaseline(_Stored, frozen=True):
    #: Each run's cost at the pace of the reference step below, and its raw median step.
    runs_ms: tuple[_Positive, ...]
    raw_ms: tuple[_Positive, ...]
    #: By part of the reference step: its time, and its share in this test's step.
    reference_ms: dict[str, _Positive]
    weights: dict[str, _Amount]
    threads: _Several
    torch: str
    #: The runs are only upper bounds, as the machine was busy throughout.
    disturbed: bool = False
    reference_version: _Several = 1
    profile: ProfileBaseline | None = None
    #: The share of a step that follows the processor's pace. Only the history needs it.
    busy: Annotated[float, Meta(ge=0, le=1)] | None = None
    #: As in `Run`, on a GPU. Without `block`, the card was waited for after each step.
    block: _Several | None = None
    clock_mhz: _Several | None = None
    #: As in `Run`. `Manner` says how a baseline without it was timed.
    own_threads: _Several | None = None
    #: The step's time on one thread over its time on `own_threads`, where that is known.
    speedup: _Positive | None = None
    #: It is the one run in pytest's own process, of a test that is not run again.
    coarse: bool = False

    @property
    def is_narrowed(self) -> bool:
        return self.threads < (self.own_threads or 0)

    @property
    def manner(self) -> Manner:
        one_thread_of = self.own_threads if self.is_narrowed else None
        return Manner(self.block is None, one_thread_of, is_former=self.own_threads is None)


Baseline = MemoryBaseline | TimeBaseline
#: One test's baselines, by the name of the measurement.
Entry = dict[str, Baseline]
