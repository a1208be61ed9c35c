"""Timing steps on a GPU, in blocks: the host runs ahead of the card, as it does in training."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from pytest_gpubudget.devices.cuda.hindrance import Hindrance
from pytest_gpubudget.devices.cuda.queue import CardQueue, Stamp
from pytest_gpubudget.devices.stopwatch import StepTime, Stopwatch
from pytest_gpubudget.model.measurement import Run, Step
from pytest_gpubudget.stats import sampling
from pytest_gpubudget.system import clock


class _Launched(NamedTuple):
    """A step that the host is done with."""

    began: float
    ended: float
    stamp: Stamp


class BlockWatch(Stopwatch):
    """Times steps on a GPU, waiting only around a block. A step ends when the card is done."""

    on_gpu = True

    def __init__(
        self, queue: CardQueue, hindrance: Hindrance, with_reference: bool, block: int
    ) -> None:
        super().__init__(queue.synchronize, with_reference)
        self.block = block
        self._queue, self._hindrance = queue, hindrance
        self._launched: list[_Launched] = []
        self._is_in_a_step = False

    def start(self) -> None:
        if self._launched:
            self._began = clock.now()
        else:
            super().start()
        self._is_in_a_step = True

    def stop(self, at_once: Callable[[], None] | None = None) -> list[StepTime]:
        ended, self._is_in_a_step = clock.now(), False
        self._launched.append(_Launched(self._began, ended, self._queue.stamp()))
        self.count += 1
        return self.settle() if len(self._launched) >= self.block else []

    def settle(self) -> list[StepTime]:
        if not self._launched or self._queue.is_capturing():
            return []
        launched, self._launched = self._launched, []
        is_failing = sys.exc_info()[0] is not None
        try:
            return self._time(launched)
        except RuntimeError:
            if is_failing:  # The card is lost, and the test's own error says more.
                return []
            raise

    def _time(self, launched: list[_Launched]) -> list[StepTime]:
        asked = clock.now()
        self._queue.synchronize()
        idle = clock.now()
        whole, waits = self._since_start(max(idle - launched[0].began, 1e-9))
        throttled = self._hindrance.of_the_latest_steps()
        done = self._queue.times_of([step.stamp for step in launched])
        times = sampling.overlapped(
            [
                (step.began, step.ended, min(at, idle))
                for step, at in zip(launched, done, strict=True)
            ],
            # What follows the last step is not its work.
            None if self._is_in_a_step else (asked, idle),
        )
        # While the card has work in hand, the host's waiting for a core costs nothing.
        waited_s = whole.wait_s + whole.helpers_wait_s
        felt = min(1.0, times.exposed_s / waited_s) if waited_s else 0.0
        steps = []
        for _, seconds in times.spans:
            share = seconds / whole.wall_s
            steps.append(
                Step(
                    seconds,
                    cpu_s=whole.cpu_s * share,
                    workers_cpu_s=whole.workers_cpu_s * share,
                    wait_s=whole.wait_s * share * felt,
                    helpers_wait_s=whole.helpers_wait_s * share * felt,
                    throttled_s=seconds * throttled,
                    host_share=min(1.0, times.exposed_s / sum(s for _, s in times.spans)),
                )
            )
        self._keep(steps, waits)
        return [StepTime(*span) for span in times.spans]

    def run(self, steps: list[Step], overhead_s: float, may_wait: bool) -> Run:
        run = replace(super().run(steps, overhead_s, may_wait), block=self.block)
        return self._hindrance.added_to(run, may_wait)
