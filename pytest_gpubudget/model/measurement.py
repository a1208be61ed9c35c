"""The values that travel from a test to the report. A figure that is not known is None."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from pytest_gpubudget.model.details import (
    Communication,
    Composition,
    Distributed,
    Leak,
    Profile,
    Sample,
    Snapshot,
    Tally,
    Trace,
)
from pytest_gpubudget.model.gpu_time import GpuTime

Source = Literal["measured", "predicted", "cpu"]
OnHost = Literal["tensors", "model and tensors"]
Metric = Literal["allocated", "reserved", "process"]

#: A time or a size. A saved report that has another is refused.
Seconds = Annotated[float, Meta(gt=0, lt=1e24)]
Bytes = Annotated[int, Meta(gt=0)]
COUNTERS = ("operators", "flops", "bytes", "syncs")
HostCounter = Literal["operators", "flops", "bytes"]
#: Counters that are kept with their lines. All but the last need a predicted GPU.
LINE_COUNTERS = (
    *("gpu_syncs", "bus_bytes", "cache_flushes", "segments"),
    *("plain_flops", "host_flops", "transposes", "graph_breaks"),
)
#: The operators that only describe a tensor anew.
VIEWS = frozenset(
    f"aten::{name}"
    for name in (
        *("view", "_unsafe_view", "_reshape_alias", "as_strided", "t", "transpose", "permute"),
        *("expand", "squeeze", "unsqueeze", "select", "slice", "split", "split_with_sizes"),
        *("unbind", "diagonal", "unfold", "view_as_real", "view_as_complex"),
        *("t_", "transpose_", "squeeze_", "unsqueeze_", "as_strided_"),
    )
)
#: In `Work`, for an operator that no line of the user's has called.
NO_LINE = "in a library"


@dataclass(frozen=True)
class GpuStatus:
    """What NVML says about a card at one moment."""

    #: This process's memory on the card, as nvidia-smi shows it.
    process_bytes: int | None = None
    used_bytes: int | None = None
    total_bytes: int | None = None
    utilization_percent: int | None = None
    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    #: Why the clocks are held down; empty when they are not.
    throttling: tuple[str, ...] | None = None
    #: Compute processes on the card that do not belong to this test run, and their memory.
    other_processes: int | None = None
    other_processes_bytes: int | None = None
    #: The reason for each field that is None, by field name.
    unavailable: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Peaks:
    """Peak device memory by each metric."""

    peak_allocated_bytes: Bytes | None = None
    peak_reserved_bytes: Bytes | None = None
    peak_process_bytes: int | None = None

    def peak(self, metric: Metric) -> int | None:
        figure: int | None = getattr(self, f"peak_{metric}_bytes")
        return figure

    def severity(self, metric: Metric) -> tuple[int, int]:
        """Orders ranks or cards, for the budget to be applied to the worst."""
        return self.peak(metric) or 0, self.peak_allocated_bytes or 0


@dataclass(frozen=True)
class Prediction:
    """What predicted peaks are for, and how far they can be trusted."""

    gpu: str
    gpu_memory_bytes: int
    #: Assumed; it is part of the process's peak.
    context_bytes: int
    #: Whether the reserved peak and the context fit the card.
    fits: bool | None = None
    #: What the test used whose memory on CUDA cannot be derived.
    not_derived: tuple[str, ...] = ()
    #: Prediction over real peak, less one, as seen on published peaks; None where none apply.
    error_range: tuple[float, float] | None = None
    #: The version of the rules that made the peaks. Only peaks of one version compare exactly.
    rules: int = 1
    #: How far cuDNN's choice of kernels may put the real peaks below and above these.
    below_bytes: int = 0
    above_bytes: int = 0
    #: What was counted on the card though the code never put it there.
    assumed: tuple[str, ...] = ()
    #: What an unmarked test has, if it puts nothing on the device. The peaks count all of it.
    on_host: OnHost | None = None
    #: It is a card of the user's own, for which no time can be predicted.
    lacks_speeds: bool = False


@dataclass(frozen=True)
class LineCount:
    """A line of the user's, as in `model.py:41`, with its text and what it adds to a figure."""

    line: str
    source: str
    amount: float


