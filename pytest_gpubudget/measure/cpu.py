"""Exact live tensor bytes on the CPU, from a dispatch mode and weak references to storages."""

from __future__ import annotations

import gc
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch

from pytest_gpubudget.census import Census
from pytest_gpubudget.measure.dispatch import DispatchBackend, on_other_devices
from pytest_gpubudget.measure.tensors import Holding
from pytest_gpubudget.model import Memory, Peaks
from pytest_gpubudget.predict import host, presence
from pytest_gpubudget.predict.operators import IN_PLACE_IN_BACKWARD, PLAIN
from pytest_gpubudget.storages import Block, blocks_of

__tracebackhide__ = True

# Several times what the mode costs on current processors: it only ever excuses a slow step.
_OPERATOR_COST_S = 200e-6


class _Entry(weakref.ref[Any]):
    __slots__ = ("key", "size_bytes")
    key: int
    size_bytes: int


class _Ledger:
    """The allocations that are alive on one kind of device."""

    def __init__(self, census: Census, kind: str) -> None:
        self.other_devices: set[str] = set()
        self._census = census
        self._kind = kind
        self._entries: dict[int, _Entry] = {}
        #: Storages die at any moment, so the census hears of it at the next operator.
        self._freed: deque[_Entry] = deque()
        self._undecided: _Entry | None = None

    def see(self, values: Iterable[Any]) -> None:
        """Enters the tensors among `values`; one made out of sight counts from its first use."""
        for value in values:
            kind = type(value)
            if kind in PLAIN and value.is_cpu and self._kind == "cpu":
                try:
                    storage = value.untyped_storage()
                except NotImplementedError:  # Sparse and oneDNN tensors have none.
                    self.add(blocks_of(value))
                else:
                    if not value._is_zerotensor():
                        self._enter(storage, storage.nbytes())
            elif kind is list or kind is tuple:
                self.see(value)
            elif isinstance(value, torch.Tensor):
                with torch._C.DisableTorchFunction():
                    self.add(blocks_of(value))

    def add(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if block.device.type == self._kind:
                self._enter(block.owner, block.size_bytes)
            else:
                self.other_devices.add(block.device.type)

    def _enter(self, owner: object, size_bytes: int) -> None:
        entry = self._entries.get(id(owner))
        if entry is None:
            entry = self._entries[id(owner)] = _Entry(owner, self._release)
            entry.key = id(owner)
        elif entry.size_bytes == size_bytes:
            return
        entry.size_bytes = size_bytes
        self._census.leave(id(entry))
        self._census.enter(id(entry), size_bytes, owner)

    def _release(self, entry: Any) -> None:
        self._entries.pop(entry.key, None)
        self._freed.append(entry)
        self._census.garbage.note_death(entry.size_bytes)

    def mark_peak(self, replaces: object = None) -> None:
        """`replaces` is an input that does not count if it is gone before the next operator."""
        self.settle()
        if isinstance(replaces, torch.Tensor) and torch._C._has_storage(replaces):
            self._undecided = self._entries.get(id(replaces.untyped_storage()))
        if self._undecided is None:
            self._census.mark_peak()

    def settle(self) -> Census:
        if (entry := self._undecided) is not None:
            self._undecided = None
            if entry() is None:
                self._census.leave(id(entry))
            self._census.mark_peak()
        with suppress(IndexError):  # Another thread may empty it too.
            while self._freed:
                self._census.leave(id(self._freed.popleft()))
        return self._census

    def close(self) -> None:
        self._entries.clear()


class CpuBackend(DispatchBackend):
    """With `instrumented`, it follows that device in a run of its own, and samples its lines."""

    restarts = 0

    def __init__(self, instrumented: torch.device | None = None) -> None:
        super().__init__()
        self.device, self.is_instrumented = instrumented or self.device, instrumented is not None
        self._kind = self.device.type
        self._ledger = _Ledger(self.census, self._kind)

    def _install(self) -> None:
        if self.is_instrumented:
            self._hooks.enter_context(self.timeline.sampling())
        super()._install()

    def _begin(self, holdings: Sequence[Holding]) -> dict[str, int]:
        """What earlier tests added is left out, and so counts only if this test uses it."""
        self._ledger, sizes = _Ledger(self.census, self._kind), {}
        for holding in holdings:
            before = self.census.live_bytes
            self._ledger.add(holding.blocks)
            if self.census.live_bytes > before:
                sizes[holding.name] = self.census.live_bytes - before
        return sizes

    def _end(self) -> None:
        self._ledger.close()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        ledger = self._ledger
        ledger.settle()
        ledger.see(args)
        is_standing_in = self.is_instrumented and presence.is_shown()
        result = self._call(host.kernel_for(func) if is_standing_in else func, args, kwargs)
        ledger.see((result,))
        in_backward = torch._C._current_graph_task_id() != -1
        in_place = in_backward and func.__name__.partition(".")[0] in IN_PLACE_IN_BACKWARD
        ledger.mark_peak(args[0] if in_place else None)
        return result

    def _see_buffer(self, buffer: torch.Tensor) -> None:
        self._ledger.settle()
        self._ledger.see((buffer,))
        self._ledger.mark_peak()

    def _see_resized(self, storage: torch.UntypedStorage) -> None:
        self._hold([storage])

    def _hold(self, storages: Sequence[Any]) -> None:
        self._ledger.settle()
        self._ledger.add(Block(each, each.nbytes(), each.device) for each in storages)
        self._ledger.mark_peak()

    def peaks(self) -> Peaks:
        return Peaks(self._ledger.settle().peak_bytes)

    def reset_peaks(self) -> None:
        self._ledger.settle().reset_peak()

    def live_bytes(self) -> int:
        return self._ledger.settle().live_bytes

    def describe(self, peaks: Peaks) -> Memory:
        unavailable = {
            "reserved": "a CPU has no caching allocator",
            "process": "there is no GPU process memory on a CPU",
        }
        incomplete = on_other_devices(self._ledger.other_devices)
        if not peaks.peak_allocated_bytes:
            unavailable["allocated"] = incomplete or "no tensor was seen on the CPU"
        return Memory(
            peak_allocated_bytes=peaks.peak_allocated_bytes or None,
            source="cpu",
            unavailable=unavailable,
            incomplete=incomplete,
            fixture_bytes=self._fixture_bytes,
            earlier_bytes=self._rest_bytes,
        )

    def release(self) -> None:
        gc.collect()

    def overhead_s(self) -> float:
        return self.operators * _OPERATOR_COST_S

    def synchronize(self) -> None:
        """Each operator is done when it returns."""
