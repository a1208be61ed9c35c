"""Where the time of tracked steps goes: by phase, layer, operator and line."""

from __future__ import annotations

import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from pytest_gpubudget.model.details import PHASES, Category, Layer, LineTime, Phase, Profile
from pytest_gpubudget.stats.tallies import RunningTally
from pytest_gpubudget.system import clock
from pytest_gpubudget.system.processes import in_background
from pytest_gpubudget.tracking import frames, internals
from pytest_gpubudget.tracking.backlog import Backlog
from pytest_gpubudget.tracking.ledger import CallSite, Line
from pytest_gpubudget.tracking.operators import Operator
from pytest_gpubudget.tracking.origins import Origins
from pytest_gpubudget.tracking.steps import updates
from pytest_gpubudget.tracking.work import MAX_STEPS

#: The lines and operators that a profile keeps.
_KEPT = 30
#: The time before an operator of these phases is theirs, and not that of the phase before.
_OUTSIDE = ("data", "optimizer")
_SAMPLE_EVERY_S = 0.0005
#: A gap that is longer is more than the call of the next operator.
_PAUSE_S = 0.001
#: What goes on between operators.
_PYTHON, _WAITING = "(Python)", "(waiting)"

#: Phase, module, line and operator.
_Account = tuple[Phase, str | None, Line | None, str | None]
_Around = tuple[Line | None, Line | None]
#: Between two operators: its start, its seconds, those spent waiting, and where it was seen.
Gap = tuple[float, float, float, Sequence[CallSite]]
#: An operator after its gap, with its seconds, its site, what it made, and the running phase.
Timed = tuple[Gap, Operator, float, CallSite, Category, str]


