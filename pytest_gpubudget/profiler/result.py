"""What a measuring call gives the test."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, NoReturn, TypeVar

from pytest_gpubudget.diagnose import advice, steps
from pytest_gpubudget.model.errors import GpuBudgetError
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.model.units import MIB

T = TypeVar("T")


def _mib(size_bytes: int | None) -> float | None:
    return None if size_bytes is None else size_bytes / MIB


class _Figure(Generic[T]):
    """A read-only attribute of a result, worked out from its measurement."""

    def __init__(self, of: Callable[[Measurement], T]) -> None:
        self._of = of

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, result: Result, owner: type) -> T:
        __tracebackhide__ = True
        return self if result is None else self._of(result._read(self._name))


class Result:
    """The figures of one measurement. One that the device cannot give is None."""

    #: Peak device memory in MiB, by each metric, and what kind of figure that is.
    peak_mb = _Figure(lambda m: _mib(m.memory.peak_allocated_bytes))
    reserved_mb = _Figure(lambda m: _mib(m.memory.peak_reserved_bytes))
    process_mb = _Figure(lambda m: _mib(m.memory.peak_process_bytes))
    source = _Figure(lambda m: m.memory.source)
    #: For predicted peaks: the card, whether the test fits it, and what was not derived.
    prediction = _Figure(lambda m: m.memory.prediction)
    #: Peak allocated memory by card, if one process used several.
    devices_mb = _Figure(
        lambda m: {name: _mib(each.peak_allocated_bytes) for name, each in m.memory.devices.items()}
    )
    #: What the peak is made of, and time by phase, layer, operator and line. On a GPU only the
    #: report has them.
    composition = _Figure(lambda m: m.composition)
    profile = _Figure(lambda m: m.profile)
    series = _Figure(lambda m: m.series)
    pattern = _Figure(steps.pattern_of)
    leak = _Figure(lambda m: m.leak)
    advice = _Figure(advice.of)
    statistics = _Figure(steps.statistics_of)
    convergence = _Figure(lambda m: steps.convergence_of(m.losses))
    sections = _Figure(lambda m: dict(m.sections))
    slowest_section = _Figure(lambda m: m.slowest_section)
    snapshots = _Figure(lambda m: dict(m.snapshots))
    #: Of a search: the batch size that it found, which the other figures are for.
    largest_batch = _Figure(lambda m: m.largest_batch)
    #: Of `profiler.spawn`: collectives, the straggler and scaling.
    distributed = _Figure(lambda m: m.distributed)
    ranks = _Figure(lambda m: m.distributed.ranks if m.distributed else ())
    #: Peak growth of resident host memory since the test began.
    host_mb = _Figure(lambda m: _mib(m.host.growth_bytes))
    cpu_percent = _Figure(lambda m: m.host.cpu_percent)
    gpu = _Figure(lambda m: m.gpu)
    #: The median step, and each step after the warm-up.
    step_ms = _Figure(lambda m: None if m.run is None else m.run.step_s * 1e3)
    #: The median step as it is predicted for the card, and what that time is made of.
    gpu_step_ms = _Figure(lambda m: m.gpu_step_ms)
    gpu_time = _Figure(lambda m: m.gpu_time)
    times_s = _Figure(lambda m: list(m.times_s))
    total_s = _Figure(lambda m: m.total_s)
    items_per_s = _Figure(lambda m: m.items_per_s)

    def __init__(self, name: str, unmeasured: Callable[[str], NoReturn] | None = None) -> None:
        self.name = name
        self._unmeasured = unmeasured
        self._measurement: Measurement | None = None
        self._losses: list[float] | None = None
        #: Of `profiler.spawn`: what the function returned on each rank.
        self.returned: list[object] = []

    def _read(self, figure: str) -> Measurement:
        __tracebackhide__ = True
        if self._measurement is not None:
            return self._measurement
        if self._unmeasured is not None:
            self._unmeasured(figure)
        raise GpuBudgetError(f"{figure} of {self.name!r} is not known until its measurement ends")

    @property
    def losses(self) -> list[float]:
        """Each scalar that the step returned, warm-up included."""
        return list(self._read("losses").losses if self._losses is None else self._losses)

    def __repr__(self) -> str:
        if self._measurement is None:
            return f"Result({self.name!r}, not measured)"
        note = f" predicted for {self.prediction.gpu}" if self.prediction else ""
        return f"Result({self.name!r}, peak_mb={self.peak_mb}{note}, step_ms={self.step_ms})"
