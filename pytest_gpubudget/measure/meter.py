"""All the measurements of one test, on one device."""

import gc
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from pytest_gpubudget.devices import reference
from pytest_gpubudget.devices.backend import Backend, maker_of
from pytest_gpubudget.devices.predicted import PredictedBackend
from pytest_gpubudget.devices.tracked import TrackedBackend
from pytest_gpubudget.measure.children import Children
from pytest_gpubudget.measure.collectives import Collectives
from pytest_gpubudget.measure.host import HostMemory
from pytest_gpubudget.measure.inspection import Outside
from pytest_gpubudget.measure.recording import Recording
from pytest_gpubudget.measure.turns import Turns
from pytest_gpubudget.model.measurement import Manner, Measurement
from pytest_gpubudget.model.settings import Settings
from pytest_gpubudget.predict.device import bypass
from pytest_gpubudget.system import clock, heap, roles
from pytest_gpubudget.tracking import compiled
from pytest_gpubudget.tracking.internals import load_compiler
from pytest_gpubudget.tracking.reach import FixtureTensors
from pytest_gpubudget.tracking.steps.optimizers import after_each_pass, around_each_step
from pytest_gpubudget.tracking.steps.updates import Loops

DEFAULT_NAME = "default"
_TRACKED = (
    *("composition", "series", "leak", "profile", "parameters"),
    *("sections", "snapshots", "distributed", "gpu_time"),
)


