"""`profiler.spawn`, from its arguments to the merged measurements."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from pytest_gpubudget.devices.backend import maker_of
from pytest_gpubudget.devices.cuda.backend import cards_from
from pytest_gpubudget.measure import merging
from pytest_gpubudget.measure.meter import Meter
from pytest_gpubudget.model.errors import GpuBudgetError, SettingError
from pytest_gpubudget.model.measurement import Measurement
from pytest_gpubudget.predict.device import presence
from pytest_gpubudget.predict.fake import NoData
from pytest_gpubudget.profiler.arguments import check_count, is_number
from pytest_gpubudget.system import roles

if TYPE_CHECKING:
    from pytest_gpubudget.profiler.profiler import Profiler

__tracebackhide__ = True


class Spawned(NamedTuple):
    measurements: list[Measurement]
    returned: list[object]
    #: The figure that a rank read, in a run that measures nothing.
    unmeasured: str | None = None


@dataclass
class Spawner:
    timeout_s: float | None = None
    #: Waits until that many cards are this test's.
    hold_cards: Callable[[int], None] = lambda count: None
    #: It is that of a rank which runs in the test's own process.
    is_on_a_rank: bool = False
    #: What ran on one rank, by function and name, for the scaling of the same on more.
    _alone: dict[tuple[int, str], tuple[object, Measurement]] = field(default_factory=dict)

    def check(
        self, function: Any, args: Sequence[Any], size: int, timeout: Any, meter: Meter | None
    ) -> None:
        from pytest_gpubudget.profiler.spawn import shipping

        if not callable(function):
            raise SettingError(f"spawn needs a function, got a {type(function).__name__}")
        check_count("world_size", 0 if size is None else size, least=1)
        if timeout is not None and not (is_number(timeout) and 0 < timeout < math.inf):
            raise SettingError(f"timeout: expected seconds above zero, got {timeout!r}")
        shipping.bound(function, args, dict.fromkeys(shipping.OFFERED))
        for cause, applies in (
            (
                "in a torch that was built without torch.distributed",
                not torch.distributed.is_available(),
            ),
            (
                "in a process that is a rank itself",
                self.is_on_a_rank or roles.root_pid() is not None,
            ),
            ("inside another measurement", meter is not None and meter.is_measuring),
        ):
            if applies:
                raise GpuBudgetError(f"spawn cannot run {cause}")

    def run(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        profiler: Profiler,
        meter: Meter | None,
        name: str,
        size: int,
        repeats: Mapping[str, Any],
        backend: str | None,
        timeout_s: float | None,
    ) -> Spawned:
        from pytest_gpubudget.profiler.spawn import fake_rank, shipping
        from pytest_gpubudget.profiler.spawn.job import Job, run

        if meter is not None:
            meter.drop_body()
        if NoData.current is not None:
            found, returned = fake_rank.run(function, args, profiler, meter, name, size, repeats)
            metric = meter.settings.metric if meter else "allocated"
            merged = [merging.standing_for_all(each, size, metric) for each in found]
            return Spawned(_with_items(merged, repeats["items"], size), [returned])
        on_gpus = profiler.device.type == "cuda" and not presence.is_shown()
        devices = list(map(str, cards_from(profiler.device, size))) if on_gpus else ["cpu"] * size
        if presence.is_shown() and "nccl" in str(backend).lower():
            backend = "gloo"
        if meter is not None:
            self.hold_cards(size)
        job = Job(
            shipping.pack(function, args, {"profiler": profiler, "device": profiler.device}),
            devices,
            # NCCL refuses two ranks on one card.
            backend or ("nccl" if on_gpus and len(set(devices)) == size else "gloo"),
            timeout_s or self.timeout_s or roles.DEFAULT_TIMEOUT_S,
            repeats,
            new_backend=maker_of(meter.backend) if meter else None,
            meter=meter.for_a_rank(name) if meter else {},
            redirected_to=presence.shown_card(),
        )
        endings = run(job)
        parts = [merging.Part(n, devices[n], each.measurements) for n, each in enumerate(endings)]
        merged = merging.merge(parts, meter.settings.metric) if meter else []
        merged = _with_items(merged, repeats["items"], size)
        return Spawned(
            [self._scaled(function, measurement, size) for measurement in merged],
            [_loaded(ending.returned) for ending in endings],
            endings[0].unmeasured,
        )

    def _scaled(self, function: object, measurement: Measurement, size: int) -> Measurement:
        key = id(function), measurement.name
        if size == 1:
            self._alone[key] = function, measurement  # Kept, so that its id stays taken.
        elif key in self._alone:
            return merging.with_scaling(measurement, self._alone[key][1])
        return measurement


def _with_items(merged: list[Measurement], items: float | None, size: int) -> list[Measurement]:
    return [replace(m, items=m.items or items * size) for m in merged] if items else merged


def _loaded(returned: bytes | None) -> object:
    with suppress(Exception):
        return returned and pickle.loads(returned)
    return None
