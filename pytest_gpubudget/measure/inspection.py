"""What is gathered in tracked steps besides their peaks, and the peak outside them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pytest_gpubudget.devices.backend import Backend
from pytest_gpubudget.measure.series import Series
from pytest_gpubudget.model.checks import Finding
from pytest_gpubudget.model.details import Composition, Phase
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.model.settings import Settings
from pytest_gpubudget.model.units import MIB
from pytest_gpubudget.predict.tracer import Tracer
from pytest_gpubudget.tracking import composition, frames
from pytest_gpubudget.tracking.ledger import Line
from pytest_gpubudget.tracking.steps.lone import LoneStep
from pytest_gpubudget.tracking.timeline import StepTimes
from pytest_gpubudget.tracking.work import StepCounts

#: It is named if it is over the measured peak by this share and a MiB, or is over the budget.
_NOTABLE = 0.1


class Inspection:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.series = Series(backend, settings)
        tracker = backend.tracker
        self._ledger = tracker.ledger if tracker else None
        self._counts = StepCounts(tracker.work) if tracker else None
        self._times = StepTimes(tracker.timeline) if tracker and not settings.fake else None
        self._tracker = tracker
        self._gpu = tracker.launcher.steps() if isinstance(tracker, Tracer) else None
        self._composition: Composition | None = None
        self._modules: Counter[str] = Counter()

    def begin_step(self) -> None:
        self._begin_counting()
        if self._times is not None:
            self._times.begin_step()

    def _begin_counting(self) -> None:
        if self._tracker is not None:
            self._tracker.backlog.catch_up()  # What came before is no part of this step.
        if self._gpu is not None:
            self._gpu.begin_step()
        if self._counts is not None:
            self._counts.begin_step()

    def leave_out_the_set_up(self) -> None:
        """Of the counters and the predicted time of the step that has begun."""
        if self._tracker is not None:
            self._tracker.lone_step = LoneStep(self._begin_again)
        if self._gpu is not None:
            self._gpu.is_of_a_body = True

    def _begin_again(self) -> None:
        if self._gpu is not None:
            self._gpu.discard()
        self._begin_counting()

    def _end_lone_step(self) -> None:
        if self._tracker is not None:
            self._tracker.lone_step = None

    def end_timing(self) -> None:
        if self._times is not None:
            self._times.end_step()

    def phases(self) -> list[tuple[Phase, float]]:
        """When each phase of the latest step began."""
        return self._times.phases if self._times is not None else []

    def end_step(self) -> None:
        self._end_lone_step()
        if self._tracker is not None:
            self._tracker.backlog.catch_up()
        if self._gpu is not None:
            self._gpu.end_step()
        if self._counts is not None:
            self._counts.end_step()
        self.series.end_step()

    def read_peak(self) -> None:
        """Called when the back end's peak is the measurement's."""
        if self._ledger is not None:
            self._composition, self._modules = composition.of_peak(self._ledger)

    def discard(self) -> None:
        self._end_lone_step()
        for reader in (self._counts, self._times, self._gpu, self.series):
            if reader is not None:
                reader.discard()

    def close(self, measurement: Measurement, has_ended: bool) -> Measurement:
        self._end_lone_step()
        if self._tracker is not None:
            self._tracker.backlog.catch_up()
        if self._counts is not None:
            self._counts.discard()
        return replace(
            measurement,
            work=self._counts.work() if self._counts else None,
            gpu_time=self._gpu.time() if self._gpu else None,
            profile=self._times.profile(self._modules) if self._times else None,
            composition=self._composition,
            leak=self.series.close(has_ended),
            series=tuple(self.series.samples),
        )


class Outside:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._restarts = self._peak_bytes = 0
        self._largest: list[tuple[Line, int]] = []

    def read(self, measured: Sequence[Measurement]) -> None:
        """While no measurement is open, and before the peaks are reset."""
        if self._restarts != self._backend.restarts:
            self._restarts, self._peak_bytes = self._backend.restarts, 0
        peak_bytes = self._backend.peaks().peak_allocated_bytes or 0
        if peak_bytes <= max(self._peak_bytes, _highest(measured)):
            return
        self._peak_bytes, lines = peak_bytes, Counter[Line]()
        if (tracker := self._backend.tracker) is not None:
            for _, size_bytes, storage in tracker.ledger.at(tracker.ledger.highest):
                if storage and storage.site.line:
                    lines[storage.site.line] += size_bytes
        self._largest = lines.most_common(1)

    def warning(self, measured: Sequence[Measurement], budget_bytes: int | None) -> Finding | None:
        inside = _highest(measured)
        is_over = budget_bytes is not None and inside <= budget_bytes < self._peak_bytes
        if not is_over and self._peak_bytes - inside < max(MIB, _NOTABLE * inside):
            return None
        made = (Finding("made_outside", size=s, line=frames.place(*at)) for at, s in self._largest)
        return Finding("outside", size=self._peak_bytes, cause=next(made, None), is_over=is_over)


def _highest(measured: Sequence[Measurement]) -> int:
    return max((each.memory.peak_allocated_bytes or 0 for each in measured), default=0)
