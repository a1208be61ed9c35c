"""One measurement while it is being taken."""

from __future__ import annotations

import time
from dataclasses import astuple, replace

import psutil

from pytest_gpubudget.measure.backend import Backend
from pytest_gpubudget.measure.host import HostMemory
from pytest_gpubudget.measure.timing import NoiseProbe
from pytest_gpubudget.model import Host, Measurement, Memory, Peaks

#: A peak that grew by this share within the last few steps has not levelled off.
_RISING = 0.001
_RISING_STEPS = 3


class Recording:
    """Times steps, and follows the peaks until `close_window`. Without `host` it only times."""

    def __init__(self, name: str, backend: Backend, host: HostMemory | None) -> None:
        self.name = name
        self.items: float | None = None
        self.losses: list[float] = []
        #: Every step, of which the first `warmup` are not reported.
        self.times_s: list[float] = []
        self.warmup = 0
        self._backend = backend
        self._host = host
        self._peaks = Peaks()
        self._peak_step: int | None = None
        self._last_rise = 0
        self._memory = Memory()
        self._host_bytes: int | None = None
        self._cpu_s = _cpu_s()
        self._opened = self._step_began = time.perf_counter()
        self.start_timing()

    def start_timing(self) -> None:
        """Only the steps from here on go into the run."""
        self._first_timed = len(self.times_s)
        self._overhead_s = self._backend.overhead_s()
        self._noise = NoiseProbe()

    @property
    def timed_s(self) -> list[float]:
        return self.times_s[self._first_timed :]

    @property
    def is_rising(self) -> bool:
        return self._host is not None and len(self.times_s) - self._last_rise < _RISING_STEPS

    def begin_step(self) -> None:
        self._noise.between_steps()
        self._backend.synchronize()
        self._step_began = time.perf_counter()

    def end_step(self) -> None:
        self._backend.synchronize()
        self.times_s.append(time.perf_counter() - self._step_began)
        if self._host is not None:
            self._read_device(step=len(self.times_s))

    def read_peaks(self) -> None:
        """Has to be called before anyone resets the peaks."""
        if self._host is not None:
            self._read_device(step=None)
            self._host_bytes = max(self._host_bytes or 0, self._host.peak_bytes())

    def _read_device(self, step: int | None) -> None:
        now = self._backend.peaks()
        if now == self._peaks:
            return
        before, after = self._peaks.peak_allocated_bytes or 0, now.peak_allocated_bytes or 0
        if after > before:
            self._peak_step = step
        if after > before * (1 + _RISING):
            self._last_rise = len(self.times_s)
        pairs = zip(astuple(self._peaks), astuple(now), strict=True)
        self._peaks = Peaks(*(max(old or 0, new or 0) or None for old, new in pairs))

    def close_window(self) -> None:
        if self._host is not None:
            self.read_peaks()
            self._host = None
            self._memory = replace(
                self._backend.describe(self._peaks),
                window_steps=len(self.times_s),
                peak_step=self._peak_step,
            )

    def finish(self) -> Measurement:
        self.close_window()
        cpu_percent = 100 * (_cpu_s() - self._cpu_s) / (time.perf_counter() - self._opened)
        gpu, run = self._backend.status(), None
        if timed_s := self.timed_s:
            overhead_s = (self._backend.overhead_s() - self._overhead_s) / len(timed_s)
            run = self._noise.run(timed_s, overhead_s, gpu)
        return Measurement(
            name=self.name,
            memory=self._memory,
            # The system counts CPU time in ticks, so a very short measurement has none.
            host=Host(self._host_bytes, round(cpu_percent, 1) or None),
            gpu=gpu,
            run=run,
            times_s=tuple(self.times_s[self.warmup :]),
            losses=tuple(self.losses),
            total_s=sum(self.times_s),
            items=self.items,
        )


def _cpu_s() -> float:
    times = psutil.Process().cpu_times()
    return float(times.user + times.system + times.children_user + times.children_system)
