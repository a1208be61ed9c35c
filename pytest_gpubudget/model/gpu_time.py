"""A step's predicted time on a card, and what it is made of. Times are in seconds."""

from dataclasses import dataclass, field
from typing import Annotated, Final, Literal, NamedTuple

from msgspec import Meta

#: What time is spent on. All but the last three are the card's work.
Reason = Literal[
    "tensor_cores",
    "plain_cores",
    "unaligned",
    "memory",
    "transposes",
    "autotuning",
    "bus",
    "link",
    "launches",
    "syncs",
    "segments",
]
#: Where a stage lies, from the loop.
When = Literal["before", "after"]
Lane = Literal["host", "card", "link"]
#: As they are named in `not_derived`.
COMPILED = "torch.compile graphs"
#: Other ways to launch kernels than one by one, without a wait.
Launching = Literal["CUDA graphs", "CUDA_LAUNCH_BLOCKING"]
GRAPHS: Final = "CUDA graphs"
BLOCKING: Final = "CUDA_LAUNCH_BLOCKING"
_Amount = Annotated[float, Meta(ge=0, lt=1e24)]


class Spread(NamedTuple):
    """A figure in the lightest, the middle and the heaviest step."""

    low: _Amount
    median: _Amount
    high: _Amount


class Cost(NamedTuple):
    """In a mean step: the card's work, and that with the idle time which is due to it."""

    busy_s: _Amount
    step_s: _Amount


@dataclass(frozen=True)
class LineCost:
    #: As in `model.py:41`, and its text.
    line: str
    source: str
    cost: Cost
    reasons: dict[Reason, Cost]


@dataclass(frozen=True)
class Stage:
    """A model's work outside the counted steps: until the end of the first, or after the last."""

    cost: Cost
    flops: Annotated[int, Meta(gt=0)]
    lines: tuple[LineCost, ...]


@dataclass(frozen=True)
class Gain:
    """What a piece of advice would save: of the card's work, and of the step."""

    busy_s: _Amount
    step_s: _Amount


class Stretch(NamedTuple):
    """A part of the predicted timeline, from the start of a step."""

    lane: Lane
    name: str
    start_s: _Amount
    end_s: _Amount
    #: The host does nothing but wait for the card.
    is_waiting: bool = False


@dataclass(frozen=True)
class GpuTime:
    """The prediction for the steps of one measurement, apart from the first."""

    gpu: str
    #: Stands for the rules, the constants and the card's figures. Only equal ones compare.
    model: str
    steps: Annotated[int, Meta(gt=0)]
    #: From the first launch until the card is done; of that, the card's work, and the host's.
    step_s: Spread
    busy_s: Spread
    host_s: _Amount
    #: Where the real median step should lie. An end is None if something is not derived.
    least_s: _Amount | None
    most_s: _Amount | None
    #: What the step ran whose time cannot be derived.
    not_derived: tuple[str, ...]
    #: All of the time by reason, and the costliest lines, layers and kernels.
    reasons: dict[Reason, Cost]
    lines: tuple[LineCost, ...]
    layers: dict[str, Cost]
    kernels: dict[str, Cost]
    #: By kind of advice.
    gains: dict[str, Gain]
    #: Of one step.
    timeline: tuple[Stretch, ...]
    #: What the collectives of a mean step take, hidden or not. `reasons` has what is not hidden.
    link_s: _Amount = 0.0
    #: Of each step in order, if they differ.
    each_step_s: tuple[_Amount, ...] = ()
    each_busy_s: tuple[_Amount, ...] = ()
    #: Only of a test's body.
    stages: dict[When, Stage] = field(default_factory=dict)
    launching: tuple[Launching, ...] = ()
