"""Timing steps, together with all that is needed to tell the code from the machine."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from pytest_gpubudget.devices import reference
from pytest_gpubudget.model.measurement import Run, Step
from pytest_gpubudget.stats import pace, sampling
from pytest_gpubudget.system import clock
from pytest_gpubudget.tracking import internals

#: The reference follows each of this many steps, and after those only long stretches of steps.
_DENSE_STEPS, _STRETCH_S = 500, 0.02
_MOST_STEPS = 10_000


class StepTime(NamedTuple):
    began: float
    seconds: float


class Stopwatch:
    """Times a stretch of steps. Nothing but the step lies between its two clock readings."""

    on_gpu = wakes_threads = False
    #: The steps between two waits for the device.
    block = 1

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
        self._began = self._cpu_began = 0.0
        if with_reference:  # The first one in a process pays for page faults.
            reference.time_reference()
        self._machine_cpu_s, self._own_cpu_s = clock.machine_cpu_s(), clock.cpu_time()

    def start(self) -> None:
        self._scheduler.find_helpers()
        self._synchronize()
        self._waits = self._scheduler.waits()
        self._cpu_began = clock.cpu_time()
        self._began = clock.now()

    def stop(self, at_once: Callable[[], None] | None = None) -> list[StepTime]:
        """The steps whose times are now known. `at_once` is called before the reference step."""
        self._synchronize()
        step, waits = self._since_start(max(clock.now() - self._began, 1e-9))
        if at_once is not None:
            at_once()
        self.count += 1
        self._keep([step], waits)
        return [StepTime(self._began, step.wall_s)]

    def settle(self) -> list[StepTime]:
        """Waits for the steps that `stop` has not given yet."""
        return []

    def _since_start(self, wall_s: float) -> tuple[Step, clock.Waits]:
        cpu_s = clock.cpu_time() - self._cpu_began
        before, after = self._waits, self._scheduler.waits()
        step = Step(
            wall_s,
            cpu_s=cpu_s,
            workers_cpu_s=after.workers_cpu_s - before.workers_cpu_s,
            wait_s=after.own_s - before.own_s,
            helpers_wait_s=after.helpers_s - before.helpers_s,
        )
        return step, after

    def _keep(self, steps: list[Step], waits: clock.Waits) -> None:
        if len(self.steps) >= _MOST_STEPS:
            del self.steps[: _MOST_STEPS // 2]
        self._since_reference_s += sum(step.wall_s for step in steps)
        is_due = len(self.steps) < _DENSE_STEPS or self._since_reference_s >= _STRETCH_S
        if self._with_reference and is_due:
            if self.wakes_threads and not self.on_gpu:
                reference.wake_threads(steps[-1].wall_s)
                waits = self._scheduler.waits()
            self._time_reference(waits)
        self.steps += [step._replace(reference_s=self._reference) for step in steps]

    def _time_reference(self, before: clock.Waits) -> None:
        times = reference.time_reference()
        # While a thread of torch's has no core the others spin, and that counts as CPU time.
        stalled_s = self._scheduler.waits().helpers_s - before.helpers_s
        spoiled: tuple[str, ...] = ()
        if internals.profiler_enabled():
            spoiled = pace.PARTS[1:]
        elif torch.get_num_threads() > 1 and stalled_s > 0.2 * times["products"]:
            spoiled = pace.THREADED
        self._reference = {part: time_s for part, time_s in times.items() if part not in spoiled}
        self._since_reference_s = 0.0

    def settled_steps(self) -> list[Step]:
        own_s = clock.cpu_time() - self._own_cpu_s + self._scheduler.waits().helpers_cpu_s
        others_s = clock.machine_cpu_s() - self._machine_cpu_s - own_s
        return sampling.blame_waits(self.steps, others_s, self.on_gpu)

    def run(self, steps: list[Step], overhead_s: float, may_wait: bool) -> Run:
        """`may_wait` allows a second or two for finding out what else used the device."""
        return sampling.summarise(
            steps, on_gpu=self.on_gpu, overhead_s=overhead_s, threads=torch.get_num_threads()
        )