@dataclass(frozen=True)
class Memory(Peaks):
    """The peaks of one measurement, and what is known about them."""

    source: Source = "cpu"
    #: The reason for each metric that is None.
    unavailable: dict[str, str] = field(default_factory=dict)
    #: Why the peaks may miss part of the work, such as tensors on another device.
    incomplete: str | None = None
    #: How many steps the peaks cover, warm-up included, and in which of them the peak fell.
    window_steps: int = 0
    peak_step: int | None = None
    #: What each fixture held when the test began; included in the peaks.
    fixture_bytes: dict[str, int] = field(default_factory=dict)
    #: Why a peak within its limit proves nothing, though it is the same in every run.
    elsewhere: str | None = None
    #: What only the garbage collector freed: in all, and before the first step had ended.
    collected_bytes: int = 0
    collected_early_bytes: int = 0
    #: The other tensors from before the test that it used; included in the peaks. Without a GPU,
    #: only those that it would have made along with one that it used.
    earlier_bytes: int | None = None
    #: The part of the peaks that earlier tests added to shared fixtures.
    inherited_bytes: int = 0
    #: The most that the workspaces which `cudnn.benchmark` chose can have added to the peak.
    searched_bytes: int = 0
    prediction: Prediction | None = None
    #: At the end: the share of reserved memory that is free, but stuck in part-used segments.
    fragmentation: float | None = None
    #: Of a predicted peak: the lines whose tensors made the allocator reserve most, with the bytes.
    reserved_by: tuple[LineCount, ...] = ()
    #: How often the allocator had to empty its cache to make room.
    allocator_retries: int | None = None
    #: By card, if several were used. The figures above are then those of the worst.
    devices: dict[str, Peaks] = field(default_factory=dict)
    #: Which that is, as in `cuda:1` or `rank 1 of 2`.
    worst: str | None = None

    def why_no(self, metric: Metric) -> str:
        """For a peak that is None. A report that someone has edited may not say."""
        return self.unavailable.get(metric, "it is not in the report")

    @property
    def on_host(self) -> OnHost | None:
        return self.prediction.on_host if self.prediction else None

    @property
    def efficiency(self) -> float | None:
        allocated, reserved = self.peak_allocated_bytes, self.peak_reserved_bytes
        return allocated / reserved if allocated and reserved else None


@dataclass(frozen=True)
class Host:
    #: Peak resident memory, child processes included, over what it was when the test began.
    growth_bytes: int | None = None
    #: CPU time over wall time: 200 is two busy cores.
    cpu_percent: float | None = None
    #: Of the whole machine, in the same unit.
    io_wait_percent: float | None = None


class Step(NamedTuple):
    """One timed step. Helpers are the process's other threads and its children."""

    wall_s: float
    cpu_s: float = 0.0
    #: Of the Python threads and child processes that the step may be blocked on.
    workers_cpu_s: float = 0.0
    #: Time spent ready to run, but without a core.
    wait_s: float = 0.0
    helpers_wait_s: float = 0.0
    #: The latest reference step, by part; one that was spoiled is left out.
    reference_s: Mapping[str, float] = {"python": 1.0}
    #: The most of its time that a GPU's throttling can explain.
    throttled_s: float = 0.0
    #: The share of it in which a GPU may have been waiting for the host.
    host_share: float = 1.0


@dataclass(frozen=True)
class Run:
    """One process's timing of one measurement: a single sample for the t-test."""

    #: The median step, as the clock showed it.
    step_s: Seconds
    #: The mean step of the middle blocks, without warm-up and without waiting for a core.
    cost_s: Seconds
    #: Equal to `cost_s`, unless helpers waited too: then the true cost lies between the two.
    least_s: Seconds
    #: The share of the cost that is computing, not sleep or I/O. None if the step may not follow
    #: the processor's pace at all: on a GPU, or when it is as regular as a clock.
    busy: float | None
    #: The reference step, by part.
    reference_s: dict[str, Seconds]
    #: An upper estimate of what memory tracking added to a step; 0 if it was off.
    overhead_s: float = 0.0
    #: What the GPU reported that makes times untrustworthy.
    disturbance: str | None = None
    threads: int = 1
    #: Its steps ran CUDA's choice of kernels, so their time says nothing about a plain step.
    was_predicting: bool = False
    #: Coverage, a debugger or a profiler followed its Python code, which slows some steps more.
    was_traced: bool = False
    #: The steps between two waits for the device. Runs compare only if it is equal.
    block: int = 1
    #: The most of the cost that the GPU's throttling and its other users can explain.
    card_share: float = 0.0
    #: The most of the cost that the host can explain: less than all, if a GPU had work in hand.
    host_share: float = 1.0
    #: The GPU's mean clock while it had work.
    clock_mhz: int | None = None
    #: It was taken in pytest's own process, as the GPU admits no other.
    shares_process: bool = False
    #: How many threads the code gave torch. `threads` is less if the step was timed on one.
    own_threads: int | None = None

    @property
    def is_narrowed(self) -> bool:
        return self.threads < (self.own_threads or 0)

    @property
    def own_share(self) -> float:
        """The least of the cost that is not the GPU's doing. A disturbance may have no size."""
        return max(1e-3, 1 - (self.card_share or bool(self.disturbance)))

    @property
    def is_clear(self) -> bool:
        return self.least_s == self.cost_s and self.disturbance is None


@dataclass(frozen=True)
class Manner:
    """How the steps of one measurement are timed, to match what they are compared with."""

    #: A GPU is waited for after each step.
    step_by_step: bool = False
    #: If the code gives torch this many threads, the steps are timed on one.
    one_thread_of: int | None = None
    #: As for a baseline without `own_threads`: the heap keeps large buffers too, optimizers pay
    #: for the predicted GPU, and no thread is woken before the reference step.
    is_former: bool = False


