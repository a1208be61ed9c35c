"""Where the time of tracked steps goes: by phase, layer, operator and line."""

from __future__ import annotations

import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from pytest_gpubudget import frames
from pytest_gpubudget.background import in_background
from pytest_gpubudget.census import Line, Place
from pytest_gpubudget.details import PHASES, Category, Layer, LineTime, Phase, Profile
from pytest_gpubudget.measure import clock
from pytest_gpubudget.measure.origins import Origins
from pytest_gpubudget.measure.tallies import Running
from pytest_gpubudget.measure.work import MAX_STEPS

#: The lines and operators that a profile keeps.
_KEPT = 30
_SAMPLE_EVERY_S = 0.0005
#: What goes on between operators.
_PYTHON, _WAITING = "(Python)", "(waiting)"

#: Phase, module, line and operator.
Key = tuple[Phase, str | None, Line | None, str]


class Timeline:
    """The time before an operator goes to that operator's line, unless a sampler saw another."""

    def __init__(self, origins: Origins) -> None:
        #: Each gets the seconds of its current step.
        self.readers: list[StepTimes] = []
        self.is_sampling = False
        self._origins = origins
        self._thread = threading.get_ident()
        self._phase: Phase = "data"
        self._place = Place()
        self._seen: list[Place] = []
        self._since = self._cpu_since = 0.0

    def restart(self) -> None:
        self._phase = "data"
        self._resume()

    def _resume(self) -> None:
        self._cpu_since = clock.cpu_time() if self.is_sampling else 0.0
        self._seen.clear()
        self._since = clock.now()

    def gap(self) -> tuple[float, float, list[Place]] | None:
        """Since the last operator: the seconds, those of them spent waiting, and where."""
        if not self.readers:
            return None
        if threading.get_ident() != self._thread:
            # On a GPU, backward has a thread of its own, for which the test's thread waits.
            if self._origins.phase() != "backward":
                return None
            return clock.now() - self._since, 0.0, []
        seconds = clock.now() - self._since
        busy_s = clock.cpu_time() - self._cpu_since if self.is_sampling else seconds
        return seconds, min(seconds, max(0.0, seconds - busy_s)), self._seen[:]

    def add(
        self,
        gap: tuple[float, float, list[Place]],
        operator: tuple[str, float, bool] | None = None,
        use: tuple[Place, Category] | None = None,
    ) -> None:
        """`operator` is its name, its seconds, and whether it synchronises. None ends a step."""
        before = self._phase
        if use is not None:
            self._place, self._phase = use[0], self._phase_of(use[1])
        phase = self._phase
        if operator is not None and operator[2] and self._origins.phase() != "optimizer":
            phase, self._phase = "synchronisation", before
        seconds, waiting_s, places = gap
        early = phase if phase in ("data", "optimizer") else before
        for reader in self.readers:
            if (last := reader.phases[-1][0]) != early or last != phase:
                reader.phases += [(early, self._since)] * (last != early)
                reader.phases += [(phase, self._since + seconds)] * (early != phase)
            for place in places or [self._place]:
                where, share = (early, place.module, place.line), 1 / (len(places) or 1)
                reader.step[(*where, _PYTHON)] += (seconds - waiting_s) * share
                if waiting_s:
                    reader.step[(*where, _WAITING)] += waiting_s * share
            if operator is not None:
                reader.step[phase, self._place.module, self._place.line, operator[0]] += operator[1]
        self._resume()

    def _phase_of(self, category: Category) -> Phase:
        if (phase := self._origins.phase()) != "forward":
            return "backward" if phase == "backward" else "optimizer"
        if category == "activations":
            return "forward"
        if category == "inputs" and self._phase != "forward":
            return "data"
        return "optimizer" if self._phase == "backward" else self._phase  # Such as clipping.

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Only in a run of its own: a frame that it looks at may keep tensors alive for longer."""

        def sample(done: threading.Event) -> None:
            while not done.wait(_SAMPLE_EVERY_S):
                if self.readers and len(self._seen) < 1000:
                    frame = sys._current_frames().get(self._thread)
                    self._seen.append(self._origins.place_of(frame))
                    del frame

        interval_s, self.is_sampling = sys.getswitchinterval(), True
        sys.setswitchinterval(_SAMPLE_EVERY_S)
        try:
            with in_background("lines", sample):
                yield
        finally:
            sys.setswitchinterval(interval_s)


class StepTimes:
    """The timeline over the steps of one measurement. The first is left out if there are more."""

    def __init__(self, timeline: Timeline) -> None:
        self.step: dict[Key, float] = defaultdict(float)
        #: In the current step: when each phase began.
        self.phases: list[tuple[Phase, float]] = []
        self._timeline = timeline
        self._steps = 0
        self._totals: Counter[Key] = Counter()
        self._layers: dict[tuple[str, Phase], Running] = defaultdict(Running)
        self._settings: dict[str, str] = {}

    def begin_step(self) -> None:
        if self not in self._timeline.readers:
            self.phases = [("data", 0.0)] if self._steps < MAX_STEPS else []
        if self._steps < MAX_STEPS and self not in self._timeline.readers:
            if gap := self._timeline.gap():  # Of an enclosing measurement.
                self._timeline.add(gap)
            self._timeline.readers.append(self)
            self._timeline.restart()

    def end_step(self) -> None:
        if self not in self._timeline.readers:
            return
        if gap := self._timeline.gap():
            self._timeline.add(gap)
        self.discard()
        self._steps += 1
        if self._steps <= 2:
            self._totals.clear()
            self._layers.clear()
            self._settings = _settings()
        self._totals.update(self.step)
        layers: dict[tuple[str, Phase], float] = defaultdict(float)
        for (phase, module, _, _), seconds in self.step.items():
            if module is not None and phase in ("forward", "backward"):
                layers[module, phase] += seconds
        for key, seconds in layers.items():
            self._layers[key].add(seconds)
        self.step.clear()

    def discard(self) -> None:
        if self in self._timeline.readers:
            self._timeline.readers.remove(self)

    def profile(self, memory: Mapping[str, int]) -> Profile | None:
        self.discard()
        if not any(self._totals.values()):
            return None
        steps = max(1, self._steps - 1)
        phases = dict.fromkeys(PHASES, 0.0)
        operators, lines, waits = (defaultdict[Any, float](float) for _ in range(3))
        for (phase, _, line, operator), total_s in self._totals.items():
            phases[phase] += total_s / steps
            operators[operator] += total_s / steps
            lines[line] += total_s / steps
            waits[line] += total_s / steps * (operator == _WAITING)
        for unnamed in (_PYTHON, _WAITING):
            operators.pop(unnamed, None)
        lines.pop(None, None)
        knows_waits = self._timeline.is_sampling
        tallies = {key: running.tally() for key, running in self._layers.items()}
        return Profile(
            steps=steps,
            phases_s=phases,
            operators_s=dict(Counter(operators).most_common(_KEPT)),
            lines=tuple(
                LineTime(
                    frames.place(*at), frames.source(*at), s, waits[at] if knows_waits else None
                )
                for at, s in Counter(lines).most_common(_KEPT)
            ),
            layers=tuple(
                Layer(
                    n, tallies.get((n, "forward")), tallies.get((n, "backward")), memory.get(n, 0)
                )
                for n in dict.fromkeys(name for name, _ in tallies)
            ),
            settings=self._settings,
        )


def _settings() -> dict[str, str]:
    found = {
        "anomaly detection": torch.is_anomaly_enabled(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "threads": torch.get_num_threads(),
        "default dtype": torch.get_default_dtype(),
        "cudnn.enabled": torch._C._get_cudnn_enabled(),
        "cudnn.benchmark": torch._C._get_cudnn_benchmark(),
        "cudnn.deterministic": torch._C._get_cudnn_deterministic(),
        "mkldnn.enabled": torch._C._get_mkldnn_enabled(),
        "flash attention": torch.backends.cuda.flash_sdp_enabled(),
        "profiler": torch._C._autograd._profiler_enabled(),
    }
    try:
        found["float32 matmul precision"] = torch.get_float32_matmul_precision()
    except RuntimeError:  # It was set for each back end apart.
        found["float32 matmul precision"] = "mixed"
    return {name: str(value) for name, value in found.items()}
