"""All that is gathered in a measurement's tracked steps, besides its peaks."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from pytest_gpubudget.details import Composition, Phase
from pytest_gpubudget.measure import composition
from pytest_gpubudget.measure.backend import Backend
from pytest_gpubudget.measure.series import Series
from pytest_gpubudget.measure.timeline import StepTimes
from pytest_gpubudget.measure.work import StepCounts
from pytest_gpubudget.model import Measurement
from pytest_gpubudget.settings import Settings


class Inspection:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.series = Series(backend, settings)
        self._census = backend.census
        counter, timeline = backend.counter(), None if settings.fake else backend.timeline
        self._counts = None if counter is None else StepCounts(counter)
        self._times = None if timeline is None else StepTimes(timeline)
        self._composition: Composition | None = None
        self._modules: Counter[str] = Counter()

    def begin_step(self) -> None:
        if self._counts is not None:
            self._counts.begin_step()
        if self._times is not None:
            self._times.begin_step()

    def end_timing(self) -> None:
        if self._times is not None:
            self._times.end_step()

    def phases(self) -> list[tuple[Phase, float]]:
        """When each phase of the latest step began."""
        return self._times.phases if self._times is not None else []

    def end_step(self) -> None:
        if self._counts is not None:
            self._counts.end_step()
        self.series.end_step()

    def read_peak(self) -> None:
        """Called when the back end's peak is the measurement's."""
        if self._census is not None:
            self._composition, self._modules = composition.of_peak(self._census)

    def discard(self) -> None:
        if self._times is not None:
            self._times.discard()
        self.series.discard()

    def close(self, measurement: Measurement, has_ended: bool) -> Measurement:
        return replace(
            measurement,
            work=self._counts.work() if self._counts else None,
            profile=self._times.profile(self._modules) if self._times else None,
            composition=self._composition,
            leak=self.series.close(has_ended),
            series=tuple(self.series.samples),
        )
