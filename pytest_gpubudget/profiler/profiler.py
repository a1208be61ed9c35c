"""The object behind the `profiler` fixture. It works in a plain script too."""

import copy
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

import torch

from pytest_gpubudget.devices.backend import backend_for, resolve_device
from pytest_gpubudget.measure.losses import as_loss
from pytest_gpubudget.measure.meter import DEFAULT_NAME, Meter
from pytest_gpubudget.measure.recording import Recording
from pytest_gpubudget.model import cards
from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.model.comparison import Comparison
from pytest_gpubudget.model.errors import GpuBudgetError, SettingError
from pytest_gpubudget.model.settings import parse_keywords
from pytest_gpubudget.predict.device import stand_ins
from pytest_gpubudget.profiler import comparing
from pytest_gpubudget.profiler.arguments import check_count, check_name, check_step, is_number
from pytest_gpubudget.profiler.comparing import Builder
from pytest_gpubudget.profiler.repeating import DEFAULT_WARMUP, RANK_STEPS, Repeater
from pytest_gpubudget.profiler.result import Result
from pytest_gpubudget.profiler.search import Search
from pytest_gpubudget.profiler.spawn.spawner import Spawner
from pytest_gpubudget.tracking.reach import FixtureTensors, reachable

T = TypeVar("T")


