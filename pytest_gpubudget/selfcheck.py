"""Workloads whose readings are known beforehand, to check the measuring on a real device."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch

from pytest_gpubudget.measure.backend import backend_for
from pytest_gpubudget.measure.meter import Meter
from pytest_gpubudget.measure.tensors import Holding, reachable
from pytest_gpubudget.model import Measurement
from pytest_gpubudget.profiler import Profiler
from pytest_gpubudget.units import MIB


@dataclass(frozen=True)
class Reading:
    name: str
    unit: str
    expected: float | None
    measured: float | None
    tolerance: float = 0
    #: Why the driver hides this figure, or why the workload broke.
    hidden: str | None = None
    error: str | None = None

    @property
    def verdict(self) -> str:
        if self.measured is None or self.expected is None:
            return "unavailable" if self.hidden else "fail"
        return "pass" if abs(self.measured - self.expected) <= self.tolerance else "fail"


Workload = Callable[[torch.device], Iterator[Reading]]


def run(device: torch.device) -> list[Reading]:
    workloads: list[Workload] = [_one_tensor, _temporary, _neighbours, _adam]
    if device.type == "cuda":
        workloads += [_reset, _workspaces, _synchronisation, _nvml, _out_of_memory]
    else:
        workloads.append(_sleep)
    readings: list[Reading] = []
    for workload in workloads:
        try:
            readings.extend(workload(device))
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            readings.append(Reading(workload.__name__.strip("_"), "", None, None, error=cause))
    return readings


def _measure(device: torch.device, body: Callable[[], object], held: object = None) -> Measurement:
    meter = Meter(backend_for(device), holdings=lambda: [Holding("held", reachable([held]), [])])
    with meter.whole_test():
        body()
    return meter.measurements[0]


def _peak(device: torch.device, body: Callable[[], object], held: object = None) -> int | None:
    return _measure(device, body, held).memory.peak_allocated_bytes


def _tensor(device: torch.device, mib: int) -> torch.Tensor:
    # Even sizes from 10 MiB get a segment of exactly their size from the caching allocator.
    return torch.zeros(mib * MIB, dtype=torch.uint8, device=device)


def _one_tensor(device: torch.device) -> Iterator[Reading]:
    memory = _measure(device, lambda: _tensor(device, 64)).memory
    yield Reading("one tensor: allocated", "bytes", 64 * MIB, memory.peak_allocated_bytes)
    if device.type == "cuda":
        # Expandable segments grow in pages of 20 MiB.
        yield Reading(
            "one tensor: reserved", "bytes", 64 * MIB, memory.peak_reserved_bytes, 20 * MIB
        )


def _temporary(device: torch.device) -> Iterator[Reading]:
    peak = _peak(device, lambda: _tensor(device, 32) + 1)
    yield Reading("a freed temporary counts", "bytes", 64 * MIB, peak)


def _neighbours(device: torch.device) -> Iterator[Reading]:
    fixture, _foreign = _tensor(device, 16), _tensor(device, 128)
    peak = _peak(device, lambda: _tensor(device, 32), held=fixture)
    yield Reading("a fixture counts, another test's tensor does not", "bytes", 48 * MIB, peak)


def _adam(device: torch.device) -> Iterator[Reading]:
    def train() -> None:
        weight = torch.zeros(4 * MIB, device=device, requires_grad=True)
        weight.grad = torch.ones_like(weight)
        optimizer = torch.optim.Adam([weight], fused=True)
        for _ in range(3):
            optimizer.step()

    measurement = _measure(device, train)
    peak = measurement.memory.peak_allocated_bytes
    yield Reading("fused Adam: weight, gradient, two moments", "bytes", 64 * MIB, peak, 4096)
    yield Reading("each optimizer.step() is a step", "steps", 3, len(measurement.times_s))


def _sleep(device: torch.device) -> Iterator[Reading]:
    result = Profiler(device)(lambda: time.sleep(0.05), steps=5, warmup=0)
    yield Reading("a step that sleeps", "ms", 50, result.step_ms, 10)


def _reset(device: torch.device) -> Iterator[Reading]:
    def allocate_and_reset() -> None:
        _tensor(device, 64)
        torch.cuda.reset_peak_memory_stats(device)
        _tensor(device, 16)

    yield Reading("the peak survives a reset", "bytes", 64 * MIB, _peak(device, allocate_and_reset))


def _workspaces(device: torch.device) -> Iterator[Reading]:
    def multiply() -> None:
        weight = torch.ones(2048, 2048, device=device, requires_grad=True)
        (weight @ weight).sum().backward()

    first, second = _peak(device, multiply), _peak(device, multiply)
    yield Reading("cuBLAS workspaces count in the first and second test", "bytes", first, second)


def _synchronisation(device: torch.device) -> Iterator[Reading]:
    matrix = torch.zeros(4096, 4096, device=device)
    events = []

    def step() -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(10):
            matrix @ matrix
        end.record()
        events.append((start, end))

    with torch.cuda.device(device):
        result = Profiler(device)(step, steps=9, warmup=3)
        torch.cuda.synchronize()
    expected = statistics.median(start.elapsed_time(end) for start, end in events[3:])
    yield Reading("step time against CUDA events", "ms", expected, result.step_ms, expected / 10)


def _nvml(device: torch.device) -> Iterator[Reading]:
    small, large = (_measure(device, lambda: _tensor(device, mib)) for mib in (16, 272))  # noqa: B023
    assert small.gpu is not None and large.gpu is not None
    before, after = small.gpu.process_bytes, large.gpu.process_bytes
    growth = None if before is None or after is None else after - before
    hidden = large.gpu.unavailable
    yield Reading(
        "NVML: process memory grows",
        "bytes",
        256 * MIB,
        growth,
        20 * MIB,
        hidden.get("process_bytes"),
    )
    total = torch.cuda.get_device_properties(device).total_memory
    yield Reading(
        "NVML: the card's memory",
        "bytes",
        total,
        large.gpu.total_bytes,
        total / 10,  # CUDA leaves out what the driver and ECC reserve.
        hidden.get("total_bytes"),
    )


def _out_of_memory(device: torch.device) -> Iterator[Reading]:
    def overfill() -> None:
        _held = _tensor(device, 128)
        _tensor(device, 4 * torch.cuda.get_device_properties(device).total_memory // MIB)

    meter = Meter(backend_for(device))
    with suppress(torch.OutOfMemoryError), meter.whole_test():
        overfill()
    yield Reading("out of memory: what was held", "bytes", 128 * MIB, meter.final_bytes)
    peak = _peak(device, lambda: _tensor(device, 32))
    yield Reading("out of memory: the next test starts clean", "bytes", 32 * MIB, peak)
