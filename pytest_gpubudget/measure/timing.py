"""Turning step times into a run: when to stop sampling, and how noisy the machine was."""

from __future__ import annotations

import math
import os
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil
import torch

from pytest_gpubudget.model import GpuStatus, Run

MIN_STEPS, MAX_STEPS = 5, 1000
MIN_TIME_S, MAX_TIME_S = 0.25, 1.0
#: The standard error of the median, as a share of it, that counts as stable.
STABLE = 0.01

_REFERENCE_EVERY_S = 0.025


def is_enough(times_s: Sequence[float]) -> bool:
    """Whether `profiler(step)` can stop sampling."""
    count, total_s = len(times_s), math.fsum(times_s)
    if count < MIN_STEPS:
        return False
    if count >= MAX_STEPS or total_s >= MAX_TIME_S:
        return True
    if total_s < MIN_TIME_S or count % 10:
        return False
    low, median, high = statistics.quantiles(times_s)
    # For normal times, sigma is 0.741 of the quartile range; a median's error 1.253 a mean's.
    return 0.741 * 1.253 * (high - low) / math.sqrt(count) <= STABLE * median


class NoiseProbe:
    """Watches the machine during a stretch of steps, in ways that the user's code cannot move."""

    def __init__(self) -> None:
        self._references_s: list[float] = []
        self._reference_due = 0.0
        self.between_steps()
        self._waits_s = _waits_s()
        self._started = time.perf_counter()

    def between_steps(self) -> None:
        if time.perf_counter() >= self._reference_due:
            self._time_reference()

    def _time_reference(self) -> None:
        started = time.perf_counter()
        sum(range(20_000))
        finished = time.perf_counter()
        self._references_s.append(finished - started)
        self._reference_due = finished + _REFERENCE_EVERY_S

    def run(self, times_s: Sequence[float], overhead_s: float, gpu: GpuStatus | None) -> Run:
        elapsed_s = time.perf_counter() - self._started
        # A step waits for each of its threads, so their waits add up in the worst case.
        waited_s = sum(max(0, now - self._waits_s.get(who, 0)) for who, now in _waits_s().items())
        while len(self._references_s) < 9:
            self._time_reference()
        step_s = max(statistics.median(times_s), 1e-9)
        quiet_s = statistics.fmean(times_s) * (1 - waited_s / elapsed_s)
        return Run(
            step_s=step_s,
            quiet_s=min(step_s, max(quiet_s, step_s / 100)),
            reference_s=statistics.median(self._references_s),
            overhead_s=overhead_s,
            disturbance=_disturbance(gpu),
            threads=torch.get_num_threads(),
        )


def _waits_s() -> dict[str, float]:
    """How long each thread has been ready to run without a core. Only Linux tells."""
    waits = {"hypervisor": getattr(psutil.cpu_times(), "steal", 0.0) / (os.cpu_count() or 1)}
    with suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError), open(f"/proc/self/task/{thread}/schedstat") as file:
                waits[thread] = int(file.read().split()[1]) / 1e9
    return waits


def _disturbance(gpu: GpuStatus | None) -> str | None:
    if gpu is None:
        return None
    # A busy card runs into its power cap as a matter of course.
    if reasons := [reason for reason in gpu.throttling or () if reason != "power cap"]:
        return f"the GPU was throttled ({', '.join(reasons)})"
    if gpu.other_processes:
        return "another process was using the GPU"
    return None