class Profiler:
    """Runs training under measurement.

    With `unmeasured`, it only runs the code, and calls that with the name of any figure that is
    read. The plugin passes `meter`, to share it with the test's marker. In a script without a
    GPU, `gpu` is the card to predict for, which stands in for a GPU while the profiler exists.
    """

    def __init__(
        self,
        device: torch.device | str = "auto",
        *,
        meter: Meter | None = None,
        unmeasured: Callable[[str], NoReturn] | None = None,
        gpu: str | Card | None = None,
        spawner: Spawner | None = None,
    ) -> None:
        actual = device if isinstance(device, torch.device) else resolve_device(device)
        card = cards.find(gpu) if isinstance(gpu, str) else gpu
        if card is not None and actual.type == "cpu":
            stack = ExitStack()
            stack.enter_context(stand_ins.standing_in(card))
            weakref.finalize(self, stack.close)
        self.device = stand_ins.as_shown(actual)
        #: Stored with the results: data size, notes.
        self.extra_info: dict[str, Any] = {}
        #: Every measurement so far, by name.
        self.results: dict[str, Result] = {}
        self._unmeasured = unmeasured
        self._meter = None if unmeasured else meter or Meter(backend_for(actual, card))
        self._is_repeating = False
        #: Every comparison so far.
        self.comparisons: list[Comparison] = []
        self._sections: list[str] = []
        self._spawner = spawner or Spawner()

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
        check_step(step)
        check_count("steps", steps, least=1)
        check_count("warmup", warmup, least=0)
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
                    if steps is None and not self._meter.is_rank:
                        repeater.until_stable(warmup or 0)
                    else:
                        warmup = DEFAULT_WARMUP if warmup is None else warmup
                        repeater.exactly(steps or RANK_STEPS, warmup)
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

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Times a named part of a step. Inside another, it is called `outer/inner`."""
        __tracebackhide__ = True
        check_name(name)
        if self._meter is None:
            yield
            return
        self._sections.append(name)
        began = self._meter.edge_of_a_section()
        try:
            yield
            ended = self._meter.edge_of_a_section()
        finally:
            self._sections.pop()
        self._add_section(name, ended - began, began)

    def record(self, name: str, seconds: float) -> None:
        """Adds a duration that you have timed yourself to the section of this name."""
        __tracebackhide__ = True
        check_name(name)
        if not (is_number(seconds) and 0 <= seconds < math.inf):
            raise SettingError(f"seconds: expected a number that is not negative, got {seconds!r}")
        self._add_section(name, float(seconds))

    def _add_section(self, name: str, seconds: float, began: float | None = None) -> None:
        for recording in self._meter.recordings if self._meter else ():
            recording.add_section("/".join([*self._sections, name]), seconds, began)

    def snapshot(self, name: str) -> None:
        """Notes the memory that is in use now. Of one name, the last in a tracked step is kept."""
        __tracebackhide__ = True
        check_name(name)
        for recording in self._meter.recordings if self._meter else ():
            recording.take_snapshot(name)

    def compare(
        self, builders: Mapping[str, Builder], baseline: str | None = None, *, steps: int = 50
    ) -> Comparison:
        """Measures variants, each a function that builds and returns a step.

        Each is built twice: alone, for its memory, and then beside the others, to be timed in
        turns for `steps` steps. `baseline` is the first unless given.
        """
        __tracebackhide__ = True
        if not (
            isinstance(builders, Mapping) and builders and all(map(callable, builders.values()))
        ):
            raise SettingError("compare needs a dict of names and functions that build a step")
        for name in builders:
            check_name(name)
        baseline = next(iter(builders)) if baseline is None else baseline
        if baseline not in builders:
            raise SettingError(f"baseline: {baseline!r} is not one of {', '.join(builders)}")
        check_count("steps", steps, least=2)
        if (meter := self._meter) is None:
            for name, build in builders.items():
                comparing.built(name, build)()
            return Comparison(baseline, unmeasured=self._unmeasured)
        if meter.is_measuring or meter.settings.fake:
            cause = "inside another measurement" if meter.is_measuring else "with fake=True"
            raise GpuBudgetError(f"compare cannot run {cause}")
        _refuse_on_ranks(meter, "compare")
        with meter.active(lambda: [FixtureTensors("the variants", reachable([builders]), [])]):
            peaks = {}
            for name, build in builders.items():
                result = self._new_result(name, None)
                result._measurement = comparing.memory_of(meter, result.name, build)
                peaks[name] = result._measurement.memory.peak_allocated_bytes
            times_s, turn = comparing.times_of(meter, builders, steps)
        variants = comparing.variants(times_s, peaks, baseline, turn)
        self.comparisons.append(Comparison(baseline, variants))
        return self.comparisons[-1]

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
        check_count("limit", limit, least=1)
        own_budget = parse_keywords({"mb": mb})["budget_bytes"]
        if (meter := self._meter) is not None and meter.is_measuring:
            raise GpuBudgetError("largest_batch cannot run inside another measurement")
        result = self._new_result(name or "largest_batch", None)
        if meter is None:
            return result.largest_batch or 0  # Reading it says that nothing is measured.
        _refuse_on_ranks(meter, "largest_batch")
        with meter.active(lambda: [FixtureTensors("build_step", reachable([build_step]), [])]):
            budget, metric = own_budget or meter.settings.budget_bytes, meter.settings.metric
            search = Search(meter, result.name, build_step, budget, metric)
            result._measurement = search.run(limit)
        return result.largest_batch or 0

    def spawn(
        self,
        fn: Callable[..., object],
        *args: object,
        world_size: int = 2,
        name: str | None = None,
        steps: int | None = None,
        warmup: int | None = None,
        items: float | None = None,
        backend: str | None = None,
        timeout: float | None = None,
    ) -> Result:
        """Runs `fn` on that many ranks, in a process group, and measures each.

        `fn` may take `rank`, `world_size`, `device` and `profiler`, and then `args`. It is measured
        as a test is, and a step that it returns is repeated as by `profiler(step)`. `items` is
        samples a step on one rank. After `timeout` seconds the ranks count as hung.

        With `fake=True` no process is started: rank 0 runs here, and stands for all.
        """
        __tracebackhide__ = True
        check_count("steps", steps, least=1)
        check_count("warmup", warmup, least=0)
        self._spawner.check(fn, args, world_size, timeout, self._meter)
        result = self._new_result(name, items)
        repeats = {"steps": steps, "warmup": warmup, "items": items}
        spawned = self._spawner.run(
            fn, args, self, self._meter, result.name, world_size, repeats, backend, timeout
        )
        if spawned.unmeasured is not None and self._unmeasured is not None:
            self._unmeasured(spawned.unmeasured)
        result.returned = spawned.returned
        if self._meter is None:
            return result
        for found in spawned.measurements:
            own = result if found.name == DEFAULT_NAME else self._new_result(found.name, None)
            own._measurement = self._meter.adopt(replace(found, name=own.name))
            result._measurement = result._measurement or own._measurement
        return result

    def _with_meter(self, meter: Meter | None) -> "Profiler":
        """One like this, for a rank in this process, that has measured nothing yet."""
        twin = copy.copy(self)
        twin._meter, twin._spawner = meter, Spawner(is_on_a_rank=True)
        twin.results, twin.extra_info, twin.comparisons, twin._sections = {}, {}, [], []
        return twin

    def _run_as_a_rank(self, call: Callable[[], Any], repeats: Mapping[str, Any]) -> object:
        """Measures `call` as a test is, and repeats a step that it returns."""
        __tracebackhide__ = True
        with self._meter.whole_test() if self._meter else nullcontext():
            returned = call()
            if callable(returned) and not isinstance(returned, torch.nn.Module):
                returned = self(returned, **repeats) and None
        return returned

    @contextmanager
    def _recording(
        self, meter: Meter, result: Result, items: float | None, *used: object
    ) -> Iterator[Recording]:
        # Outside a test's body, nothing has been tracked yet: count what the call can reach.
        with meter.active(lambda: [FixtureTensors("the step", reachable(used), [])]):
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
        if name is not None:
            check_name(name)
        if items is not None and not (is_number(items) and 0 < items < math.inf):
            raise SettingError(f"items: expected a number above zero, got {items!r}")
        unique = stem = (name or DEFAULT_NAME).encode(errors="backslashreplace").decode()
        count = 1
        while unique in self.results:
            count += 1
            unique = f"{stem}#{count}"
        self.results[unique] = Result(unique, self._unmeasured)
        return self.results[unique]


def _refuse_on_ranks(meter: Meter, call: str) -> None:
    if meter.is_rank and torch.distributed.is_initialized():
        raise GpuBudgetError(f"{call} cannot run on several ranks, which would fall out of step")