@dataclass(frozen=True)
class Count:
    """A counter in the lightest, the middle and the heaviest step."""

    low: Annotated[int, Meta(ge=0)]
    median: int
    high: int
    #: Of each step in order, if they differ.
    each: tuple[Annotated[int, Meta(ge=0)], ...] = ()

    @classmethod
    def of(cls, each: Sequence[int]) -> "Count":
        low, high = min(each), max(each)
        return cls(low, statistics.median_low(each), high, tuple(each) if low < high else ())


@dataclass(frozen=True)
class LineCounts:
    """A counter, and the lines that add most to it in a mean step."""

    count: Count
    lines: tuple[LineCount, ...]


@dataclass(frozen=True)
class Work:
    """What the steps did, apart from the first. None of it depends on the machine's speed."""

    steps: Annotated[int, Meta(ge=1)]
    #: By the names in COUNTERS.
    counts: dict[str, Count]
    #: Graphs that torch.compile made in those steps, in all.
    recompiles: int | None
    #: By operator: mean calls a step, and the user's line that makes most of them.
    calls: dict[str, float]
    lines: dict[str, str]
    #: By counter: the operator and line that add most to it, and that line alone.
    largest: dict[str, str]
    largest_lines: dict[str, str] = field(default_factory=dict)
    #: Those of LINE_COUNTERS and recompiles that are not zero; None if they were not counted.
    by_line: dict[str, LineCounts] | None = None
    #: Its one step is the second of two, and so includes no set-up.
    is_second: bool = False
    #: Its one step found what earlier tests had left: gradients to add to, or a filled cache.
    inherits: bool = False
    #: By the names in COUNTERS: of the first step, if it is left out.
    first: dict[str, Annotated[int, Meta(ge=0)]] = field(default_factory=dict)
    #: Beside a predicted GPU: what of a mean step the code has left on the host, without views.
    on_host: dict[HostCounter, Annotated[float, Meta(gt=0)]] = field(default_factory=dict)

    @property
    def has_set_up(self) -> bool:
        return self.steps == 1 and not self.is_second


class Numbered(NamedTuple):
    """A case of a test whose id only gives its position, as `shape0` does."""

    #: Digests of its parameters, and of all the numbered ones of its function, and their number.
    own: str
    among: str
    size: int

    def is_another_than(self, old: "Numbered | None") -> bool:
        """Whether cases were added, removed or reordered. One that was only edited is the same."""
        if old is None or self.own == old.own:
            return False
        return self.size != old.size or self.among == old.among


@dataclass(frozen=True)
class Measurement:
    """All that was found out about one measuring call, or about a test's body."""

    name: str
    memory: Memory
    host: Host = field(default_factory=Host)
    gpu: GpuStatus | None = None
    #: None if no step finished.
    run: Run | None = None
    work: Work | None = None
    #: Only with a predicted GPU whose speeds are known.
    gpu_time: GpuTime | None = None
    #: Kept only in a run that took turns with another, to be paired with that run's.
    steps: tuple[Step, ...] = ()
    #: Each step after the warm-up.
    times_s: tuple[Seconds, ...] = ()
    #: Each scalar that the step returned, warm-up included.
    losses: tuple[float, ...] = ()
    #: The sum of all steps, warm-up included.
    total_s: float = 0.0
    items: float | None = None
    #: What a search for the largest batch found. Its peak is that batch's, and has no baseline.
    largest_batch: int | None = None
    composition: Composition | None = None
    series: tuple[Sample, ...] = ()
    leak: Leak | None = None
    profile: Profile | None = None
    #: The numbers that its optimizers train.
    parameters: int | None = None
    #: Several optimizers took turns in a test's body, and a step has a turn of each.
    in_turns: bool = False
    sections: dict[str, Tally] = field(default_factory=dict)
    snapshots: dict[str, Snapshot] = field(default_factory=dict)
    trace: Trace | None = None
    #: Of one rank. Once the ranks are merged, `distributed` has theirs, and their traces.
    communication: Communication | None = None
    distributed: Distributed | None = None
    #: The same measurement's runs in fresh processes, once it has been judged.
    fresh_runs: tuple[Run, ...] = ()
    numbered: Numbered | None = None

    def is_another_case_than(self, old: Numbered | None) -> bool:
        return self.numbered is not None and self.numbered.is_another_than(old)

    @property
    def slowest_section(self) -> str | None:
        """By total time."""
        return max(self.sections, key=lambda name: self.sections[name].total_s, default=None)

    @property
    def gpu_step_ms(self) -> float | None:
        return None if self.gpu_time is None else round(self.gpu_time.step_s.median * 1e3, 6)

    @property
    def items_per_s(self) -> float | None:
        return self.items / self.run.step_s if self.items and self.run else None


#: What one process measured, by name.
Measured = Mapping[str, Measurement]
