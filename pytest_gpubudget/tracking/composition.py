"""The allocations at a peak, summed by category and by their like."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from pytest_gpubudget.model.details import CATEGORIES, Category, Composition, Tensors
from pytest_gpubudget.tracking import frames
from pytest_gpubudget.tracking.ledger import Allocation, Ledger, Peak, Storage

#: The largest groups of like tensors that are kept.
GROUPS = 60
_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


def by_category(allocations: Iterable[Allocation]) -> dict[Category, int]:
    categories = dict.fromkeys(CATEGORIES, 0)
    for _, size_bytes, storage in allocations:
        categories[storage.category if storage else "workspace"] += size_bytes
    return categories


def of_peak(ledger: Ledger) -> tuple[Composition | None, Counter[str]]:
    """With the bytes of each module."""
    marks = {phase: mark for phase, mark in ledger.phases.items() if mark.size_bytes}
    modules: Counter[str] = Counter()
    if not marks:
        return None, modules
    phase = max(marks, key=lambda phase: (marks[phase].size_bytes, -marks[phase].count))
    allocations = sorted(ledger.at(marks[phase]), key=lambda held: held[0])
    tensors = [(storage, size) for _, size, storage in allocations if storage is not None and size]
    groups: dict[Any, list[tuple[Storage, int]]] = defaultdict(list)
    for storage, size in tensors:
        shape = () if storage.dtype is None else storage.shape
        key = storage.category, storage.operator, storage.dtype, shape, storage.site.line
        groups[key].append((storage, size))
        modules[storage.site.module or ""] += size
    largest = sorted(groups.values(), key=lambda group: -sum(size for _, size in group))[:GROUPS]
    activations = [
        (storage, size) for storage, size in tensors if storage.category == "activations"
    ]
    is_joined = tensors and tensors[-1][0].operator in ("cat", "stack")
    composition = Composition(
        phase="set-up" if phase == "forward" and not activations else phase,
        categories=by_category(allocations),
        tensors=tuple(map(_summed, largest)),
        phases={name: _of_phase(ledger, mark) for name, mark in marks.items()},
        recomputable=_recomputable(activations),
        unused_bytes=sum(size for storage, size in activations if storage.site.awaits_backward),
        joined_bytes=tensors[-1][1] if is_joined and tensors[-1][0].tensor is None else 0,
        raced_bytes=_raced(tensors, ledger.thread),
    )
    return composition, modules


def _raced(tensors: list[tuple[Storage, int]], own: int) -> int | None:
    """Batches that threads have fetched ahead, and what all but one thread that computes holds."""
    sizes: Counter[int] = Counter()
    computing = set()
    for storage, size in (pair for pair in tensors if pair[0].thread != own):
        sizes[storage.thread] += size
        if storage.category != "inputs":
            computing.add(storage.thread)
    return sizes.total() - max((sizes[each] for each in computing), default=0) if sizes else None


def _of_phase(ledger: Ledger, mark: Peak) -> dict[Category, int]:
    categories = by_category(ledger.at(mark))
    scratch = sum(size for _, size, storage in mark.gone if storage is None)
    categories["workspace"] -= scratch
    categories["temporaries"] += scratch
    return categories


def _recomputable(activations: list[tuple[Storage, int]]) -> dict[str, int]:
    """Each block would keep its last tensor, and one block at a time would be whole."""
    blocks: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for storage, size in activations:
        if found := _INDEX.search(name := storage.site.module or ""):
            blocks[f"{name[: found.start()]}*"][found[0]].append(size)
    inner = {name: [sum(sizes[:-1]) for sizes in each.values()] for name, each in blocks.items()}
    return {name: saved for name, sizes in inner.items() if (saved := sum(sizes) - max(sizes))}


def _summed(group: list[tuple[Storage, int]]) -> Tensors:
    first, line = group[0][0], group[0][0].site.line
    return Tensors(
        size_bytes=sum(size for _, size in group),
        count=len(group),
        category=first.category,
        operator=first.operator or None,
        dtype=None if first.dtype is None else str(first.dtype).removeprefix("torch."),
        shape=None if first.dtype is None else tuple(first.shape),
        module=_pattern({name for storage, _ in group if (name := storage.site.module)}),
        line=frames.place(*line) if line else None,
        source=frames.source(*line) if line else None,
        stack=tuple(frames.place(*each) for each in first.site.stack),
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
