"""Exact counters of the work in a step, by operator and by the user's line."""

from __future__ import annotations

import os
import statistics
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

import torch

from pytest_gpubudget.census import Line
from pytest_gpubudget.frames import is_users, place
from pytest_gpubudget.measure import compiled
from pytest_gpubudget.measure.flops import Formula, formula_for
from pytest_gpubudget.model import COUNTERS, Count, Work

#: Steps of one measurement that are counted.
MAX_STEPS = 200

# The host has to wait for these, to learn a value or the size of the result.
_SYNCS = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_NO_TRAFFIC = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "set_"}
# These read only as much of their first argument as they return.
_LOOKUPS = {"embedding", "gather", "index", "index_select", "take"}
_OPTIMIZERS = os.path.dirname(torch.optim.__file__) + os.sep

#: Operator, file and line.
Site = tuple[str, str, int]
Totals = dict[str, dict[Site, int]]


class Operator(NamedTuple):
    name: str
    flops: Formula | None
    #: The first argument that it reads whole; None if it moves no data.
    reads_from: int | None
    syncs: bool


def describe(func: Any) -> Operator | None:
    """None for what is not work, such as the marks that optimizers leave for a profiler."""
    if not isinstance(func, torch._ops.OpOverload) or func.namespace in ("profiler", "prim"):
        return None
    short = func.overloadpacket.__name__
    if short in ("detach", "lift_fresh", "alias"):  # How many there are depends on the mode.
        return None
    reads_from = None if func.is_view or short in _NO_TRAFFIC else int(short in _LOOKUPS)
    flops = formula_for(func.overloadpacket)
    return Operator(f"{func.namespace}::{short}", flops, reads_from, short in _SYNCS)


class WorkCounter:
    """Running totals. `sees_compiles` is False where tracking keeps torch.compile off."""

    def __init__(self, sees_compiles: bool) -> None:
        self.sees_compiles = sees_compiles
        self.totals: Totals = {name: defaultdict(int) for name in COUNTERS}
        #: The measurements that still want steps counted.
        self.readers: weakref.WeakSet[StepCounts] = weakref.WeakSet()

    def count(self, operator: Operator, args: Any, result: Any, cause: Line | None) -> None:
        """`cause` is the line of an operator of backward, which has no caller of the user's."""
        if not self.readers:
            return
        frame: FrameType | None = None if cause else sys._getframe(2)
        while frame is not None and not is_users(file := frame.f_code.co_filename):
            if operator.syncs and file.startswith(_OPTIMIZERS):
                return  # An optimizer reads its step count, which stays on the host.
            frame = frame.f_back
        line = (file, frame.f_lineno) if frame else cause or ("", 0)
        site = (operator.name, *line)
        totals = self.totals
        totals["operators"][site] += 1
        if operator.reads_from is not None:
            totals["bytes"][site] += _size(args[operator.reads_from :]) + _size((result,))
        if operator.flops is not None:
            with suppress(Exception):  # Ragged and other unusual tensors have no plain shape.
                totals["flops"][site] += operator.flops(args, result)
        if operator.syncs or _syncs_with_these(operator, args, result):
            totals["syncs"][site] += 1


def _syncs_with_these(operator: Operator, args: Any, result: Any) -> bool:
    if operator.name == "aten::index":
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return operator.name == "aten::_to_copy" and bool(args[0].is_cuda and result.is_cpu)


def _size(values: Iterable[Any]) -> int:
    total = 0
    for value in values:
        if isinstance(value, torch.Tensor):
            try:
                total += value.nbytes
            except RuntimeError:  # It is sparse.
                total += value.numel() * value.element_size()
        elif type(value) in (list, tuple):
            total += _size(value)
    return total


class StepCounts:
    """The counters over the steps of one measurement."""

    def __init__(self, counter: WorkCounter) -> None:
        self._counter = counter
        self._steps: list[dict[str, int]] = []
        self._before: Totals = {}
        self._first: Totals = {}
        self._last: Totals = {}
        self._compiles = 0
        counter.readers.add(self)

    def begin_step(self) -> None:
        if len(self._steps) < MAX_STEPS:
            self._before, self._compiles = self._snapshot(), compiled.graphs()

    def end_step(self) -> None:
        if len(self._steps) >= MAX_STEPS:
            return
        self._last = self._snapshot()
        if len(self._steps) < 2:
            self._first = self._before
        step = {n: sum(self._last[n].values()) - sum(self._before[n].values()) for n in COUNTERS}
        self._steps.append(step | {"recompiles": max(0, compiled.graphs() - self._compiles)})
        if len(self._steps) == MAX_STEPS:
            self._counter.readers.discard(self)

    def _snapshot(self) -> Totals:
        return {name: dict(sites) for name, sites in self._counter.totals.items()}

    def work(self) -> Work | None:
        # The first step builds optimizer state and compiles, which later ones do not.
        steps = self._steps[1:] or self._steps
        if not any(step["operators"] or step["recompiles"] for step in self._steps):
            return None
        counts = {}
        for name in COUNTERS:
            values = [step[name] for step in steps]
            counts[name] = Count(min(values), statistics.median_low(values), max(values))
        sites = {name: Counter(self._last[name]) - Counter(self._first[name]) for name in COUNTERS}
        calls: Counter[str] = Counter()
        lines: dict[str, str] = {}
        for site, times in sites["operators"].most_common():
            calls[site[0]] += times
            lines.setdefault(site[0], _line(site))
        knows_recompiles = self._counter.sees_compiles and len(self._steps) > 1
        return Work(
            steps=len(steps),
            counts=counts,
            recompiles=sum(step["recompiles"] for step in steps) if knows_recompiles else None,
            calls={name: round(times / len(steps), 1) for name, times in sorted(calls.items())},
            lines=lines,
            largest={
                name: f"{site[0]}, {_line(site)}"
                for name in COUNTERS
                for site, _ in sites[name].most_common(1)
            },
        )


def _line(site: Site) -> str:
    _, file, line = site
    return place(file, line) if file else "in a library"
