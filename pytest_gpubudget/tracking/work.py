"""Exact counters of the work in a step, by operator and by the user's line."""

from __future__ import annotations

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import islice
from types import FrameType
from typing import Any

import torch

from pytest_gpubudget.model.measurement import (
    COUNTERS,
    LINE_COUNTERS,
    NO_LINE,
    Count,
    HostCounter,
    LineCount,
    LineCounts,
    Work,
)
from pytest_gpubudget.tracking import compiled
from pytest_gpubudget.tracking.frames import AUTHORS, place, source
from pytest_gpubudget.tracking.ledger import Line, Use
from pytest_gpubudget.tracking.operators import Operator

#: Steps of one measurement that are counted.
MAX_STEPS = 200
#: The lines that are kept for a counter.
_LINES = 10

_OPTIMIZERS = os.path.dirname(torch.optim.__file__) + os.sep

#: By operator and line: the counters, in the order of COUNTERS.
Totals = dict[tuple[str, Line | None], list[int]]
#: Those of one call, after the first.
Amounts = tuple[int, int, int]


class WorkCounter:
    """Running totals. `sees_compiles` is False where tracking keeps torch.compile off."""

    def __init__(self, sees_compiles: bool) -> None:
        self.sees_compiles = sees_compiles
        #: As in `Work`.
        self.inherits = False
        self.totals: Totals = defaultdict(lambda: [0] * len(COUNTERS))
        #: Those in LINE_COUNTERS and recompiles, by counter and line.
        self.by_line: Counter[tuple[str, Line | None]] = Counter()
        self.on_host: Counter[HostCounter] = Counter()
        #: The measurements that still want steps counted.
        self.readers: list[StepCounts] = []

    def count(self, operator: Operator, line: Line | None, amounts: Amounts | None = None) -> None:
        """Without `line`, it goes to the user's innermost."""
        if line is None:
            frame: FrameType | None = sys._getframe(2)
            while frame is not None and AUTHORS[file := frame.f_code.co_filename] != "user":
                if operator.syncs and file.startswith(_OPTIMIZERS):
                    return  # An optimizer reads its step count, which stays on the host.
                frame = frame.f_back
            line = frame and (file, frame.f_lineno)
        totals = self.totals[operator.label or "", line]
        totals[0] += 1
        if amounts is not None:
            totals[1] += amounts[0]
            totals[2] += amounts[1]
            totals[3] += amounts[2]

    def count_on_host(self, line: Line | None, amounts: Amounts) -> None:
        """Of an operator that `count` has had."""
        self.on_host["operators"] += 1
        self.on_host["bytes"] += amounts[1]
        if amounts[0]:
            self.on_host["flops"] += amounts[0]
            self.by_line["host_flops", line] += amounts[0]


def amounts_of(operator: Operator, args: Any, result: Any, plain: list[Use] | None) -> Amounts:
    """`plain` is all of the call's tensors, if none of them is unusual."""
    flops = size_bytes = 0
    if operator.reads_from == 0 and plain is not None:
        for tensor, _ in plain:
            size_bytes += tensor.nbytes
    elif operator.reads_from is not None:
        size_bytes = _size((*args[operator.reads_from :], result))
    if operator.flops is not None:
        try:  # noqa: SIM105 (suppress takes longer than the rest)
            flops = operator.flops(args, result)
        except Exception:  # Ragged and other unusual tensors have no plain shape.
            pass
    syncs = operator.may_sync and (operator.syncs or _syncs_with_these(operator, args, result))
    return flops, size_bytes, syncs


def _syncs_with_these(operator: Operator, args: Any, result: Any) -> bool:
    if operator.name == "index":
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return bool(isinstance(args[0], torch.Tensor) and args[0].is_cuda and result.is_cpu)


