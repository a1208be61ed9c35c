"""In the script's process: measuring it as a test's body is measured, from its import of torch."""

import atexit
import os
import re
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import torch

from pytest_gpubudget.devices import environment
from pytest_gpubudget.devices.backend import backend_for, resolve_device
from pytest_gpubudget.devices.cuda.unusable import unusable_gpu
from pytest_gpubudget.measure import merging
from pytest_gpubudget.measure.collectives import UntimedCollectives
from pytest_gpubudget.measure.meter import DEFAULT_NAME, Meter
from pytest_gpubudget.measure.recording import Recording
from pytest_gpubudget.model.errors import CannotPredict, NeedsRealGpu
from pytest_gpubudget.predict import tuning
from pytest_gpubudget.predict.device import fake_world, stand_ins
from pytest_gpubudget.predict.fake import NoData
from pytest_gpubudget.predict.tracer import Tracer
from pytest_gpubudget.runs.out_of_memory import out_of_memory
from pytest_gpubudget.runs.script import ending, exchange
from pytest_gpubudget.runs.script.exchange import Outcome, Plan, Progress
from pytest_gpubudget.system import clock
from pytest_gpubudget.system.patching import added
from pytest_gpubudget.tracking import frames, internals
from pytest_gpubudget.tracking.steps.optimizers import after_each_pass

#: Short steps are not each written down.
_TELL_EVERY_S, _TOLD_AT_FIRST = 0.5, 20
_NEEDS_DATA = "--fake cannot pass that line: end the script earlier with --steps, or leave it out"
_NEEDS_A_LAUNCHER = "it expects torchrun: predict one of N ranks with --fake --ranks=N"
_A_LAUNCHERS_VARIABLE = re.compile(
    r"(KeyError: '|.*environment variable )((LOCAL_)?RANK|WORLD_SIZE)"
)


