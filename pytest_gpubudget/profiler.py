"""The object behind the `profiler` fixture. It works in a plain script too."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import torch

from pytest_gpubudget import cards
from pytest_gpubudget.cards import Card
from pytest_gpubudget.errors import GpuBudgetError, SettingError
from pytest_gpubudget.measure.backend import backend_for, resolve_device
from pytest_gpubudget.measure.meter import DEFAULT_NAME, Meter
from pytest_gpubudget.measure.recording import Recording
from pytest_gpubudget.measure.repeating import DEFAULT_WARMUP, Repeater, as_loss
from pytest_gpubudget.measure.search import Search
from pytest_gpubudget.measure.tensors import Holding, reachable
from pytest_gpubudget.predict.placement import NAMED, for_the_user
from pytest_gpubudget.result import Result
from pytest_gpubudget.settings import parse_keywords

T = TypeVar("T")


class Profiler:
    """Runs training under measurement.

    With `unmeasured`, it only runs the code, and calls that with the name of any figure that is
    read. The plugin passes `meter`, to share it with the test's marker. In a script without a
    GPU, `gpu` is the card to predict for.
    """

    def __init__(
        self,
        device: torch.device | str = "auto",
        *,
        meter: Meter | None = None,
        unmeasured: Callable[[str], NoReturn] | None = None,
        gpu: str | Card | None = None,
    ) -> None:
        actual = device if isinstance(device, torch.device) else resolve_device(device)
        self.device = for_the_user(NAMED if actual == NAMED else actual)
        #: Stored with the results: data size, notes.
        self.extra_info: dict[str, Any] = {}
        #: Every measurement so far, by name.
        self.results: dict[str, Result] = {}
        self._unmeasured = unmeasured
        card = cards.find(gpu) if isinstance(gpu, str) else gpu
        self._meter = None if unmeasured else meter or Meter(backend_for(actual, card))
        self._is_repeating = False

    def __call__(
        self,
        step: Callable[..., object],
        *args: object,
        name: str | None = None,
        steps: int | None = None,
        warmup: int | None = None,
        items: float | None = None,
    ) -> Result:
        """Warms up, repeats `step(*args)`, and records a scalar that it returns as the loss.

        With `steps` and `warmup`, their sum is the exact number of calls. Without `steps`, it
        samples until the median is stable or a time cap is met. `items` is samples a step.
        """
        __tracebackhide__ = True
        _check_step(step)
        _check_count("steps", steps, least=1)
        _check_count("warmup", warmup, least=0)
        result = self._new_result(name, items)
        self._is_repeating = True
        try:
            if self._meter is None:
                losses = [as_loss(step(*args)) for _ in range(steps or 1)]
                if steps is not None:  # One call is not the training that the test reasons about.
                    result._losses = [loss for loss in losses if loss is not None]
            else:
                with self._recording(self._meter, result, items, step, args) as recording:
                    repeater = Repeater(self._meter, recording, lambda: step(*args))
                    if steps is None:
                        repeater.until_stable(warmup or 0)
                    else:
                        repeater.exactly(steps, DEFAULT_WARMUP if warmup is None else warmup)
        finally:
            self._is_repeating = False
        return result

    def steps(
        self, loader: Iterable[T], name: str | None = None, *, items: float | None = None
    ) -> Iterator[T]:
        """Measures the loop over it. An iteration, with the fetch of its batch, is a step."""
        __tracebackhide__ = True
        result = self._new_result(name, items)
        return (
            iter(loader) if self._meter is None else self._loop(self._meter, loader, result, items)
        )

    def _loop(
        self, meter: Meter, loader: Iterable[T], result: Result, items: float | None
    ) -> Iterator[T]:
        with self._recording(meter, result, items, loader) as recording:
            meter.begin_step(recording)
            batches = iter(loader)
            while True:
                try:
                    yield next(batches)  # Not through a variable, which would keep it alive.
                except StopIteration:
                    return
                except GeneratorExit:
                    meter.end_step(recording)
                    raise
                meter.end_step(recording)
                meter.begin_step(recording)

    @contextmanager
    def measure(self, name: str | None = None, *, items: float | None = None) -> Iterator[Result]:
        """Measures the block once. The result has its figures when the block has ended."""
        result = self._new_result(name, items)
        if self._meter is None:
            yield result
            return
        with self._recording(self._meter, result, items) as recording:
            self._meter.begin_step(recording)
            yield result
            self._meter.end_step(recording)

    def largest_batch(
        self,
        build_step: Callable[[int], Callable[[], object]],
        *,
        mb: float | str | None = None,
        limit: int = 2**20,
        name: str | None = None,
    ) -> int:
        """The largest batch size, up to `limit`, that stays within the budget and fits the card.

        `build_step(size)` builds and returns a step. The budget is `mb`, or else the marker's.
        If not even one sample fits, the answer is 0.
        """
        __tracebackhide__ = True
        if not callable(build_step):
            kind = type(build_step).__name__
            raise SettingError(f"largest_batch needs a function of the batch size, got a {kind}")
        _check_count("limit", limit, least=1)
        own_budget = parse_keywords({"mb": mb})["budget_bytes"]
        if (meter := self._meter) is not None and meter.is_measuring:
            raise GpuBudgetError("largest_batch cannot run inside another measurement")
        result = self._new_result(name or "largest_batch", None)
        if meter is None:
            return result.largest_batch or 0  # Reading it says that nothing is measured.
        with meter.active(lambda: [Holding("build_step", reachable([build_step]), [])]):
            budget, metric = own_budget or meter.settings.budget_bytes, meter.settings.metric
            search = Search(meter, result.name, build_step, budget, metric)
            result._measurement = search.run(limit)
        return result.largest_batch or 0

    @contextmanager
    def _recording(
        self, meter: Meter, result: Result, items: float | None, *used: object
    ) -> Iterator[Recording]:
        # Outside a test's body, nothing has been tracked yet: count what the call can reach.
        with meter.active(lambda: [Holding("the step", reachable(used), [])]):
            recording = meter.begin(result.name)
            recording.items = items
            try:
                yield recording
            finally:
                result._measurement = meter.finish(recording)

    def _new_result(self, name: str | None, items: float | None) -> Result:
        __tracebackhide__ = True
        if self._is_repeating:
            raise GpuBudgetError("A measurement cannot begin inside the step of profiler(step)")
        if name is not None and not (isinstance(name, str) and name):
            raise SettingError(f"name: expected a string that is not empty, got {name!r}")
        if items is not None and not (
            isinstance(items, numbers.Real) and not isinstance(items, bool) and 0 < items < math.inf
        ):
            raise SettingError(f"items: expected a number above zero, got {items!r}")
        unique = stem = name or DEFAULT_NAME
        count = 1
        while unique in self.results:
            count += 1
            unique = f"{stem}#{count}"
        self.results[unique] = Result(unique, self._unmeasured)
        return self.results[unique]


def _check_step(step: object) -> None:
    __tracebackhide__ = True
    if not callable(step):
        raise SettingError(
            f"profiler(step) needs a function, got a {type(step).__name__}: pass step, not step()"
        )
    if (
        inspect.iscoroutinefunction(step)
        or inspect.isgeneratorfunction(step)
        or inspect.isasyncgenfunction(step)
    ):
        raise SettingError(
            "profiler(step) cannot run an async or generator function: use "
            "`for _ in profiler.steps(range(n))` or `with profiler.measure()` around it"
        )


def _check_count(name: str, value: Any, least: int) -> None:
    __tracebackhide__ = True
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is not None and not (is_whole and value >= least):
        raise SettingError(f"{name}: expected a whole number of at least {least}, got {value!r}")