def _size(values: Iterable[Any]) -> int:
    total = 0
    for value in values:
        if (kind := type(value)) is list or kind is tuple:
            total += _size(value) if value and type(value[0]) is not int else 0
        elif kind is torch.Tensor or (kind is not int and isinstance(value, torch.Tensor)):
            try:
                total += value.nbytes
            except RuntimeError:  # It is sparse.
                total += value.numel() * value.element_size()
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
        self._lines_before = counter.by_line.copy()
        #: What the steps have added to `by_line`, apart from the first if there are more.
        self._lines: Counter[tuple[str, Line | None]] = Counter()
        #: The same two for `on_host`.
        self._host_before, self._on_host = counter.on_host.copy(), Counter[HostCounter]()
        counter.readers.append(self)

    def begin_step(self) -> None:
        if len(self._steps) < MAX_STEPS:
            self._before, self._compiles = self._snapshot(), compiled.graphs()
            self._lines_before = self._counter.by_line.copy()
            self._host_before = self._counter.on_host.copy()

    def end_step(self) -> None:
        if len(self._steps) >= MAX_STEPS:
            return
        self._last = self._snapshot()
        if len(self._steps) < 2:
            self._first = self._before
            self._lines.clear()
            self._on_host.clear()
        step = {name: _since(self._before, self._last, name).total() for name in COUNTERS}
        added = self._counter.by_line - self._lines_before
        self._lines += added
        self._on_host += self._counter.on_host - self._host_before
        for name in LINE_COUNTERS:
            step[name] = sum(amount for (counter, _), amount in added.items() if counter == name)
        self._steps.append(step | {"recompiles": max(0, compiled.graphs() - self._compiles)})
        if len(self._steps) == MAX_STEPS:
            self.discard()

    def discard(self) -> None:
        if self in self._counter.readers:
            self._counter.readers.remove(self)

    def _snapshot(self) -> Totals:
        return {site: counts[:] for site, counts in list(self._counter.totals.items())}

    def work(self) -> Work | None:
        # The first step builds optimizer state and compiles, which later ones do not.
        steps = self._steps[1:] or self._steps
        if not any(any(step.values()) for step in self._steps):
            return None
        counts = {name: _count(steps, name) for name in COUNTERS}
        sites = {name: _since(self._first, self._last, name) for name in COUNTERS}
        calls: Counter[str] = Counter()
        lines: dict[str, str] = {}
        for (operator, line), times in sites["operators"].most_common():
            calls[operator] += times
            lines.setdefault(operator, place(*line) if line else NO_LINE)
        largest = {name: site for name in COUNTERS for site, _ in sites[name].most_common(1)}
        knows_recompiles = self._counter.sees_compiles and len(self._steps) > 1
        return Work(
            steps=len(steps),
            is_second=len(self._steps) == 2,
            counts=counts,
            inherits=self._counter.inherits and len(self._steps) == 1,
            first={name: self._steps[0][name] for name in COUNTERS if len(self._steps) > 1},
            recompiles=sum(step["recompiles"] for step in steps) if knows_recompiles else None,
            calls={name: round(times / len(steps), 1) for name, times in sorted(calls.items())},
            on_host={name: total / len(steps) for name, total in sorted(self._on_host.items())},
            lines=lines,
            largest={
                name: f"{operator}, {place(*line) if line else NO_LINE}"
                for name, (operator, line) in largest.items()
            },
            largest_lines={name: place(*line) for name, (_, line) in largest.items() if line},
            by_line={
                name: LineCounts(count, self._largest_lines(name, len(steps)))
                for name in (*LINE_COUNTERS, "recompiles")
                if (count := _count(steps, name)).high
            },
        )

    def _largest_lines(self, name: str, steps: int) -> tuple[LineCount, ...]:
        own = ((at, n) for (counter, at), n in self._lines.most_common() if counter == name and at)
        return tuple(
            LineCount(place(*at), source(*at), round(amount / steps, 1))
            for at, amount in islice(own, _LINES)
        )


def _count(steps: list[dict[str, int]], name: str) -> Count:
    return Count.of([step[name] for step in steps])


def _since(before: Totals, after: Totals, counter: str) -> Counter[tuple[str, Line | None]]:
    """What each site has added to one counter."""
    n = COUNTERS.index(counter)
    return +Counter({s: c[n] - (before[s][n] if s in before else 0) for s, c in after.items()})
