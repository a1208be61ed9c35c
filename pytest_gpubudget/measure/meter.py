"""All the measurements of one test, on one device."""

from __future__ import annotations

import gc
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

from pytest_gpubudget.measure import heap
from pytest_gpubudget.measure.backend import Backend
from pytest_gpubudget.measure.host import HostMemory
from pytest_gpubudget.measure.optimizers import after_each_step
from pytest_gpubudget.measure.recording import Recording
from pytest_gpubudget.measure.tensors import Holding
from pytest_gpubudget.measure.timing import MIN_STEPS, is_enough
from pytest_gpubudget.model import Measurement

DEFAULT_NAME = "default"
DEFAULT_WARMUP = 3
#: Calls of a repeated step that are tracked for memory.
WINDOW = 20


class Meter:
    """Takes measurements while it is `active`.

    With `known`, as in a fresh run, it only times, and takes the memory figures from there.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        holdings: Callable[[], Sequence[Holding]] = list,
        exact_host: bool = False,
        known: Mapping[str, Measurement] | None = None,
        progress: Callable[[str], None] | None = None,
    ) -> None:
        self.backend = backend
        self.measurements: list[Measurement] = []
        #: What was allocated when an exception ended the measuring.
        self.bytes_at_error: int | None = None
        self._holdings = holdings
        self._exact_host = exact_host
        self._known = known
        self._progress = progress
        self._host: HostMemory | None = None
        self._is_active = False
        self._open: list[Recording] = []
        self._body: Recording | None = None

    @contextmanager
    def active(self, extra: Callable[[], Sequence[Holding]] = list) -> Iterator[None]:
        """Counts what the fixtures and `extra` hold, and all that is allocated from here on."""
        if self._is_active:
            yield
            return
        load_lazy_modules()
        with ExitStack() as stack:
            if self._known is None:
                _forget_last_exception()
                if self._exact_host:
                    gc.collect()
                heap.reset()
                self._host = HostMemory(self._exact_host)
                stack.enter_context(self._host.sampling())
                stack.enter_context(self.backend.tracking([*self._holdings(), *extra()]))
            else:
                stack.enter_context(heap.retaining())
            self._is_active = True
            try:
                yield
            except Exception:
                self.bytes_at_error = self.backend.live_bytes() if self._host else None
                raise
            finally:
                self._is_active = False
                # A loop that was left early may not have been closed yet.
                for recording in self._open[::-1]:
                    self.finish(recording)
                self._host = None

    @contextmanager
    def whole_test(self) -> Iterator[None]:
        """Measures the block, with each `optimizer.step()` as a step, unless it measures itself."""
        with self.active(), after_each_step(self._end_body_step):
            self._body = None if self.measurements else self.begin(DEFAULT_NAME)
            if self._body is not None:
                self._body.begin_step()
            try:
                yield
            finally:
                if (body := self._body) is not None:
                    if not body.times_s:
                        body.end_step()
                    self.finish(body)
                    self._body = None

    def _end_body_step(self) -> None:
        if self._body is not None:
            self.end_step(self._body)
            self._body.begin_step()

    def begin(self, name: str) -> Recording:
        if self._body is not None:
            self._open.remove(self._body)
            self._body = None
        if self._host is not None:
            for recording in self._open:
                recording.read_peaks()
            self.backend.reset_peaks()
            self._host.reset_peak()
        self._open.append(Recording(name, self.backend, self._host))
        return self._open[-1]

    def end_step(self, recording: Recording) -> None:
        if recording in self._open:
            recording.end_step()
            if self._progress is not None:
                self._progress(f"measuring {recording.name}: step {len(recording.times_s)}")

    def finish(self, recording: Recording) -> Measurement:
        if recording in self._open:
            self._open.remove(recording)
            measurement = recording.finish()
            if self._known is not None and (known := self._known.get(recording.name)):
                measurement = replace(measurement, memory=known.memory, host=known.host)
            self.measurements.append(measurement)
        return next(m for m in reversed(self.measurements) if m.name == recording.name)

    def repeat(
        self,
        recording: Recording,
        call: Callable[[], object],
        steps: int | None,
        warmup: int | None,
    ) -> None:
        """Tracks memory over a window of calls, then times further calls with tracking off."""
        times_s = recording.times_s

        def take_step() -> None:
            recording.begin_step()
            returned = call()
            self.end_step(recording)
            if (loss := as_loss(returned)) is not None:
                recording.losses.append(loss)

        if steps is None:
            recording.warmup = max(WINDOW, warmup or 0)
        else:
            recording.warmup = DEFAULT_WARMUP if warmup is None else warmup
        while len(times_s) < recording.warmup:
            take_step()
        recording.start_timing()

        if steps is None:
            with self._untracked(recording):
                take_step()  # Pays for what tracking put off, such as torch.compile.
                recording.warmup += 1
                recording.start_timing()
                while not is_enough(recording.timed_s):
                    take_step()
            return

        total = recording.warmup + steps
        while len(times_s) < total and (
            self._known is not None
            or not self.backend.slows_steps
            or len(times_s) < WINDOW
            or recording.is_rising
            or total - len(times_s) < MIN_STEPS
        ):
            take_step()
        if len(times_s) < total:
            with self._untracked(recording):
                recording.start_timing()
                while len(times_s) < total:
                    take_step()

    @contextmanager
    def _untracked(self, recording: Recording) -> Iterator[None]:
        recording.close_window()
        # An enclosing measurement still needs the tracking.
        if self._host is None or len(self._open) > 1:
            yield
            return
        self._host.paused = True
        try:
            with self.backend.pause(), heap.retaining():
                yield
        finally:
            self._host.paused = False


def as_loss(returned: object) -> float | None:
    """A step's return value as a number, if it is a scalar."""
    if isinstance(returned, torch.Tensor):
        if returned.numel() != 1 or returned.is_meta or returned.is_complex():
            return None
        return float(returned.item())
    is_number = isinstance(returned, numbers.Real) and not isinstance(returned, bool)
    return float(returned) if is_number else None  # type: ignore[arg-type]


def load_lazy_modules() -> None:
    """Imports what the first optimizer of a process would, so that no one test pays for it."""
    import torch._dynamo  # noqa: F401


def _forget_last_exception() -> None:
    """An earlier test's traceback holds its tensors, and pytest would free them during this one."""
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
