"""Exact live tensor bytes on the CPU, from a dispatch mode and weak references to storages."""

import gc
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from pytest_gpubudget.devices.cuda.queue import is_capturing
from pytest_gpubudget.devices.tracked import TrackedBackend
from pytest_gpubudget.model.measurement import Memory, Peaks
from pytest_gpubudget.predict import host
from pytest_gpubudget.predict.device import presence
from pytest_gpubudget.system import clock
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.ledger import Storage, Use
from pytest_gpubudget.tracking.operators import Operator, works_in_place
from pytest_gpubudget.tracking.reach import FixtureTensors
from pytest_gpubudget.tracking.storages import Buffer
from pytest_gpubudget.tracking.tracker import Ran, Tracker

__tracebackhide__ = True

# Several times what the mode costs on current processors: it only ever excuses a slow step.
_OPERATOR_COST_S = 200e-6


class _BytesTracker(Tracker):
    """Counts each storage on one device at its plain size."""

    def __init__(self, device: torch.device, is_instrumented: bool) -> None:
        super().__init__()
        self._device, self._kind = device, device.type
        self._is_instrumented = is_instrumented
        #: An input that does not count if it is gone before the next operator.
        self._undecided: Storage | None = None

    def learn(self, func: Any) -> Operator:
        operator = Operator(func)
        if self._is_instrumented and presence.is_shown():
            operator.kernel = host.widening(func, operator.kernel)
        return operator

    def run(
        self, operator: Operator, args: Any, kwargs: dict[str, Any], inputs: list[Use], phase: str
    ) -> Ran:
        self.settle()
        self.count(inputs)  # One that was made out of sight counts from its first use.
        began = clock.now()
        result = operator.kernel(*args, **kwargs)
        if self._kind == "cuda" and not is_capturing(self._device):
            torch.cuda.synchronize(self._device)
        seconds = clock.now() - began
        self.count(outputs := self.ledger.look_at((result,)))
        self.settle()
        if operator.may_work_in_place and inputs and works_in_place(operator, inputs[0][0]):
            is_counted = internals.has_storage(inputs[0][0]) and inputs[0][1].block
            self._undecided = inputs[0][1] if is_counted else None
        if self._undecided is None:
            self.ledger.mark_peak()
        return result, outputs, seconds, None, None, False

    def count(self, uses: Iterable[tuple[object, Storage]]) -> None:
        for _, storage in uses:
            if storage.counted_bytes == storage.size_bytes or storage.device is None:
                continue
            if storage.device == self._kind:
                self.ledger.leave(storage.block)
                storage.block, storage.counted_bytes = object(), storage.size_bytes
                self.ledger.enter(storage.block, storage.size_bytes, storage)
            elif storage.size_bytes:
                self.other_devices.add(storage.device)

    def hold(self, buffers: Iterable[Buffer]) -> None:
        record = self.ledger.storage_of
        self.count(
            (each, record(each.owner, each.size_bytes, each.device.type)) for each in buffers
        )

    def settle(self) -> None:
        ledger = self.ledger
        if (storage := self._undecided) is not None:
            self._undecided = None
            if storage() is None:
                ledger.leave(storage.block, storage.was_collected)
            ledger.mark_peak()
        for storage in ledger.take_freed() if ledger.freed else ():
            ledger.leave(storage.block, storage.was_collected)


class CpuBackend(TrackedBackend[_BytesTracker]):
    """Plain tensor bytes. With `instrumented`, on that device, and with its lines sampled."""

    def __init__(self, instrumented: torch.device | None = None) -> None:
        super().__init__()
        self.device, self.is_instrumented = instrumented or self.device, instrumented is not None
        self._begin(())

    def _install(self) -> None:
        if self.is_instrumented:
            self._hooks.enter_context(self.tracker.timeline.sampling())
        super()._install()

    def _begin(self, holdings: Sequence[FixtureTensors]) -> dict[str, int]:
        """What earlier tests added is left out, and so counts only if this test uses it."""
        self.tracker, sizes = _BytesTracker(self.device, self.is_instrumented), {}
        for holding in holdings:
            before = self.live_bytes()
            self.tracker.hold(holding.blocks)
            sizes[holding.name] = self.live_bytes() - before
        return {name: size for name, size in sizes.items() if size > 0}

    def _hold(self, storages: Sequence[Any]) -> None:
        self.tracker.settle()
        self.tracker.hold(Buffer(each, each.nbytes(), each.device) for each in storages)
        self.tracker.ledger.mark_peak()

    def peaks(self) -> Peaks:
        self.tracker.settle()
        return Peaks(self.tracker.ledger.highest.size_bytes)

    def reset_peaks(self) -> None:
        self.tracker.settle()
        self.tracker.ledger.reset_peak()

    def describe(self, peaks: Peaks) -> Memory:
        unavailable = {
            "reserved": "a CPU has no caching allocator",
            "process": "there is no GPU process memory on a CPU",
        }
        incomplete = self._on_other_devices()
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
        return self.tracker.operator_count * _OPERATOR_COST_S
