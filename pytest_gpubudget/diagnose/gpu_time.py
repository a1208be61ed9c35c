"""Which lines, layers and kernels have made the predicted GPU time grow, and why."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, get_args

from pytest_gpubudget.model.baseline import GpuTimeBaseline, StageBaseline
from pytest_gpubudget.model.checks import Finding
from pytest_gpubudget.model.gpu_time import Cost, GpuTime, LineCost, Reason, Stage

#: How many of each a baseline has, and how many a message names.
_STORED = {"reasons": len(get_args(Reason)), "lines": 12, "layers": 4, "kernels": 8}
_SHOWN = {"lines": 3, "layers": 1, "kernels": 2}
#: A cause that is under this share of the largest is left out.
_NEGLIGIBLE = 0.1


def _by_source(lines: Iterable[LineCost]) -> dict[str, Cost]:
    """Lines go by their text, so that moving one changes nothing."""
    costs: dict[str, Cost] = {}
    for each in lines:
        before = costs.get(each.source, Cost(0, 0))
        costs[each.source] = Cost(*(a + b for a, b in zip(before, each.cost, strict=True)))
    return costs


def _parts(now: GpuTime) -> dict[str, Mapping[Any, Cost]]:
    lines = _by_source(now.lines)
    return {"reasons": now.reasons, "lines": lines, "layers": now.layers, "kernels": now.kernels}


def in_ms(cost: Cost) -> tuple[float, float]:
    return float(f"{cost.busy_s * 1e3:.3g}"), float(f"{cost.step_s * 1e3:.3g}")


def stored(now: GpuTime) -> dict[str, Any]:
    """The parts of a baseline, in milliseconds."""
    return {
        part: {name: in_ms(cost) for name, cost in islice(costs.items(), _STORED[part])}
        for part, costs in _parts(now).items()
    }


def stored_lines(lines: Iterable[LineCost]) -> dict[str, tuple[float, float]]:
    return {source: in_ms(cost) for source, cost in _by_source(lines).items()}


def of_a_stage(now: Stage, old: StageBaseline, figure: int) -> Iterator[Finding]:
    """The lines at which it grew. `figure` is an index into a `Cost`."""
    grown = {
        source: cost[figure] - old.lines.get(source, (0, 0))[figure] / 1e3
        for source, cost in _by_source(now.lines).items()
    }
    for source in sorted(grown, key=grown.__getitem__, reverse=True)[: _SHOWN["lines"]]:
        if (seconds := grown[source]) > _NEGLIGIBLE * max(0, *grown.values()):
            at = next(each for each in now.lines if each.source == source)
            why = _reason(at, dict.fromkeys(at.reasons, seconds), figure)
            facts = {"part": "line", "seconds": seconds, "is_growth": True}
            yield Finding("gpu_line", line=at.line, source=source, why=why, **facts)


def of(now: GpuTime, old: GpuTimeBaseline | None, of_the_step: bool) -> Iterator[Finding]:
    """Where the step grew, or the card's work alone. Without `old`, where the time goes."""
    figure = int(of_the_step)
    grown: dict[str, Counter[Any]] = {}
    for part, costs in _parts(now).items():
        then = {name: ms[figure] / 1e3 for name, ms in (getattr(old, part) if old else {}).items()}
        # One that the baseline lacks may have been there, and too small to be stored.
        unstored = min(then.values()) if len(then) >= _STORED[part] else 0
        grown[part] = Counter({n: c[figure] - then.get(n, unstored) for n, c in costs.items()})
    if old is not None and not any(name in now.layers for name in old.layers):
        grown["layers"].clear()  # They were renamed.
    has_left = old is not None and _has_left_the_tensor_cores(now, old)
    yield Finding("gpu_time_grew" if old else "gpu_time_goes", is_work=not of_the_step)
    for manner in sorted({*now.launching} ^ {*old.launching}) if old else ():
        states = ("off", "on") if manner in now.launching else ("on", "off")
        yield Finding("setting", name=manner, old=states[0], new=states[1])
    least_s = _NEGLIGIBLE * max((s for part in _SHOWN for s in grown[part].values()), default=0)
    for part, shown in _SHOWN.items():
        for name, seconds in grown[part].most_common(shown):
            if seconds <= least_s:
                break
            facts = {"part": part.removesuffix("s"), "seconds": seconds, "is_growth": bool(old)}
            if part != "lines":
                yield Finding("time_in", name=name, **facts)
                continue
            at = next(each for each in now.lines if each.source == name)
            why = _reason(at, grown["reasons"], figure)
            why = "left_tensor_cores" if why == "plain_cores" and has_left else why
            yield Finding("gpu_line", line=at.line, source=name, why=why, **facts)
    yield from doubts(now)


def doubts(now: GpuTime) -> tuple[Finding, ...]:
    return (Finding("time_not_derived", names=now.not_derived),) if now.not_derived else ()


def _reason(line: LineCost, grown: Mapping[Any, float], figure: int) -> str:
    """A reason explains no more of a line's growth than it has there, or has grown in all."""
    shares = {why: min(cost[figure], grown.get(why, 0)) for why, cost in line.reasons.items()}
    return max(shares, key=shares.__getitem__, default="launches")


def _has_left_the_tensor_cores(now: GpuTime, old: GpuTimeBaseline) -> bool:
    then_ms, now_s = old.reasons.get("tensor_cores", (0, 0)), now.reasons.get("tensor_cores", (0,))
    return now_s[0] * 1e3 < 0.99 * then_ms[0]