class Meter:
    """Takes measurements while it is `active`.

    Without `tracks`, as in a fresh run, it only times. Memory figures in `known` replace its own.
    `manners` says by name how to time a measurement, to match its baseline.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        settings: Settings | None = None,
        holdings: Callable[[], Sequence[FixtureTensors]] = list,
        exact_host: bool = False,
        tracks: bool = True,
        with_reference: bool = False,
        known: Mapping[str, Measurement] | None = None,
        turns: Turns | None = None,
        progress: Callable[[str], None] | None = None,
        manners: Mapping[str, Manner] | None = None,
        collectives: Collectives | None = None,
    ) -> None:
        self.backend = backend
        self.settings = settings or Settings()
        self.measurements: list[Measurement] = []
        #: What was allocated when the measuring ended. An exception's frames still hold theirs.
        self.final_bytes: int | None = None
        self._holdings = holdings
        self._exact_host = exact_host
        self.tracks = tracks
        self.with_reference = with_reference
        self.known = known or {}
        self.turns = turns
        self._progress = progress
        self._manners = manners or {}
        self._is_former = any(manner.is_former for manner in self._manners.values())
        self.is_rank = roles.root_pid() is not None
        self._collectives = Collectives(backend.device) if self.is_rank and tracks else collectives
        if self._collectives is not None and isinstance(backend, TrackedBackend):
            backend.before_allocating = self._collectives.settle
            self._collectives.stands_in_for_nccl = isinstance(backend, PredictedBackend)
        self._host: HostMemory | None = None
        self._children: Children | None = None
        self._graphs_before = 0
        self.outside = Outside(backend)
        self._is_active = False
        #: Those that are open, outermost first.
        self.recordings: list[Recording] = []
        self._body: Recording | None = None
        self._loops: Loops | None = None

    @contextmanager
    def active(self, extra: Callable[[], Sequence[FixtureTensors]] = list) -> Iterator[None]:
        """Counts what the fixtures and `extra` hold, and all that is allocated from here on."""
        if self._is_active:
            yield
            return
        load_compiler()
        self._graphs_before = compiled.graphs()
        if self.with_reference:  # Its buffers are not the test's host memory.
            reference.time_reference()
        with ExitStack() as stack:
            if self.tracks:
                _forget_last_exception()
                if self._exact_host:
                    gc.collect()
                heap.reset()
                self._children = Children(self.backend)
                self._host = HostMemory(self._exact_host, self._children.look)
                stack.enter_context(self._children.watching())
                stack.enter_context(self._host.sampling())
                stack.enter_context(self.backend.tracking([*self._holdings(), *extra()]))
                stack.enter_context(around_each_step(self._count_parameters, lambda _: None))
            if self._collectives is not None:
                stack.enter_context(self._collectives.watching())
            if not self._exact_host:
                stack.enter_context(heap.retaining(self._is_former and not self.tracks))
            if not self.tracks and not self._is_former:
                stack.enter_context(bypass.for_optimizers())
            self._is_active = True
            try:
                yield
            finally:
                self.final_bytes = self.backend.live_bytes() if self._host else None
                self._is_active = False
                # A loop that was left early may not have been closed yet.
                for recording in self.recordings[::-1]:
                    self.finish(recording)
                self._host = None

    @contextmanager
    def whole_test(self) -> Iterator[None]:
        """Measures the block, with each pass of its loop as a step, unless it measures itself."""
        with self.active(), after_each_pass(self._end_body_step) as self._loops:
            self._body = None if self.measurements else self.begin(DEFAULT_NAME)
            if self._body is not None:
                self.begin_step(self._body)
                self._body.take_as_a_body()
            else:
                self._loops.stop()
            try:
                yield
            except BaseException:
                with suppress(RuntimeError):  # The card is lost, and the test's error says more.
                    self._end_body()
                raise
            if self.tracks and not self.recordings:
                self.outside.read(self.measurements)
            self._end_body()

    def _end_body(self) -> None:
        body, self._body = self._body, None
        if body is not None:
            if not body.count:
                body.end_step()
            body.settle()
            body.close_window(has_ended=True)
            self.finish(body)

    def _count_parameters(self, optimizer: Optimizer) -> None:
        for recording in self.recordings:
            if id(optimizer) not in recording.parameters:
                weights = (w for group in optimizer.param_groups for w in group["params"])
                recording.parameters[id(optimizer)] = sum(w.numel() for w in weights)

    def _end_body_step(self) -> None:
        if self._body is not None:
            self.end_step(self._body)
            self.begin_step(self._body)

    def drop_body(self) -> None:
        """The test measures itself, so its body as a whole is not a measurement."""
        if self._body is not None and self._loops is not None:
            self._loops.stop()  # Watching them takes time.
            self.recordings.remove(self._body)
            self._body.discard()
            self._body = None

    def for_a_rank(self, name: str) -> dict[str, Any]:
        """The arguments of a meter like this one. What it calls the default is `name` here."""

        def renamed(by_name: Mapping[str, Any]) -> dict[str, Any]:
            return {**by_name, **({DEFAULT_NAME: by_name[name]} if name in by_name else {})}

        return {
            "settings": self.settings,
            "exact_host": self._exact_host,
            "tracks": self.tracks,
            "with_reference": self.with_reference,
            "known": renamed(self.known),
            "manners": renamed(self._manners),
        }

    def on_a_fake_rank(
        self, name: str, collectives: Collectives, holdings: Callable[[], Sequence[FixtureTensors]]
    ) -> "Meter":
        """A meter like this one, with a device of its own, for a rank in this process."""
        return Meter(
            maker_of(self.backend)(self.backend.device),
            holdings=holdings,
            progress=self._progress,
            collectives=collectives,
            **self.for_a_rank(name),
        )

    def adopt(self, measurement: Measurement) -> Measurement:
        """Adds a measurement that has ended."""
        if known := self.known.get(measurement.name):
            measurement = replace(measurement, memory=known.memory, host=known.host)
            if not self.tracks:  # The test may read any of these.
                measurement = replace(measurement, **{f: getattr(known, f) for f in _TRACKED})
        self.measurements.append(measurement)
        return measurement

    def begin(self, name: str) -> Recording:
        self.drop_body()
        if self._host is not None:
            for recording in self.recordings:
                recording.read_peaks()
            if not self.recordings:
                self.outside.read(self.measurements)
            self.backend.reset_peaks()
            self._host.reset_peak()
        self.recordings.append(
            Recording(
                name,
                self.backend,
                self._host,
                self.with_reference,
                self.settings,
                self._collectives,
                self._manners.get(name, Manner()),
            )
        )
        if not self.tracks:
            self.recordings[-1].narrow()
        return self.recordings[-1]

    def begin_step(self, recording: Recording) -> None:
        if self.turns is not None and self.turns.is_over(
            self.known.get(recording.name), recording.count - recording.warmup
        ):
            recording.settle()
            self.turns.wait()
        recording.begin_step()

    @property
    def is_active(self) -> bool:
        return self._is_active

    @property
    def has_compiled(self) -> bool:
        return compiled.graphs() > self._graphs_before

    @property
    def is_measuring(self) -> bool:
        """Whether a measuring call is under way."""
        return any(recording is not self._body for recording in self.recordings)

    @property
    def _can_fail_on_time(self) -> bool:
        """By these runs alone: not a first look, nor one of a pair, whose sides share the card."""
        if self.tracks:
            return self.settings.step_s is not None and not self.settings.rerun
        return self.turns is None

    def edge_of_a_section(self) -> float:
        """The time, once the device has caught up. A fresh run is for the step's time alone."""
        asked = clock.now()
        if self.tracks or any(manner.step_by_step for manner in self._manners.values()):
            self.backend.synchronize()
        now = clock.now()
        for recording in self.recordings:
            recording.sections_waited_s += now - asked
        return now

    def end_step(self, recording: Recording) -> None:
        if recording in self.recordings:
            recording.end_step()
            if self._progress is not None:
                self._progress(f"measuring {recording.name}: step {recording.count}")

    def finish(self, recording: Recording) -> Measurement:
        if recording in self.recordings:
            self.recordings.remove(recording)
            is_paired = self.turns is not None or (self.is_rank and not self.tracks)
            measurement = recording.finish(is_paired, may_wait=self._can_fail_on_time)
            if (run := measurement.run) and self.tracks and not self.with_reference:
                run = replace(run, reference_s={"python": reference.time_python()})
                measurement = replace(measurement, run=run)
            if self._children is not None and (elsewhere := self._children.uncounted()):
                memory = replace(measurement.memory, elsewhere=elsewhere)
                measurement = replace(measurement, memory=memory)
            if self.settings.fake:  # Nothing was computed.
                measurement = replace(measurement, run=None, times_s=(), losses=())
            self.adopt(measurement)
        return next(m for m in reversed(self.measurements) if m.name == recording.name)

    @contextmanager
    def untracked(self, recording: Recording) -> Iterator[None]:
        recording.settle()
        recording.close_window()
        # An enclosing measurement still needs the tracking.
        if self._host is None or len(self.recordings) > 1:
            yield
            return
        self._host.paused = True
        try:
            with (
                self.backend.pause(),
                heap.retaining() if self._exact_host else nullcontext(),
                nullcontext() if self._is_former else bypass.for_optimizers(),
            ):
                yield
        finally:
            self._host.paused = False


def _forget_last_exception() -> None:
    """An earlier test's traceback holds its tensors, and pytest would free them during this one."""
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
