"""Timing single steps, together with all that is needed to tell the code from the machine."""

from __future__ import annotations

from collections.abc import Callable

import torch

from pytest_gpubudget import pace, sampling
from pytest_gpubudget.measure import clock, reference
from pytest_gpubudget.model import GpuStatus, Run, Step

#: The reference follows each of this many steps, and after those only long stretches of steps.
_DENSE_STEPS, _STRETCH_S = 500, 0.02
_MOST_STEPS = 10_000


class Stopwatch:
    """Times a stretch of steps. Nothing but the step lies between its two clock readings."""

    def __init__(self, synchronize: Callable[[], None], with_reference: bool) -> None:
        #: The latest steps, of `count` in all.
        self.steps: list[Step] = []
        self.count = 0
        self._synchronize = synchronize
        self._with_reference = with_reference
        self._scheduler = clock.Scheduler()
        self._reference = Step(0).reference_s
        self._since_reference_s = 0.0
        self._waits = clock.Waits()
        self.began = self._cpu_began = 0.0
        if with_reference:  # The first one in a process pays for page faults.
            reference.time_reference()
        self._machine_cpu_s, self._own_cpu_s = clock.machine_cpu_s(), clock.cpu_time()

    def start(self) -> None:
        self._scheduler.find_helpers()
        self._synchronize()
        self._waits = self._scheduler.waits()
        self._cpu_began = clock.cpu_time()
        self.began = clock.now()

    def stop(self, at_once: Callable[[], None] | None = None) -> float:
        """`at_once` is called before the reference step."""
        self._synchronize()
        wall_s = max(clock.now() - self.began, 1e-9)
        cpu_s = clock.cpu_time() - self._cpu_began
        before, after = self._waits, self._scheduler.waits()
        if at_once is not None:
            at_once()
        self.count += 1
        if len(self.steps) >= _MOST_STEPS:
            del self.steps[: _MOST_STEPS // 2]
        self._since_reference_s += wall_s
        is_due = len(self.steps) < _DENSE_STEPS or self._since_reference_s >= _STRETCH_S
        if self._with_reference and is_due:
            self._time_reference(after)
        self.steps.append(
            Step(
                wall_s,
                cpu_s=cpu_s,
                workers_cpu_s=after.workers_cpu_s - before.workers_cpu_s,
                wait_s=after.own_s - before.own_s,
                helpers_wait_s=after.helpers_s - before.helpers_s,
                reference_s=self._reference,
            )
        )
        return wall_s

    def _time_reference(self, before: clock.Waits) -> None:
        times = reference.time_reference()
        # While a thread of torch's has no core the others spin, and that counts as CPU time.
        stalled_s = self._scheduler.waits().helpers_s - before.helpers_s
        spoiled: tuple[str, ...] = ()
        if torch._C._autograd._profiler_enabled():
            spoiled = pace.PARTS[1:]
        elif torch.get_num_threads() > 1 and stalled_s > 0.2 * times["products"]:
            spoiled = pace.THREADED
        self._reference = {part: time_s for part, time_s in times.items() if part not in spoiled}
        self._since_reference_s = 0.0

    def settled_steps(self, on_gpu: bool) -> list[Step]:
        own_s = clock.cpu_time() - self._own_cpu_s + self._scheduler.waits().helpers_cpu_s
        others_s = clock.machine_cpu_s() - self._machine_cpu_s - own_s
        return sampling.blame_waits(self.steps, others_s, on_gpu)


def run_of(steps: list[Step], overhead_s: float, gpu: GpuStatus | None) -> Run:
    return sampling.summarise(
        steps,
        on_gpu=gpu is not None,
        overhead_s=overhead_s,
        disturbance=_disturbance(gpu),
        threads=torch.get_num_threads(),
    )


def _disturbance(gpu: GpuStatus | None) -> str | None:
    if gpu is None:
        return None
    # A busy card runs into its power cap as a matter of course.
    if reasons := [reason for reason in gpu.throttling or () if reason != "power cap"]:
        return f"the GPU was throttled ({', '.join(reasons)})"
    if gpu.other_processes:
        return "another process was using the GPU"
    return None