class Timeline:
    """Splits time among operators. The gap before one goes to its line, unless it was sampled."""

    def __init__(self, origins: Origins, backlog: Backlog) -> None:
        #: Each gets the seconds of its current step.
        self.readers: list[StepTimes] = []
        self.is_sampling = False
        self._origins, self._backlog = origins, backlog
        self.add = backlog.queue(self._add_operators)
        self._thread = threading.get_ident()
        self._phase: Phase = "data"
        self._site = CallSite()
        self._seen: list[CallSite] = []
        self._since = self._cpu_since = 0.0

    def restart(self) -> None:
        self._phase = "data"
        self.resume()

    def resume(self) -> None:
        if self.is_sampling:
            self._cpu_since = clock.cpu_time()
            self._seen.clear()
        self._since = clock.now()

    def gap(self) -> Gap | None:
        """The time since the last operator; None in a thread whose time is no part of a step."""
        seconds = clock.now() - (since := self._since)
        if threading.get_ident() != self._thread:
            # On a GPU, backward has a thread of its own, for which the test's thread waits.
            return (since, seconds, 0.0, ()) if self._origins.phase() == "backward" else None
        if not self.is_sampling:
            return since, seconds, 0.0, ()
        busy_s = clock.cpu_time() - self._cpu_since
        return since, seconds, min(seconds, max(0.0, seconds - busy_s)), self._seen[:]

    def _add_operators(self, timed: list[Timed]) -> None:
        for gap, operator, seconds, site, category, running in timed:
            if gap[1] > _PAUSE_S:
                self._add_pause(gap, site.line, None if running == "backward" else site.line)
            before, self._site = self._phase, site
            if running != "forward":
                phase: Phase = "backward" if running == "backward" else "optimizer"
            elif category == "activations":
                phase = "forward"
            elif category == "inputs" and before != "forward":
                phase = "data"
            else:
                # Such as clipping; or an update by hand, with which its loop's step begins.
                is_an_update = before == "backward" or (before == "data" and updates.WATCHED)
                phase = "optimizer" if is_an_update else before
            if operator.syncs and running != "optimizer":
                phase = "synchronisation"
            else:
                self._phase = phase
            for reader in self.readers:
                reader.step[phase, site.module, site.line, operator.label] += seconds
                if before == phase == reader.phases[-1][0] and not self.is_sampling:  # As a rule.
                    reader.step[phase, site.module, site.line, _PYTHON] += gap[1]
                else:
                    self._add_gap(reader, gap, phase if phase in _OUTSIDE else before, phase)

    def close_gap(self) -> None:
        gap = self.gap()
        self._backlog.catch_up()
        if self.readers and gap:
            if gap[1] > _PAUSE_S:
                self._add_pause(gap, self._site.line, None)
            for reader in self.readers:
                self._add_gap(reader, gap, self._phase, self._phase)
            self.resume()

    def _add_pause(self, gap: Gap, charged: Line | None, following: Line | None) -> None:
        """An operator of backward has a line of the forward pass, which would mislead here."""
        preceding = None if self._phase == "backward" else self._site.line
        for reader in () if self.is_sampling else self.readers:
            reader.pauses[charged][preceding, following] += gap[1]

    def _add_gap(self, reader: StepTimes, gap: Gap, own: Phase, following: Phase) -> None:
        since, seconds, waiting_s, sites = gap
        if reader.phases[-1][0] != own:
            reader.phases.append((own, since))
        if own != following:
            reader.phases.append((following, since + seconds))
        share = 1 / (len(sites) or 1)
        for site in sites or (self._site,):
            reader.step[own, site.module, site.line, _PYTHON] += (seconds - waiting_s) * share
            if waiting_s:
                reader.step[own, site.module, site.line, _WAITING] += waiting_s * share

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Only in a run of its own: a frame that it looks at may keep tensors alive for longer."""

        def sample(done: threading.Event) -> None:
            while not done.wait(_SAMPLE_EVERY_S):
                if self.readers and len(self._seen) < 1000:
                    frame = sys._current_frames().get(self._thread)
                    self._seen.append(self._origins.site_of(frame))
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
        self.step: dict[_Account, float] = defaultdict(float)
        #: In the current step: when each phase began.
        self.phases: list[tuple[Phase, float]] = []
        #: By the line that they go to: long gaps, by the lines of the operators around them.
        self.pauses: dict[Line | None, dict[_Around, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        self._timeline = timeline
        self._steps = 0
        self._totals: Counter[_Account] = Counter()
        self._layers: dict[tuple[str, Phase], RunningTally] = defaultdict(RunningTally)
        self._settings: dict[str, str] = {}

    def begin_step(self) -> None:
        if self not in self._timeline.readers:
            self.phases = [("data", 0.0)] if self._steps < MAX_STEPS else []
        if self._steps < MAX_STEPS and self not in self._timeline.readers:
            self._timeline.close_gap()  # Of an enclosing measurement.
            self._timeline.readers.append(self)
            if self._steps == 1:
                self.pauses.clear()
            self._timeline.restart()

    def end_step(self) -> None:
        if self not in self._timeline.readers:
            return
        self._timeline.close_gap()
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
                    frames.place(*at),
                    frames.source(*at),
                    s,
                    waits[at] if knows_waits else None,
                    _between(self.pauses[at], s * steps),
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


def _between(pauses: dict[_Around, float], total_s: float) -> tuple[str | None, str | None] | None:
    for (before, after), seconds in pauses.items():
        if 2 * seconds > total_s and before != after:
            return before and frames.place(*before), after and frames.place(*after)
    return None


def _settings() -> dict[str, str]:
    found = {
        "anomaly detection": torch.is_anomaly_enabled(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "threads": torch.get_num_threads(),
        "default dtype": torch.get_default_dtype(),
        "cudnn.enabled": internals.get_cudnn_enabled(),
        "cudnn.benchmark": internals.get_cudnn_benchmark(),
        "cudnn.deterministic": internals.get_cudnn_deterministic(),
        "mkldnn.enabled": internals.get_mkldnn_enabled(),
        "flash attention": torch.backends.cuda.flash_sdp_enabled(),
        "profiler": internals.profiler_enabled(),
    }
    try:
        found["float32 matmul precision"] = torch.get_float32_matmul_precision()
    except RuntimeError:  # It was set for each back end apart.
        found["float32 matmul precision"] = "mixed"
    return {name: str(value) for name, value in found.items()}
