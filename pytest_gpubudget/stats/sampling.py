"""From timed steps to a run, on plain numbers: warm-up, waiting, blocks, and when to stop."""

import math
from collections.abc import Sequence
from statistics import fmean, median, quantiles, stdev
from typing import NamedTuple, TypeVar

from pytest_gpubudget.model.measurement import Run, Step
from pytest_gpubudget.stats import pace

#: Steps are averaged in blocks, and the middle blocks count. A pause in every tenth step is in
#: every block, which a median step would miss; a single hiccup is in one, which a mean would not.
BLOCK = 10
MIN_STEPS, MAX_STEPS = 5, 300

#: Seconds of steps after which sampling stops: if stable, as a rule, if noisy, and at the latest.
_STABLE_S, _USUAL_S, _NOISY_S, _LATEST_S = 0.1, 0.15, 0.8, 3.0
_STABLE = 0.01
#: Helpers that waited for more than this share of a step have delayed it by an unknown time.
_DISTURBED = 0.02
#: A GPU's step hands over to the backward thread and back, and waking a thread takes a moment
#: even on an idle machine. Up to this much, and this share of the step, is no sign of a busy one.
_WAKING_S, _WAKING = 200e-6, 0.25
_WARMUP_FACTOR = 1.5
#: A stray run is slower than the median run by both this ratio and this many median deviations.
_STRAY_RATIO, _STRAY_DEVIATIONS = 1.15, 6

T = TypeVar("T")


def cost(step: Step) -> float | None:
    """The step's time had it never waited for a core; None if that cannot be told."""
    if step.helpers_wait_s + step.throttled_s > _DISTURBED * step.wall_s:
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
    return list(map(_on_gpu, steps) if on_gpu else steps)


def _on_gpu(step: Step) -> Step:
    """The card works on while the host waits, so only a short wait can simply be taken off."""
    waited_s = step.wait_s + step.helpers_wait_s
    if waited_s <= min(_WAKING_S, _WAKING * step.wall_s):
        return step._replace(wait_s=waited_s, helpers_wait_s=0)
    return step._replace(wait_s=0, helpers_wait_s=waited_s)


class Overlapped(NamedTuple):
    #: When each step began to be the one that is waited for, and its seconds.
    spans: list[tuple[float, float]]
    #: For how long the card may have been waiting for the host.
    exposed_s: float


def overlapped(
    steps: Sequence[tuple[float, float, float]], wait: tuple[float, float] | None
) -> Overlapped:
    """The times of steps, from when the host began and ended each and when the card ended it.

    `wait` is the closing wait for the card. What outlasts the last step is work that no step's end
    has shown, as on another stream, and is shared among them.
    """
    spans, exposed_s, reached = [], 0.0, -math.inf
    for began, ended, done in steps:
        start = max(began, reached)
        reached = max(ended, done, start)
        exposed_s += max(0.0, ended - start)
        spans.append((start, reached - start))
    rest_s = max(0.0, wait[1] - max(wait[0], reached)) if wait else 0.0
    share_s = rest_s / len(spans)
    return Overlapped(
        [(start + n * share_s, max(s + share_s, 1e-9)) for n, (start, s) in enumerate(spans)],
        exposed_s + rest_s,
    )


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
    warm, took_s = steps[warmup_steps(times_s) :], sum(step.wall_s for step in steps)
    costs = [seconds for step in warm if (seconds := cost(step)) is not None]
    if len(steps) >= MAX_STEPS or took_s >= _LATEST_S * (3 if 0 < len(costs) < MIN_STEPS else 1):
        return True
    if len(warm) < 2 * BLOCK:
        return False
    first, last = times_s[-len(warm) :][:BLOCK], times_s[-BLOCK:]
    if median(first) > _WARMUP_FACTOR * median(last):  # It is still getting faster.
        return False
    if sum(step.wall_s for step in warm) >= _NOISY_S:
        return not 0 < len(costs) < MIN_STEPS  # A busy machine has pauses, which may be enough.
    if len(costs) < 3 * BLOCK or sum(costs) < _STABLE_S:
        return False
    means = [fmean(block) for block in blocks(costs)]
    return sum(costs) >= _USUAL_S or stdev(means) / math.sqrt(len(means)) <= _STABLE * fmean(means)


