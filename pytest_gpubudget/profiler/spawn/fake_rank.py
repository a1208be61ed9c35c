"""`profiler.spawn` under `fake=True`: rank 0 runs in the test's process, and stands for all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from pytest_gpubudget.measure.collectives import UntimedCollectives
from pytest_gpubudget.measure.meter import Meter
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.predict.device import fake_world
from pytest_gpubudget.profiler.spawn import shipping
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking.modes import modes_set_aside
from pytest_gpubudget.tracking.reach import FixtureTensors, reachable

if TYPE_CHECKING:
    from pytest_gpubudget.profiler.profiler import Profiler

__tracebackhide__ = True


def run(
    function: Callable[..., object],
    args: Sequence[object],
    profiler: Profiler,
    tests_meter: Meter | None,
    name: str,
    size: int,
    repeats: Mapping[str, Any],
) -> tuple[Sequence[Measurement], object]:
    """The rank's measurements, and what its function returned. Its exceptions are the test's."""
    collectives, held = UntimedCollectives(size), list[object]()
    meter = tests_meter and tests_meter.on_a_fake_rank(
        name, collectives, lambda: [FixtureTensors("the function", reachable(held), [])]
    )
    with ExitStack() as stack:
        if tests_meter is not None:
            stack.enter_context(_paused(tests_meter))
        # A rank shards and trains models of its own, and leaves the test's as they were.
        if reachable([function, args], through_globals=True):
            function, args = shipping.copied(function, args, keeping=[profiler])
        held += [function, args]
        stack.enter_context(fake_world.as_rank_0(size, collectives.see))
        # The function may have the test's profiler in its closure.
        stack.enter_context(patched(profiler, "__dict__", vars(profiler._with_meter(meter))))
        offered = {"profiler": profiler, "device": profiler.device, "rank": 0, "world_size": size}
        returned = profiler._run_as_a_rank(shipping.bound(function, args, offered), repeats)
    return meter.measurements if meter else (), returned


@contextmanager
def _paused(meter: Meter) -> Iterator[None]:
    """Neither the test's meter nor a dispatch mode of its own would see another process."""
    tracker = meter.backend.tracker if meter.is_active else None
    with ExitStack() as stack:
        if tracker is not None:
            stack.enter_context(modes_set_aside(until=lambda: tracker.is_innermost))
            stack.enter_context(meter.backend.pause())
        yield
