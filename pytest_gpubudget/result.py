"""What a measuring call gives the test."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from pytest_gpubudget.details import (
    Composition,
    Distributed,
    Leak,
    Profile,
    Rank,
    Sample,
    Snapshot,
    Tally,
)
from pytest_gpubudget.diagnose import advice, patterns, steps
from pytest_gpubudget.errors import GpuBudgetError
from pytest_gpubudget.model import GpuStatus, Measurement, Prediction, Source
from pytest_gpubudget.units import MIB


class Result:
    """The figures of one measurement. One that the device cannot give is None."""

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
    def peak_mb(self) -> float | None:
        """Peak allocated device memory in MiB."""
        return _mib(self._read("peak_mb").memory.peak_allocated_bytes)

    @property
    def reserved_mb(self) -> float | None:
        return _mib(self._read("reserved_mb").memory.peak_reserved_bytes)

    @property
    def process_mb(self) -> float | None:
        return _mib(self._read("process_mb").memory.peak_process_bytes)

    @property
    def source(self) -> Source:
        """What kind of figure the peaks are."""
        return self._read("source").memory.source

    @property
    def prediction(self) -> Prediction | None:
        """For predicted peaks: the card, whether the test fits it, and what was not derived."""
        return self._read("prediction").memory.prediction

    @property
    def composition(self) -> Composition | None:
        """What the peak is made of. On a GPU only the report has it."""
        return self._read("composition").composition

    @property
    def series(self) -> tuple[Sample, ...]:
        return self._read("series").series

    @property
    def pattern(self) -> patterns.Pattern | None:
        return patterns.of(self._read("pattern"))

    @property
    def leak(self) -> Leak | None:
        return self._read("leak").leak

    @property
    def profile(self) -> Profile | None:
        """Time by phase, layer, operator and line. On a GPU only the report has it."""
        return self._read("profile").profile

    @property
    def advice(self) -> advice.Advice:
        return advice.of(self._read("advice"))

    @property
    def statistics(self) -> steps.Statistics | None:
        return steps.statistics_of(self._read("statistics"))

    @property
    def convergence(self) -> steps.Convergence | None:
        return steps.convergence_of(self._read("convergence").losses)

    @property
    def sections(self) -> dict[str, Tally]:
        return dict(self._read("sections").sections)

    @property
    def slowest_section(self) -> str | None:
        return self._read("slowest_section").slowest_section

    @property
    def snapshots(self) -> dict[str, Snapshot]:
        return dict(self._read("snapshots").snapshots)

    @property
    def largest_batch(self) -> int | None:
        """Of a search: the batch size that it found, which the other figures are for."""
        return self._read("largest_batch").largest_batch

    @property
    def distributed(self) -> Distributed | None:
        """Of `profiler.spawn`: collectives, the straggler and scaling."""
        return self._read("distributed").distributed

    @property
    def ranks(self) -> tuple[Rank, ...]:
        found = self._read("ranks").distributed
        return found.ranks if found else ()

    @property
    def devices_mb(self) -> dict[str, float | None]:
        """Peak allocated memory by card, if one process used several."""
        devices = self._read("devices_mb").memory.devices
        return {name: _mib(peaks.peak_allocated_bytes) for name, peaks in devices.items()}

    @property
    def host_mb(self) -> float | None:
        """Peak growth of resident host memory since the test began."""
        return _mib(self._read("host_mb").host.growth_bytes)

    @property
    def cpu_percent(self) -> float | None:
        return self._read("cpu_percent").host.cpu_percent

    @property
    def gpu(self) -> GpuStatus | None:
        return self._read("gpu").gpu

    @property
    def step_ms(self) -> float | None:
        """The median step."""
        run = self._read("step_ms").run
        return None if run is None else run.step_s * 1e3

    @property
    def times_s(self) -> list[float]:
        """Each step after the warm-up."""
        return list(self._read("times_s").times_s)

    @property
    def total_s(self) -> float:
        return self._read("total_s").total_s

    @property
    def items_per_s(self) -> float | None:
        return self._read("items_per_s").items_per_s

    @property
    def losses(self) -> list[float]:
        """Each scalar that the step returned, warm-up included."""
        return list(self._read("losses").losses if self._losses is None else self._losses)

    def __repr__(self) -> str:
        if self._measurement is None:
            return f"Result({self.name!r}, not measured)"
        note = f" predicted for {self.prediction.gpu}" if self.prediction else ""
        return f"Result({self.name!r}, peak_mb={self.peak_mb}{note}, step_ms={self.step_ms})"


def _mib(size_bytes: int | None) -> float | None:
    return None if size_bytes is None else size_bytes / MIB
