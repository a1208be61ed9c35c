"""The largest batch that stays within a budget."""

from collections.abc import Callable
from dataclasses import replace

from pytest_gpubudget.devices.exhaustion import what_ran_out
from pytest_gpubudget.measure.meter import Meter
from pytest_gpubudget.measure.recording import Recording
from pytest_gpubudget.model.errors import GpuBudgetError, SettingError
from pytest_gpubudget.model.measurement import Measurement, Metric
from pytest_gpubudget.profiler.arguments import built_step

__tracebackhide__ = True

#: The first step makes the optimizer's state, and the next ones hold it beside the activations.
STEPS = 3


def largest(fits: Callable[[int], bool], limit: int) -> int:
    """Doubles, then bisects. It begins at two, as batch normalisation refuses a single sample."""
    low, high = 0, min(2, limit)
    while fits(high):
        if high == limit:
            return limit
        low, high = high, min(2 * high, limit)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


class Search:
    """Finds the largest batch. Without `budget_bytes`, the card is the only limit."""

    def __init__(
        self,
        meter: Meter,
        name: str,
        build_step: Callable[[int], Callable[[], object]],
        budget_bytes: int | None,
        metric: Metric,
    ) -> None:
        self._meter = meter
        self._name = name
        self._build_step = build_step
        self._budget_bytes = budget_bytes
        self._metric = metric
        self._tried: dict[int, Measurement] = {}

    def run(self, limit: int) -> Measurement:
        """The measurement of the batch that was found; of a single sample, if none fits."""
        meter = self._meter
        recording = meter.begin(self._name)  # From here on, the test's body is no measurement.
        found = meter.known.get(recording.name)  # A fresh run is told the answer.
        self._finish(recording)
        if found is None:
            size = largest(self._fits, limit)
            found = replace(self._tried[max(size, 1)], run=None, work=None, times_s=())
            found = replace(found, largest_batch=size)
            meter.backend.release()
        meter.measurements.append(found)
        return found

    def _finish(self, recording: Recording) -> Measurement:
        self._meter.finish(recording)
        return self._meter.measurements.pop()

    def _fits(self, size: int) -> bool:
        meter, is_out_of_memory = self._meter, False
        meter.backend.release()
        recording = meter.begin(self._name)
        try:
            step = built_step(self._build_step(size), "largest_batch: build_step")
            for _ in range(STEPS):
                meter.begin_step(recording)
                step()
                meter.end_step(recording)
        except RuntimeError as error:
            if what_ran_out(error, meter.backend.device) != "gpu":
                raise
            is_out_of_memory = True
        finally:
            self._tried[size] = self._finish(recording)
        return not is_out_of_memory and self._is_within(self._tried[size])

    def _is_within(self, measurement: Measurement) -> bool:
        memory = measurement.memory
        if (peak := memory.peak(self._metric)) is None:
            raise GpuBudgetError(f"largest_batch: {memory.unavailable[self._metric]}")
        if self._budget_bytes is None and memory.source == "cpu":
            raise SettingError("largest_batch needs a budget, mb=, where there is no card to fill")
        if memory.prediction is not None and not memory.prediction.fits:
            return False
        return self._budget_bytes is None or peak <= self._budget_bytes
