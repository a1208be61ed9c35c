"""Which layers are slow, and where a step has grown."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

from pytest_gpubudget.model.baseline import ProfileBaseline
from pytest_gpubudget.model.checks import Finding
from pytest_gpubudget.model.details import Layer, Profile

#: A bottleneck is this many deviations over the mean layer; it is severe at twice that.
_DEVIATIONS = 1.5
_STORED, _SHOWN = 10, 3
#: A cause under this share of the growth is left out.
_NEGLIGIBLE = 0.1
#: A line that is idle for this share of its time only waits.
_IDLE = 0.8


@dataclass(frozen=True)
class Bottleneck:
    layer: str
    severity: Literal["moderate", "severe"]
    deviations: float
    #: Its share of the step, which is the most that fixing it could gain.
    most_gain: float


def seconds_of(layer: Layer, steps: int) -> float:
    return sum(tally.total_s for tally in (layer.forward, layer.backward) if tally) / steps


def bottlenecks(profile: Profile) -> list[Bottleneck]:
    times = {layer.name: seconds_of(layer, profile.steps) for layer in profile.layers}
    if len(times) < 2 or not (deviation := statistics.pstdev(times.values())):
        return []
    mean = statistics.fmean(times.values())
    return [
        Bottleneck(
            name, "severe" if over > 2 * _DEVIATIONS else "moderate", over, seconds / profile.step_s
        )
        for name, seconds in Counter(times).most_common()
        if (over := (seconds - mean) / deviation) > _DEVIATIONS
    ]


def baseline_of(profile: Profile) -> ProfileBaseline:
    parts = (
        {name: float(f"{ms:.3g}") for name, ms in Counter(part).most_common(_STORED) if ms >= 1e-6}
        for part in _in_ms(profile)
    )
    phases, operators, layers, lines = parts
    return ProfileBaseline(phases, operators, layers, lines, profile.settings)


def _in_ms(profile: Profile) -> list[dict[str, float]]:
    lines: dict[str, float] = {}
    for each in profile.lines:
        lines[each.source] = lines.get(each.source, 0) + each.seconds
    layers = {layer.name: seconds_of(layer, profile.steps) for layer in profile.layers}
    parts = (profile.phases_s, profile.operators_s, layers, lines)
    return [{str(name): seconds * 1e3 for name, seconds in part.items()} for part in parts]


def causes(now: Profile, old: ProfileBaseline | None) -> list[Finding]:
    """Where the step grew, or else where its time goes."""
    grown = list(_causes(now, old)) if old else []
    return [Finding("time_grew" if grown else "time_goes"), *(grown or _causes(now, None))]


def _causes(now: Profile, old: ProfileBaseline | None) -> Iterator[Finding]:
    cause = partial(Finding, "time_in", is_growth=old is not None)
    old = old or ProfileBaseline({}, {}, {}, {}, now.settings)
    for name, value in now.settings.items():
        if old.settings.get(name, value) != value:
            yield Finding("setting", name=name, old=old.settings[name], new=value)
    phases, operators, layers, lines = _in_ms(now)
    # The machine's pace is taken from the phase that grew least.
    large = [name for name, ms in old.phases.items() if ms >= 0.1 * sum(old.phases.values())]
    pace = min((phases.get(name, 0) / old.phases[name] for name in large), default=1)
    pace = min(max(pace, 0.5), 1.5) if len(large) > 1 else 1
    least = _NEGLIGIBLE * (sum(phases.values()) - pace * sum(old.phases.values()))

    def grown(
        part: Mapping[str, float], before: Mapping[str, float], least: float = least
    ) -> list[tuple[str, float]]:
        unstored = min(before.values()) if len(before) >= _STORED else 0
        changes = {name: ms - pace * before.get(name, unstored) for name, ms in part.items()}
        return [pair for pair in Counter(changes).most_common(_SHOWN) if pair[1] > max(least, 0)]

    # Instrumentation adds to the time between operators, beside which their own may look small.
    in_operators = _NEGLIGIBLE * sum(operators.values())
    is_renamed = not old.layers.keys() <= layers.keys()
    for title, found in (
        ("phase", grown(phases, old.phases)),
        ("layer", [] if is_renamed else grown(layers, old.layers)),
        ("operator", grown(operators, old.operators, min(least, in_operators))),
    ):
        yield from (cause(part=title, name=name, seconds=ms / 1e3) for name, ms in found[:1])
    for source, ms in grown(lines, old.lines):
        at = next(each for each in now.lines if each.source == source)
        waits = (at.waiting_s or 0) >= _IDLE * at.seconds
        facts = {"source": source, "waits": waits, "between": at.between}
        yield cause(part="line", line=at.line, seconds=ms / 1e3, **facts)