def summarise(
    steps: Sequence[Step],
    *,
    on_gpu: bool = False,
    overhead_s: float = 0.0,
    threads: int = 1,
) -> Run:
    warm = steps[warmup_steps([_at_most(step) for step in steps]) :]
    usable = [step for step in warm if cost(step) is not None]
    is_clear = len(usable) >= min(MIN_STEPS, len(warm))
    chosen = usable if is_clear else warm

    busy = 0.0 if on_gpu else sum(map(_busy, chosen)) / sum(map(_at_most, chosen))
    overall = _reference(chosen)

    def at_the_runs_pace(block: Sequence[Step]) -> float:
        block_pace = pace.pace(_reference(block), overall, dict.fromkeys(overall, 1))
        return pace.rescale(fmean(map(_at_most, block)), busy, block_pace)

    kept = [
        step for block in _middle(sorted(blocks(chosen), key=at_the_runs_pace)) for step in block
    ]
    cost_s = fmean(map(_at_most, kept))
    least = 1.0 if is_clear else sum(map(_at_least, warm)) / sum(map(_at_most, warm))
    return Run(
        step_s=median(step.wall_s for step in steps),
        cost_s=cost_s,
        least_s=cost_s * least,
        busy=None if on_gpu or (busy > 0.5 and _is_regular(chosen)) else busy,
        reference_s=overall | _reference(kept),
        overhead_s=overhead_s,
        host_share=fmean(step.host_share for step in kept),
        card_share=0.0 if is_clear else _throttled(warm),
        threads=threads,
    )


def without_strays(runs: Sequence[Run]) -> list[Run]:
    """Leaves out up to a quarter of the runs, if they are far slower than the rest at one pace.

    A virtual machine's host can take the core away unseen, which looks like sleep. One such run
    would widen the t-test until it is blind.
    """
    if len(runs) < 5:
        return list(runs)
    parts = runs[0].reference_s
    paces = (pace.pace(run.reference_s, parts, dict.fromkeys(parts, 1)) for run in runs)
    costs = [
        math.log(pace.rescale(run.cost_s, run.busy or 0, its_pace))
        for run, its_pace in zip(runs, paces, strict=True)
    ]
    middle = median(costs)
    deviation = median(abs(each - middle) for each in costs)
    limit = middle + max(math.log(_STRAY_RATIO), _STRAY_DEVIATIONS * deviation)
    kept = [run for run, each in zip(runs, costs, strict=True) if each <= limit]
    return kept if 4 * len(kept) >= 3 * len(runs) else list(runs)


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
    old_s = median(fmean(b for _, b in block) for block in blocks(times))
    return old_s * math.exp(fmean(_middle(ratios))), old_s


def _middle(ordered: Sequence[T]) -> Sequence[T]:
    """About the middle half."""
    trimmed = (len(ordered) + 1) // 4
    return ordered[trimmed : len(ordered) - trimmed]


def _is_regular(steps: Sequence[Step]) -> bool:
    """Whether the steps held their time while the reference moved, as a polling loop does."""

    def scatter(values: Sequence[float]) -> float:
        low, middle, high = quantiles(values)
        return (high - low) / middle

    if len(steps) < MIN_STEPS:
        return False
    reference = scatter([sum(step.reference_s.values()) for step in steps])
    return scatter([step.wall_s for step in steps]) < min(_STABLE, reference / 3)


def _throttled(steps: Sequence[Step]) -> float:
    return min(1.0, sum(step.throttled_s for step in steps) / sum(step.wall_s for step in steps))


def _busy(step: Step) -> float:
    return min(_at_most(step), step.cpu_s + step.workers_cpu_s)


def _reference(steps: Sequence[Step]) -> dict[str, float]:
    """The parts that were timed for a fair share of these steps."""
    times = {p: [s.reference_s[p] for s in steps if p in s.reference_s] for p in pace.PARTS}
    return {part: fmean(found) for part, found in times.items() if 3 * len(found) >= len(steps)}