class Watcher:
    """Takes one measurement, in which each pass of the training loop is a step."""

    def __init__(self, folder: str) -> None:
        self._folder, self._pid = Path(folder), os.getpid()
        plan = exchange.read(self._folder, Plan)
        assert plan is not None
        self._plan = plan
        self._stack = ExitStack()
        self._measuring: tuple[Meter, Recording] | None = None
        self._steps, self._told_at = 0, 0.0
        self._has_reported = False

    def begin(self) -> None:
        settings = self._plan.settings
        exchange.write(self._folder, Progress())
        if threading.current_thread() is not threading.main_thread():
            self._refuse("it first imports torch in another thread than its main one")
        # Unlike is_available(), counting leaves the script its choice of a card.
        has_a_gpu = self._plan.may_use_a_gpu and torch.cuda.device_count() > 0
        if self._plan.may_use_a_gpu and not has_a_gpu and (cause := unusable_gpu()):
            self._refuse(f"{cause}\nTo predict instead, name a card with --gpu")
        ending.hide_own_frames()
        frames.AUTHORS[_script()] = "user"  # Even if it lies in an installed package.
        if has_a_gpu:  # The script may set CUDA's variables until it first uses the card.
            internals.lazy_call(lambda: self._measure_on(resolve_device("auto")))
        else:
            if settings.gpu is not None:
                self._stack.enter_context(stand_ins.standing_in(settings.gpu))
                self._follow_the_allocators_variables()
            if settings.fake:
                self._stack.enter_context(NoData().active())
            self._measure_on(torch.device("cpu"))
        self._stack.enter_context(after_each_pass(self._end_step))
        self._report_before_a_sudden_exit()
        atexit.register(self._at_exit)  # After its threads and its own handlers, before torch's.

    def _refuse(self, obstacle: str) -> NoReturn:
        exchange.write(self._folder, Outcome(obstacle=obstacle))
        ending.leave()

    def _measure_on(self, device: torch.device) -> None:
        if os.getpid() != self._pid:
            return
        settings, collectives = self._plan.settings, None
        if ranks := self._plan.ranks:
            collectives = UntimedCollectives(ranks)
            self._stack.enter_context(fake_world.as_rank_0(ranks, collectives.see))
        meter = Meter(backend_for(device, settings.gpu), settings=settings, collectives=collectives)
        self._stack.enter_context(meter.active())
        recording = meter.begin(DEFAULT_NAME)
        meter.begin_step(recording)
        self._measuring = meter, recording

    def _follow_the_allocators_variables(self) -> None:
        """A script may set them after importing torch, as long as it has no tensor on the card."""
        put = os.putenv

        def put_and_tune(name: bytes | str, value: bytes | str) -> None:
            put(name, value)
            key, tracer = os.fsdecode(name), Tracer.current
            if key.endswith("_ALLOC_CONF") and tracer is not None:
                tracer.settle()
                if not tracer.requests.mark.reserved:
                    tracer.tune(tuning.from_environment({**os.environ, key: os.fsdecode(value)}))

        self._stack.enter_context(added(os, "putenv", put_and_tune))

    def _report_before_a_sudden_exit(self) -> None:
        leave = os._exit

        def report_and_leave(status: int) -> NoReturn:
            try:
                self._at_exit()
            finally:
                leave(status)

        self._stack.enter_context(added(os, "_exit", report_and_leave))

    def _end_step(self) -> None:
        if os.getpid() != self._pid:
            return
        if self._has_reported:  # The script has caught its end, and trains on.
            ending.leave()
        self._steps += 1
        if self._measuring is not None:
            meter, recording = self._measuring
            meter.end_step(recording)
        if self._steps == self._plan.steps:
            self._report(was_stopped=True)
            ending.stop()
        if self._steps <= _TOLD_AT_FIRST or clock.now() - self._told_at >= _TELL_EVERY_S:
            self._tell_progress()
        if self._measuring is not None:
            meter.begin_step(recording)

    def _tell_progress(self) -> None:
        progress, self._told_at = Progress(self._steps), clock.now()
        if self._measuring is not None:
            backend = self._measuring[0].backend
            card = self._plan.settings.gpu if backend.device.type == "cpu" else None
            peak_bytes = backend.peaks().peak_allocated_bytes or None
            progress = Progress(self._steps, peak_bytes, card.name if card else None)
        with suppress(OSError):  # The command is gone, or the script has emptied the folder.
            exchange.write(self._folder, progress)

    def _at_exit(self) -> None:
        self._report(error=getattr(sys, "last_value", None))
        # The script may have left modes of its own on top, or lost the card.
        with suppress(Exception):
            if os.getpid() == self._pid:
                self._stack.close()

    def _report(self, was_stopped: bool = False, error: BaseException | None = None) -> None:
        if self._has_reported or os.getpid() != self._pid:
            return
        self._has_reported = True
        outcome = Outcome(steps=self._steps, was_stopped=was_stopped)
        if error is not None:
            outcome = replace(outcome, error=_first_line(error), obstacle=self._obstacle(error))
        if self._measuring is not None:
            try:
                outcome = self._with_figures(outcome, *self._measuring, error)
            except RuntimeError as lost:
                cause = str(lost).partition("\n")[0]
                outcome = replace(outcome, obstacle=f"the device could not be read ({cause})")
        self._folder.mkdir(exist_ok=True)
        exchange.write(self._folder, outcome)

    def _obstacle(self, error: BaseException) -> str | None:
        """Why the script has raised, where the cause is how it was run."""
        if isinstance(error, CannotPredict) and not isinstance(error, NeedsRealGpu):
            return _NEEDS_DATA
        if _A_LAUNCHERS_VARIABLE.match(_first_line(error)):
            return _NEEDS_A_LAUNCHER
        return stand_ins.explain(error) if Tracer.current is not None else None

    def _with_figures(
        self, outcome: Outcome, meter: Meter, recording: Recording, error: BaseException | None
    ) -> Outcome:
        settings, backend = self._plan.settings, meter.backend
        if not recording.count:
            meter.end_step(recording)
        measurement, ranks = meter.finish(recording), self._plan.ranks
        if ranks:
            measurement = merging.standing_for_all(measurement, ranks, settings.metric)
        described = environment.describe(backend.device, settings.gpu, ranks or 1)
        outcome = replace(
            outcome, measurement=measurement, environment=described | {"against": None}
        )
        if error is None:
            return outcome
        held = backend.live_bytes()
        check = out_of_memory(error, _script(), backend.device, held, settings.budget_bytes)
        return replace(outcome, out_of_memory=check)


def _first_line(error: BaseException) -> str:
    said = str(error).strip().partition("\n")[0]
    return type(error).__name__ + f": {said}" * bool(said)


def _script() -> str:
    return getattr(sys.modules["__main__"], "__file__", None) or ""
