"""One step's launches as a timeline that is short enough for a report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from pytest_gpubudget.model.gpu_time import Lane, Stretch
from pytest_gpubudget.predict.time.launches import Launch

#: With its layer and phase, when the host began it, and when host, card and link were done.
Launched = tuple[Launch, str | None, str, float, float, float, float]
_SLOTS = 60


def of(launched: Sequence[Launched]) -> Iterator[Stretch]:
    """Stretches that start in the same sixtieth of the step are joined, named by the longest."""
    whole_s = max(launched[-1][-3:]) if launched else 0
    slots: dict[tuple[Lane, int, bool], list[Stretch]] = defaultdict(list)
    for each in _stretches(launched):
        if each.end_s > each.start_s:
            slots[each.lane, int(each.start_s / whole_s * _SLOTS), each.is_waiting].append(each)
    ends_s: dict[Lane, float] = defaultdict(float)
    for (lane, _, is_waiting), group in slots.items():
        name = max(group, key=lambda each: each.end_s - each.start_s).name
        name += f", and {len(group) - 1} more" * (len(group) > 1)
        start_s = max(group[0].start_s, ends_s[lane])
        ends_s[lane] = start_s + sum(each.end_s - each.start_s for each in group)
        yield Stretch(lane, name, round(start_s, 9), round(ends_s[lane], 9), is_waiting)


def _stretches(launched: Sequence[Launched]) -> Iterator[Stretch]:
    for launch, layer, phase, began_s, host_s, card_s, link_s in launched:
        name = f"{phase}: {launch.label}" + (f" in {layer}" if layer else "")
        yield Stretch("host", name, began_s, began_s + launch.host_s)
        if launch.waits:
            yield Stretch("host", f"waiting in {name}", began_s + launch.host_s, host_s, True)
        yield Stretch("card", name, card_s - launch.busy_s, card_s)
        if launch.link_s:
            yield Stretch("link", name, link_s - launch.link_s, link_s)
