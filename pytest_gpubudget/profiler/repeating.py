"""How often `profiler(step)` calls the step, and which calls give which figure."""

import statistics
import sys
from collections.abc import Callable
from contextlib import nullcontext

from pytest_gpubudget.measure.meter import Meter
from pytest_gpubudget.measure.recording import Recording
from pytest_gpubudget.stats.sampling import BLOCK, MIN_STEPS, is_enough
from pytest_gpubudget.tracking.steps.optimizers import Accumulation

DEFAULT_WARMUP = 3
#: Calls that are tracked for memory and counters.
WINDOW = 20
#: The most calls for which an optimizer's first step is waited, and those that follow it.
_ACCUMULATING, _AFTERWARDS = 512, 2
#: Ranks have to make the same number of calls, so theirs cannot depend on the clock.
RANK_STEPS = 60

#: A step this long does not notice that the reference step has emptied the caches before it.
_LONG_STEP_S = 0.05
#: Seconds of shorter steps that are taken back to back, for the step time that is shown.
_PLAIN_S = 0.1


class Repeater:
    def __init__(self, meter: Meter, recording: Recording, call: Callable[[], object]) -> None:
        self._meter = meter
        self._recording = recording
        self._call = call
        self._times_s = recording.times_s
        self._accumulation: Accumulation | None = None
        self._asked = self._tracked_until = 0

    def _awaits_an_optimizer(self) -> bool:
        """With accumulated gradients, the optimizer's state comes late."""
        count = self._recording.count
        if not self._meter.tracks or count >= _ACCUMULATING:
            return False
        self._accumulation = self._accumulation or Accumulation(self._recording.parameters)
        if count > self._asked and self._accumulation.goes_on():
            self._tracked_until = count + 1 + _AFTERWARDS * bool(self._asked)
        self._asked = count
        return count < self._tracked_until

    def until_stable(self, warmup: int) -> None:
        meter, recording = self._meter, self._recording
        window = max(WINDOW, warmup)
        if meter.settings.fake:  # There is nothing to time.
            while recording.count < window and (recording.is_rising or recording.count < warmup):
                self._step()
            while self._awaits_an_optimizer():
                self._step()
            return
        recording.warmup = sys.maxsize
        self.take(window)
        while recording.is_growing or self._awaits_an_optimizer():
            self._step()
        recording.warmup = recording.count + 1  # The first untracked call may differ too.
        with meter.untracked(recording):
            self.take(1)
            if meter.turns is not None:
                with meter.turns.on_the_shared_core():
                    self.take(meter.turns.steps(meter.known.get(recording.name)))
                return
            if self._wants_plain_steps() or recording.would_narrow:
                self._take_plain(min(max(BLOCK, round(_PLAIN_S / self._times_s[-1])), 20 * BLOCK))
                recording.reported_until = recording.count
                # Compiled code would compile again for another number of threads.
                if not meter.has_compiled:
                    recording.narrow()
            recording.start_timing(meter.with_reference)
            while not is_enough(recording.stopwatch.steps):
                for _ in range(BLOCK):
                    self._step()

    def exactly(self, steps: int, warmup: int) -> None:
        meter, recording = self._meter, self._recording
        recording.warmup = warmup
        self.take(warmup)
        if not meter.tracks:
            with meter.turns.on_the_shared_core() if meter.turns else nullcontext():
                self.take(steps, meter.with_reference)
            return

        # Tracking ends with the window, if the peak has levelled off and enough steps are left.
        recording.start_timing(meter.with_reference)
        left = steps
        while left and (
            recording.count < WINDOW
            or left < MIN_STEPS
            or recording.is_rising
            or recording.is_growing
            or self._awaits_an_optimizer()
        ):
            self._step()
            left -= 1
        if not left:
            return
        recording.settle()
        with meter.untracked(recording) if meter.backend.slows_steps else nullcontext():
            plain = left // 2 if left >= 2 * BLOCK and self._wants_plain_steps() else 0
            if plain:
                self._take_plain(plain)
            self.take(left - plain, meter.with_reference)

    def _wants_plain_steps(self) -> bool:
        meter = self._meter
        return meter.tracks and meter.with_reference and min(self._times_s) < _LONG_STEP_S

    def _take_plain(self, count: int) -> None:
        self.take(count)
        self._recording.plain_step_s = statistics.median(self._times_s[-count:])

    def take(self, count: int, with_reference: bool = False) -> None:
        self._recording.start_timing(with_reference)
        for _ in range(count):
            self._step()
        self._recording.settle()

    def _step(self) -> None:
        recording = self._recording
        self._meter.begin_step(recording)
        returned = self._call()
        self._meter.end_step(recording)
        recording.losses.add(returned, is_done=len(self._times_s) == recording.count)
