"""Steps, drift and the trend of one figure over time, on plain numbers."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from pytest_gpubudget.model.checks import verdict_of_change
from pytest_gpubudget.model.thresholds import THRESHOLDS
from pytest_gpubudget.model.units import Margin

#: A noisy figure steps by this many deviations, and drifts with a p below this.
_DEVIATIONS, _DRIFT_P = 3, 0.005
#: Points on each side of a step that have to show it.
_SIDE = 3
#: Another part becomes the bottleneck once it leads by this factor.
_LEAD = 1.2


@dataclass(frozen=True)
class Point:
    #: The commit, or else the report's file.
    label: str
    value: float
    #: What the figure is made of: categories of memory, or phases of a step.
    parts: Mapping[str, float] = field(default_factory=dict)
    #: It comes from too few runs to be believed alone.
    is_noisy: bool = False
    about: str = ""


@dataclass(frozen=True)
class Analysis:
    trend: Literal["improving", "stable", "degrading"]
    #: From the first point to the last, without noise.
    change: float
    #: By the index of the point: a change that the gate would have failed or called improved.
    steps: dict[int, float]
    #: What the other changes add up to, if that is past the margin.
    drift: float | None
    #: By the index from which it holds.
    bottlenecks: dict[int, str]


def analyse(points: Sequence[Point], margin: Margin) -> Analysis:
    values = [point.value for point in points]
    is_noisy = any(point.is_noisy for point in points)

    def is_past(base: float, log_ratio: float) -> bool:
        return verdict_of_change(base, base * math.exp(log_ratio), margin) != "pass"

    logs = list(map(math.log, values))
    smooth = _without_spikes(logs, [point.is_noisy for point in points])
    jumps = [after - before for before, after in itertools.pairwise(smooth)]
    least = _DEVIATIONS * _deviation(logs) if is_noisy else 0.0
    steps = {}
    for index, jump in enumerate(jumps, 1):
        lasting = jump
        if points[index].is_noisy or points[index - 1].is_noisy:
            after = smooth[index : index + _SIDE]
            lasting = median(after) - median(smooth[max(0, index - _SIDE) : index])
            lasting = min(jump, lasting, key=abs) if jump * lasting > 0 else 0.0
        if is_past(values[index - 1], lasting) and abs(lasting) >= least:
            steps[index] = jump
    edges = [0, *steps, len(logs)]
    for start, index, end in zip(edges, edges[1:-1], edges[2:], strict=False) if is_noisy else ():
        # The running median has narrowed the jump, so its size is taken from more points.
        steps[index] = median(logs[index:end][: 2 * _SIDE]) - median(
            logs[start:index][-2 * _SIDE :]
        )
    stepped = list(itertools.accumulate(steps.get(n, 0.0) for n in range(len(logs))))
    rest = [log - done for log, done in zip(logs, stepped, strict=True)]
    drift = _slope_in_noise(rest) if is_noisy else rest[-1] - rest[0]
    total = stepped[-1] + drift
    return Analysis(
        trend="stable"
        if not is_past(values[0], total)
        else "degrading"
        if total > 0
        else "improving",
        change=math.expm1(total),
        steps={index: math.expm1(jump) for index, jump in steps.items()},
        drift=math.expm1(drift) if is_past(values[0], drift) else None,
        bottlenecks=_bottlenecks(points),
    )


def _without_spikes(logs: Sequence[float], is_noisy: Sequence[bool]) -> list[float]:
    """A running median. A noisy end has no second neighbour, so it counts only beyond doubt."""
    smooth, beyond_doubt = list(logs), math.log(THRESHOLDS.few_runs)
    for index in range(1, len(logs) - 1):
        smooth[index] = median(logs[index - 1 : index + 2]) if is_noisy[index] else logs[index]
    for end, neighbour in ((0, 1), (-1, -2)) if len(logs) > 1 else ():
        if is_noisy[end] and abs(logs[end] - smooth[neighbour]) < beyond_doubt:
            smooth[end] = smooth[neighbour]
    return smooth


def _deviation(logs: Sequence[float]) -> float:
    """Of one point, from the differences between neighbours, which a step or drift barely moves."""
    changes = [after - before for before, after in itertools.pairwise(logs)]
    if len(changes) < _SIDE:
        return 0.0
    usual = median(changes)
    return 1.4826 * median(abs(change - usual) for change in changes) / math.sqrt(2)


def _slope_in_noise(logs: Sequence[float]) -> float:
    """Over the whole series, by Theil and Sen; 0 unless Mann and Kendall's test finds a trend."""
    from scipy import stats

    if len(set(logs)) < _SIDE or not stats.kendalltau(range(len(logs)), logs)[1] < _DRIFT_P:
        return 0.0
    return float(stats.theilslopes(logs)[0]) * (len(logs) - 1)


def _bottlenecks(points: Sequence[Point]) -> dict[int, str]:
    found: dict[int, str] = {}
    current = None
    for index, point in enumerate(points):
        leader = max(point.parts, key=point.parts.__getitem__, default=None)
        if leader is not None and point.parts[leader] > _LEAD * point.parts.get(current or "", 0):
            found[index] = current = leader
    return found
