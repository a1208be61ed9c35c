"""Workloads whose readings are known beforehand, to check the measuring on a real device."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, replace
from functools import partial

import torch

from pytest_gpubudget.cli.selfcheck.runner import Job, Record, Runner
from pytest_gpubudget.devices.backend import backend_for
from pytest_gpubudget.measure.meter import Meter
from pytest_gpubudget.model import cards
from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.model.units import MIB
from pytest_gpubudget.predict.device import stand_ins
from pytest_gpubudget.predict.device.redirector import ON_THE_CARD
from pytest_gpubudget.profiler.profiler import Profiler
from pytest_gpubudget.tracking.reach import FixtureTensors, reachable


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
    #: What a machine without a GPU would have said.
    predicted: float | None = None

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "unavailable" if self.hidden else "fail"
        if self.expected is None:
            return "fail"
        return "pass" if abs(self.measured - self.expected) <= self.tolerance else "fail"


Workload = Callable[[torch.device], Iterator[Reading]]

#: While a workload runs for a second time: the card that it is predicted for.
_PREDICTING: ContextVar[Card | None] = ContextVar("predicting", default=None)


def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return cards.find(cards.DEFAULT)
    real = torch.cuda.get_device_properties(device)
    card = Card(real.name, real.total_memory, (real.major, real.minor), real.multi_processor_count)
    return replace(card, cache_bytes=real.L2_cache_size or card.cache_bytes)


def names_for(device: torch.device) -> list[str]:
    return [*_ANYWHERE, *(_ON_A_CARD if device.type == "cuda" else _ON_A_CPU)]


def run(runner: Runner, device: torch.device, _: Record, names: Sequence[str]) -> list[Record]:
    jobs = {name: Job({}, partial(read, name, device)) for name in names}
    runner.in_turn(list(jobs.values()))
    readings = []
    for name, job in jobs.items():
        broken = _saved(Reading(name, "", None, None, error=job.record.get("error")))
        if reason := job.record.get("not_run"):
            broken |= {"verdict": "not run", "hidden": reason}
        readings += job.record.get("readings", [broken])
    return readings


def read(name: str, device: torch.device) -> Record:
    workload = (_ANYWHERE | _ON_A_CARD | _ON_A_CPU)[name]
    found = list(workload(device))
    is_predictable = name in _ANYWHERE or workload is _workspaces
    predicted = _predicted(workload, card_of(device)) if is_predictable else {}
    return {"readings": [_saved(replace(r, predicted=predicted.get(r.name))) for r in found]}


def _saved(reading: Reading) -> Record:
    return asdict(reading) | {"verdict": reading.verdict}


def _predicted(workload: Workload, card: Card) -> dict[str, float | None]:
    token = _PREDICTING.set(card)
    try:
        with stand_ins.standing_in(card):
            readings = workload(ON_THE_CARD)
            return {each.name: each.measured for each in readings if each.unit == "bytes"}
    finally:
        _PREDICTING.reset(token)


def _measure(device: torch.device, body: Callable[[], object], held: object = None) -> Measurement:
    backend = backend_for(device, _PREDICTING.get())
    meter = Meter(backend, holdings=lambda: [FixtureTensors("held", reachable([held]), [])])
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
    if memory.source != "cpu":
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


_ANYWHERE: dict[str, Workload] = {
    "one-tensor": _one_tensor,
    "temporary": _temporary,
    "neighbours": _neighbours,
    "adam": _adam,
}
_ON_A_CPU: dict[str, Workload] = {"sleep": _sleep}
_ON_A_CARD: dict[str, Workload] = {
    "workspaces": _workspaces,
    "reset": _reset,
    "events": _synchronisation,
    "nvml": _nvml,
    "out-of-memory": _out_of_memory,
}
