"""One measurement while it is being taken."""

from __future__ import annotations

from dataclasses import replace

import psutil

from pytest_gpubudget.measure import clock
from pytest_gpubudget.measure.backend import Backend
from pytest_gpubudget.measure.host import HostMemory
from pytest_gpubudget.measure.timing import Stopwatch, run_of
from pytest_gpubudget.measure.work import StepCounts
from pytest_gpubudget.model import Host, Measurement, Memory, Peaks, Work

#: A peak that grew by this share within the last few steps has not levelled off.
_RISING = 0.001
_RISING_STEPS = 3


class Recording:
    """Times steps, and follows the peaks until `close_window`. Without `host` it only times."""

    def __init__(
        self, name: str, backend: Backend, host: HostMemory | None, with_reference: bool
    ) -> None:
        self.name = name
        self.items: float | None = None
        self.losses: list[float] = []
        #: Every step, of which the first `warmup` are not reported.
        self.times_s: list[float] = []
        self.warmup = 0
        self._backend = backend
        self._host = host
        #: Where the reported steps end, if some were taken only for the timing gate.
        self.reported_until: int | None = None
        #: The median of steps that had no reference step between them, if the run's had.
        self.plain_step_s: float | None = None
        counter = backend.counter() if host is not None else None
        self._counts = None if counter is None else StepCounts(counter)
        self._peaks = Peaks()
        self._peak_step: int | None = None
        self._last_rise = 0
        self._memory = Memory()
        self._work: Work | None = None
        self._host_bytes: int | None = None
        self._cpu_s, self._opened = _cpu_s(), clock.now()
        self.start_timing(with_reference)

    def start_timing(self, with_reference: bool) -> None:
        """Only the steps from here on go into the run."""
        self._overhead_before_s = self._overhead_after_s = self._backend.overhead_s()
        self.stopwatch = Stopwatch(self._backend.synchronize, with_reference)

    @property
    def is_rising(self) -> bool:
        return self._host is not None and len(self.times_s) - self._last_rise < _RISING_STEPS

    def begin_step(self) -> None:
        if self._counts is not None:
            self._counts.begin_step()
        self.stopwatch.start()

    def end_step(self) -> None:
        self.times_s.append(self.stopwatch.stop())
        self._overhead_after_s = self._backend.overhead_s()
        if self._counts is not None:
            self._counts.end_step()
        if self._host is not None:
            self._read_device(step=len(self.times_s))

    def read_peaks(self) -> None:
        """Has to be called before anyone resets the peaks."""
        if self._host is not None:
            self._read_device(step=None)
            self._host_bytes = max(self._host_bytes or 0, self._host.peak_bytes())

    def _read_device(self, step: int | None) -> None:
        old, new = self._peaks, self._backend.peaks()
        before, after = old.peak_allocated_bytes or 0, new.peak_allocated_bytes or 0
        if after > before:
            self._peak_step = step
        if after > before * (1 + _RISING):
            self._last_rise = len(self.times_s)
        reserved = max(old.peak_reserved_bytes or 0, new.peak_reserved_bytes or 0)
        self._peaks = Peaks(max(before, after) or None, reserved or None)

    def close_window(self) -> None:
        if self._host is not None:
            self.read_peaks()
            self._work = self._counts.work() if self._counts is not None else None
            self._host = self._counts = None
            self._memory = replace(
                self._backend.describe(self._peaks),
                window_steps=len(self.times_s),
                peak_step=self._peak_step,
            )

    def finish(self, keep_steps: bool) -> Measurement:
        self.close_window()
        cpu_percent = 100 * (_cpu_s() - self._cpu_s) / max(clock.now() - self._opened, 1e-9)
        gpu, run = self._backend.status(), None
        if steps := self.stopwatch.settled_steps(on_gpu=gpu is not None):
            run = run_of(
                steps, (self._overhead_after_s - self._overhead_before_s) / len(steps), gpu
            )
            was_predicting = self._memory.source == "predicted" and run.overhead_s > 0
            step_s = self.plain_step_s or run.step_s
            run = replace(run, step_s=step_s, was_predicting=was_predicting)
        return Measurement(
            name=self.name,
            memory=self._memory,
            # The system counts CPU time in ticks, so a very short measurement has none.
            host=Host(self._host_bytes, round(cpu_percent, 1) or None),
            gpu=gpu,
            run=run,
            work=self._work,
            steps=tuple(steps) if keep_steps else (),
            times_s=tuple(self.times_s[self.warmup : self.reported_until]),
            losses=tuple(self.losses),
            total_s=sum(self.times_s),
            items=self.items,
        )


def _cpu_s() -> float:
    times = psutil.Process().cpu_times()
    return float(times.user + times.system + times.children_user + times.children_system)
