"""From timed steps to a run, on plain numbers: warm-up, waiting, blocks, and when to stop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean, median, stdev
from typing import TypeVar

from pytest_gpubudget.model import Run, Step

#: Steps are averaged in blocks, and the median block counts. A pause in every tenth step is in
#: every block, which a median step would miss; a single hiccup is in one, which a mean would not.
BLOCK = 10
MIN_STEPS, MAX_STEPS = 5, 1000

#: Seconds of steps after which sampling stops: if stable, as a rule, if noisy, and at the latest.
_STABLE_S, _USUAL_S, _NOISY_S, _LATEST_S = 0.1, 0.3, 1.0, 3.0
_STABLE = 0.01
#: Helpers that waited for more than this share of a step have delayed it by an unknown time.
_DISTURBED = 0.02
_WARMUP_FACTOR = 1.5

T = TypeVar("T")


def cost(step: Step) -> float | None:
    """The step's time had it never waited for a core; None if that cannot be told."""
    if step.helpers_wait_s > _DISTURBED * step.wall_s:
        return None
    return _at_most(step)


def _at_most(step: Step) -> float:
    # The wait is read just outside the step, so it may be a little too long.
    return min(step.wall_s, max(step.wall_s - step.wait_s, step.cpu_s, step.wall_s / 1000))


def _at_least(step: Step) -> float:
    return max(_at_most(step) - step.helpers_wait_s, step.wall_s / 1000)


def blame_waits(steps: Sequence[Step], others_cpu_s: float, on_gpu: bool) -> list[Step]:
    """Keeps the waits that other processes caused. Too many threads are the code's own doing."""
    waited_s = sum(step.wait_s + step.helpers_wait_s for step in steps)
    if waited_s > 4 * max(others_cpu_s, 0) + 0.05:
        return [step._replace(wait_s=0, helpers_wait_s=0) for step in steps]
    if on_gpu:  # The GPU works on while the host waits, so no wait can simply be taken off.
        return [s._replace(wait_s=0, helpers_wait_s=s.helpers_wait_s + s.wait_s) for s in steps]
    return list(steps)


def warmup_steps(times_s: Sequence[float]) -> int:
    """How many steps at the start are unlike the later half: lazy set-up, compiling, tuning."""
    half = len(times_s) // 2
    later, count = times_s[half:], 0
    if len(later) >= BLOCK:  # Enough for a regular pause to show in the later half too.
        slowest = _WARMUP_FACTOR * max(later)
        count = max((index + 1 for index in range(half) if times_s[index] > slowest), default=0)
    usual = _WARMUP_FACTOR * median(later)
    while count < half and times_s[count] > usual:
        count += 1
    return count


def blocks(items: Sequence[T]) -> list[Sequence[T]]:
    """Whole blocks, counted from the end; or one short block."""
    starts = range(len(items) % BLOCK, len(items), BLOCK)
    return [items[start : start + BLOCK] for start in starts] or [items]


def is_enough(steps: Sequence[Step]) -> bool:
    """Whether `profiler(step)` can stop sampling."""
    if not steps or len(steps) % BLOCK:
        return False
    times_s = [_at_most(step) for step in steps]
    if len(steps) >= MAX_STEPS or sum(step.wall_s for step in steps) >= _LATEST_S:
        return True
    warm = steps[warmup_steps(times_s) :]
    is_still_warming = median(times_s[: len(steps) // 2]) > _WARMUP_FACTOR * median(times_s[-5:])
    if len(warm) < 2 * BLOCK or is_still_warming:
        return False
    if sum(step.wall_s for step in warm) >= _NOISY_S:
        return True
    costs = [seconds for step in warm if (seconds := cost(step)) is not None]
    if len(costs) < 3 * BLOCK or sum(costs) < _STABLE_S:
        return False
    means = [fmean(block) for block in blocks(costs)]
    return sum(costs) >= _USUAL_S or stdev(means) / math.sqrt(len(means)) <= _STABLE * fmean(means)


def summarise(
    steps: Sequence[Step],
    *,
    on_gpu: bool = False,
    overhead_s: float = 0.0,
    disturbance: str | None = None,
    threads: int = 1,
) -> Run:
    warm = steps[warmup_steps([_at_most(step) for step in steps]) :]
    usable = [step for step in warm if cost(step) is not None]
    is_clear = len(usable) >= min(MIN_STEPS, len(warm))
    chosen = usable if is_clear else warm

    python_s = _typical([step.python_s for step in chosen])
    torch_times = [step.torch_s for step in chosen if step.torch_s is not None]
    torch_s = _typical(torch_times) if torch_times else None
    busy = 0.0 if on_gpu else sum(map(_busy, chosen)) / sum(map(_at_most, chosen))

    def at_the_runs_pace(block: Sequence[Step]) -> float:
        reference_s = fmean(s.python_s + (s.torch_s or torch_s or 0) for s in block)
        return rescale(fmean(map(_at_most, block)), busy, reference_s / (python_s + (torch_s or 0)))

    cost_s = median(map(at_the_runs_pace, blocks(chosen)))
    least = 1.0 if is_clear else sum(map(_at_least, warm)) / sum(map(_at_most, warm))
    return Run(
        step_s=median(step.wall_s for step in steps),
        cost_s=cost_s,
        least_s=cost_s * least,
        busy=None if on_gpu else busy,
        python_s=python_s,
        torch_s=torch_s,
        overhead_s=overhead_s,
        disturbance=disturbance,
        threads=threads,
    )


def rescale(seconds: float, busy: float, pace: float) -> float:
    """The time on a machine `pace` times as fast. Sleep and I/O do not speed up with it."""
    return seconds * (1 - busy + busy / pace)


def paired_costs(new: Sequence[Step], old: Sequence[Step]) -> tuple[float, float]:
    """A step's time on each side, from steps that were taken in turns."""
    pairs = list(zip(new, old, strict=False))
    start = max(warmup_steps([_at_most(pair[side]) for pair in pairs]) for side in (0, 1))
    pairs = pairs[start:]
    times = [(a, b) for x, y in pairs if (a := cost(x)) is not None and (b := cost(y)) is not None]
    if len(times) < min(BLOCK, len(pairs)):  # Raw times are noisy, but fair to both sides.
        times = [(x.wall_s, y.wall_s) for x, y in pairs]
    ratios = sorted(
        math.log(sum(a for a, _ in block) / sum(b for _, b in block)) for block in blocks(times)
    )
    trimmed = (len(ratios) + 1) // 5
    old_s = _typical([b for _, b in times])
    return old_s * math.exp(fmean(ratios[trimmed : len(ratios) - trimmed])), old_s


def _busy(step: Step) -> float:
    return min(_at_most(step), step.cpu_s + step.helpers_cpu_s)


def _typical(values: Sequence[float]) -> float:
    return median(fmean(block) for block in blocks(values))
