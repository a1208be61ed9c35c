"""The values that explain a measurement. Sizes are in bytes and times in seconds."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

Category = Literal[
    "parameters",
    "gradients",
    "optimizer state",
    "activations",
    "inputs",
    "temporaries",
    "workspace",
]
Phase = Literal["data", "forward", "backward", "optimizer", "synchronisation"]

Track = Literal["steps", "phases", "sections", "collectives"]

CATEGORIES: tuple[Category, ...] = get_args(Category)
PHASES: tuple[Phase, ...] = get_args(Phase)
#: Host memory leaks from this much a step.
LEAKING_HOST_BYTES = 32 * 1024


@dataclass(frozen=True)
class Tensors:
    """Like tensors that one line made. What was made out of sight has no operator or line."""

    size_bytes: int
    count: int
    category: Category
    operator: str | None = None
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    module: str | None = None
    #: As in `model.py:41`, its text, and the user's lines that led there, innermost first.
    line: str | None = None
    source: str | None = None
    stack: tuple[str, ...] = ()


@dataclass(frozen=True)
class Composition:
    """What was alive at the peak of allocated memory."""

    #: set-up, forward, backward or optimizer.
    phase: str
    #: They add up to the peak.
    categories: dict[Category, int]
    #: The largest, in order.
    tensors: tuple[Tensors, ...]
    #: The peak of each phase. Here, the scratch of a kernel is a temporary.
    phases: dict[str, dict[Category, int]]
    #: By repeated block, such as `Net.blocks.*`: the activations that checkpointing would drop.
    recomputable: dict[str, int]
    #: Activations that were kept for a backward pass that never came.
    unused_bytes: int = 0
    #: The result of the `cat` or `stack` that set the peak.
    joined_bytes: int = 0
    #: What may be there only by the timing of other threads; None if those hold nothing.
    raced_bytes: int | None = None


@dataclass(frozen=True)
class Sample:
    """Memory in the steps since the sample before."""

    step: int
    #: The highest it was in those steps, and what that was made of.
    peak_bytes: int | None
    categories: dict[Category, int] | None
    #: At the end of the last of them: the device's bytes and allocations, and the host's.
    live_bytes: int
    allocations: int | None
    host_bytes: int
    heap_bytes: int | None


@dataclass(frozen=True)
class Leak:
    where: Literal["device", "host"]
    #: None for a kept graph whose bytes cannot be told from the host's other memory.
    bytes_per_step: float | None
    #: Autograd nodes a step that stay reachable; 0 if no graph is kept.
    nodes_per_step: float = 0.0
    line: str | None = None
    source: str | None = None
    holder: str | None = None
    #: The garbage collector frees it, but only when it happens to run.
    is_cycle: bool = False
    #: Too little host memory to call it a leak. It is noted so that a baseline has it first.
    is_faint: bool = False


@dataclass(frozen=True)
class Tally:
    count: int
    total_s: float
    mean_s: float
    min_s: float
    max_s: float
    deviation_s: float | None


@dataclass(frozen=True)
class Layer:
    """A module's own time in a step, without its children's, and its memory at the peak."""

    name: str
    forward: Tally | None
    backward: Tally | None
    memory_bytes: int


@dataclass(frozen=True)
class LineTime:
    line: str
    source: str
    seconds: float
    #: Of `seconds`, asleep or blocked. None where the run could not tell.
    waiting_s: float | None
    #: Most of it passed between the operators of these lines, where the run could not look.
    #: An end is None at the edge of a step, and in backward.
    between: tuple[str | None, str | None] | None = None


@dataclass(frozen=True)
class Profile:
    """A mean step under instrumentation, which is slower than a plain one and is never gated."""

    steps: int
    phases_s: dict[Phase, float]
    #: The slowest of each, in order.
    operators_s: dict[str, float]
    lines: tuple[LineTime, ...]
    layers: tuple[Layer, ...]
    #: torch's global switches while the steps ran.
    settings: dict[str, str]

    @property
    def step_s(self) -> float:
        return sum(self.phases_s.values())


@dataclass(frozen=True)
class Snapshot:
    step: int
    device_bytes: int
    host_bytes: int


class Span(NamedTuple):
    track: Track
    name: str
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Trace:
    """The first steps as they happened, warm-up and tracking included."""

    began_unix_s: float
    spans: tuple[Span, ...]


@dataclass(frozen=True)
class Communication:
    """A mean step of one rank."""

    #: While at least one collective was in flight, waiting for other ranks included.
    #: With `fake=True` there are no times.
    seconds: float | None
    share: float | None
    step_s: float | None
    #: From the sizes of the tensors, by the ring algorithm.
    bytes_sent: int
    calls: dict[str, float]
    #: Of a rank that stands for all: what they would send together.
    bytes_sent_by_all: int | None = None


@dataclass(frozen=True)
class Rank:
    rank: int
    device: str
    peak_allocated_bytes: int | None
    peak_reserved_bytes: int | None
    step_s: float | None
    communication: Communication | None
    trace: Trace | None = None
    #: Of the steps in the trace.
    series: tuple[Sample, ...] = ()


@dataclass(frozen=True)
class Distributed:
    world_size: int
    ranks: tuple[Rank, ...]
    #: By memory. The measurement's peaks are its.
    worst_rank: int
    #: By real GPU: the sum of its ranks' allocated peaks.
    gpus: dict[str, int]
    #: In a step: the mean over the ranks, and the sum of what they send.
    collective_s: float | None
    collective_share: float | None
    bytes_sent: int | None
    #: The rank that the others wait for; None if they are about even.
    straggler: int | None
    #: Throughput over that of as many ranks alone. Predicted, it is the share outside collectives.
    scaling_efficiency: float | None
    scaling_source: Literal["measured", "predicted"] = "predicted"


@dataclass(frozen=True)
class Variant:
    """One side of a comparison. Ratios are to its baseline, with 95% intervals."""

    name: str
    step_ms: float
    #: The deviation of its steps, as a share of the mean.
    spread: float
    peak_mb: float | None
    #: Above 1 is faster.
    speed: float
    speed_interval: tuple[float, float]
    #: Above 1 is larger. It is exact.
    memory: float | None
    #: Steps a second for each MiB; above 1 is better.
    efficiency: float | None
    efficiency_interval: tuple[float, float] | None
