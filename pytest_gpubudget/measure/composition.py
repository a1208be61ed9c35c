"""The allocations at a peak, summed by category and by their like."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from pytest_gpubudget import frames
from pytest_gpubudget.census import Census, Held, Mark, Origin
from pytest_gpubudget.details import CATEGORIES, Category, Composition, Tensors

#: The largest groups of like tensors that are kept.
GROUPS = 60
_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


def by_category(allocations: Iterable[Held]) -> dict[Category, int]:
    categories = dict.fromkeys(CATEGORIES, 0)
    for _, size_bytes, origin in allocations:
        categories[origin.category if origin else "workspace"] += size_bytes
    return categories


def of_peak(census: Census) -> tuple[Composition | None, Counter[str]]:
    """With the bytes of each module."""
    marks = {phase: mark for phase, mark in census.phases.items() if mark.size_bytes}
    modules: Counter[str] = Counter()
    if not marks:
        return None, modules
    phase = max(marks, key=lambda phase: (marks[phase].size_bytes, -marks[phase].count))
    allocations = sorted(census.at(marks[phase]), key=lambda held: held.number)
    tensors = [(origin, size) for _, size, origin in allocations if origin is not None and size]
    groups: dict[Any, list[tuple[Origin, int]]] = defaultdict(list)
    for origin, size in tensors:
        key = origin.category, origin.operator, origin.dtype, origin.shape, origin.place.line
        groups[key].append((origin, size))
        modules[origin.place.module or ""] += size
    largest = sorted(groups.values(), key=lambda group: -sum(size for _, size in group))[:GROUPS]
    activations = [(origin, size) for origin, size in tensors if origin.category == "activations"]
    is_joined = tensors and tensors[-1][0].operator in ("cat", "stack")
    composition = Composition(
        phase="set-up" if phase == "forward" and not activations else phase,
        categories=by_category(allocations),
        tensors=tuple(map(_summed, largest)),
        phases={name: _of_phase(census, mark) for name, mark in marks.items()},
        recomputable=_recomputable(activations),
        unused_bytes=sum(size for origin, size in activations if origin.place.awaits_backward),
        joined_bytes=tensors[-1][1] if is_joined and tensors[-1][0].tensor is None else 0,
    )
    return composition, modules


def _of_phase(census: Census, mark: Mark) -> dict[Category, int]:
    categories = by_category(census.at(mark))
    scratch = sum(held.size_bytes for held in mark.gone if held.origin is None)
    categories["workspace"] -= scratch
    categories["temporaries"] += scratch
    return categories


def _recomputable(activations: list[tuple[Origin, int]]) -> dict[str, int]:
    """Each block would keep its last tensor, and one block at a time would be whole."""
    blocks: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for origin, size in activations:
        if found := _INDEX.search(name := origin.place.module or ""):
            blocks[f"{name[: found.start()]}*"][found[0]].append(size)
    inner = {name: [sum(sizes[:-1]) for sizes in each.values()] for name, each in blocks.items()}
    return {name: saved for name, sizes in inner.items() if (saved := sum(sizes) - max(sizes))}


def _summed(group: list[tuple[Origin, int]]) -> Tensors:
    first, line = group[0][0], group[0][0].place.line
    return Tensors(
        size_bytes=sum(size for _, size in group),
        count=len(group),
        category=first.category,
        operator=first.operator or None,
        dtype=None if first.dtype is None else str(first.dtype).removeprefix("torch."),
        shape=None if first.dtype is None else first.shape,
        module=_pattern({name for origin, _ in group if (name := origin.place.module)}),
        line=frames.place(*line) if line else None,
        source=frames.source(*line) if line else None,
        stack=tuple(frames.place(*each) for each in first.place.stack),
    )


def _pattern(names: set[str]) -> str | None:
    """`blocks.*.attn` for that module in several blocks."""
    if len(names) > 1:
        names = {_INDEX.sub("*", name) for name in names}
    if len(names) > 1:
        levels = zip(*(name.split(".") for name in names), strict=False)
        shared = [level[0] for level in itertools.takewhile(lambda x: len(set(x)) == 1, levels)]
        return ".".join([*shared, "*"]).replace("*.*", "*") if shared else None
    return next(iter(names), None)
