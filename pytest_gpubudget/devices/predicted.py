"""The peaks that a named card would show, from a run on the CPU."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from pytest_gpubudget.devices.tracked import TrackedBackend
from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.model.gpu_time import COMPILED
from pytest_gpubudget.model.measurement import LineCount, Memory, OnHost, Peaks, Prediction
from pytest_gpubudget.predict.composites import autocast
from pytest_gpubudget.predict.device import bypass
from pytest_gpubudget.predict.device.graphs.stand_ins import CAPTURE
from pytest_gpubudget.predict.device.intercepting import redirected_by
from pytest_gpubudget.predict.device.redirector import Redirector
from pytest_gpubudget.predict.device.residence import TAGS, memory_of
from pytest_gpubudget.predict.tracer import Tracer
from pytest_gpubudget.system import clock
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import compiled, frames, internals
from pytest_gpubudget.tracking.reach import FixtureTensors

#: Prediction over real peak, less one, on the published peaks whose operators are all derived.
#: benchmarks/prediction.py fails if one of them falls outside.
ERROR_RANGE = (-0.001, 0.001)
#: Goes up in each release that predicts another peak, or other counters, for any code.
RULES = 9
_UNMOVED = "a model that was never moved to the GPU is budgeted as if it were there"
_MIXED = "a host tensor met one on the GPU, and is counted there; a real GPU may refuse that"


class PredictedBackend(TrackedBackend[Tracer]):
    """Peaks from the allocator model. It runs where `stand_ins.standing_in` is in force."""

    def __init__(self, card: Card, counts_the_host: bool = False) -> None:
        super().__init__()
        self.card, self._counts_the_host = card, counts_the_host
        self._tracked_s = 0.0
        self._installed_at: float | None = None

    def _begin(self, holdings: Sequence[FixtureTensors]) -> dict[str, int]:
        self.tracker = tracer = Tracer(self.card, self._counts_the_host)
        self._placement, self._retries = tracer.placement, 0
        self._redirector = Redirector(tracer)
        self._redirector.before = self._before_function
        blocks = [block for holding in holdings for block in holding.blocks]
        # Outside a measurement, nothing has seen backward make these.
        TAGS.put((each.owner, each.size_bytes) for each in blocks if TAGS.has(each.gradient_of))
        # What was left on the host, or added by earlier tests, counts once this test uses it there.
        held = [(h.name, block) for h in holdings for block in h.blocks if TAGS.has(block.owner)]
        sizes: dict[str, int] = {}
        for name, block in sorted(held, key=lambda pair: TAGS.order(pair[1].owner)):
            before = tracer.allocator.allocated
            tracer.put([(block.owner, block.size_bytes)])
            sizes[name] = sizes.get(name, 0) + tracer.allocator.allocated - before
        tracer.other_devices |= {block.device.type for block in blocks} - {"cpu"}
        return {name: size for name, size in sizes.items() if size}

    @contextmanager
    def tracking(self, holdings: Sequence[FixtureTensors]) -> Iterator[None]:
        with super().tracking(holdings), patched(Tracer, "current", self.tracker):
            del holdings
            yield

    def _install(self) -> None:
        self._casts_as_cuda = False
        self._hooks.enter_context(patched(self, "_installed_at", clock.now()))
        self._hooks.callback(self._leave)
        self._hooks.enter_context(self.tracker.composites.installed())
        self._hooks.enter_context(redirected_by(self._redirector))
        self._hooks.enter_context(compiled.reporting_kernels(self._see_kernel))
        self._hooks.enter_context(bypass.for_optimizers(while_predicting=True))
        super()._install()
        self._hooks.callback(CAPTURE.close)

    @contextmanager
    def pause(self) -> Iterator[None]:
        with super().pause():
            is_paused = self._installed_at is None
            # One of its own, so that no earlier test bears on these steps' times.
            with redirected_by(Redirector(TAGS) if is_paused else self._redirector):
                yield

    def _leave(self) -> None:
        self._tracked_s = self.overhead_s()
        TAGS.put(self.tracker.memory())  # The code may still ask where its tensors are.

    def _before_function(self) -> None:
        # Installing the lists takes milliseconds, which most tests can be spared.
        may_cast = not self._casts_as_cuda and internals.is_any_autocast_enabled()
        if may_cast and torch.is_autocast_enabled("cpu"):
            self._casts_as_cuda = True
            self._hooks.enter_context(autocast.as_on_cuda(self._placement.are_the_hosts))

    def _see_kernel(self, kernel: object, args: Sequence[Any]) -> None:
        if not self._placement.is_in_a_hosts_graph:
            self.tracker.launcher.fused(kernel, args)

    def _see_buffer(self, buffer: torch.Tensor) -> None:
        if self._placement.is_in_a_hosts_graph:
            return
        self.tracker.requests.not_derived.add(COMPILED)
        with internals.DisableTorchFunction():
            self.tracker.put(memory_of(buffer), is_inferred=self._placement.assumes_the_model)
            self.tracker.origins.see_buffer(buffer)

    def _see_resized(self, storage: torch.UntypedStorage) -> None:
        if self.tracker.has(storage):
            self.tracker.put([(storage, storage.nbytes())], not self.tracker.was_given(storage))

    def _hold(self, storages: Sequence[Any]) -> None:
        there = sorted(filter(TAGS.has, storages), key=TAGS.order)
        self.tracker.put((storage, storage.nbytes()) for storage in there)

    @property
    def restarts(self) -> int:  # type: ignore[override]
        return self._placement.restarts

    def peaks(self) -> Peaks:
        self.tracker.settle()
        return Peaks(self.tracker.requests.mark.allocated, self.tracker.requests.mark.reserved)

    def reset_peaks(self) -> None:
        self.tracker.reset_peaks()
        self._retries = self.tracker.allocator.retries

    def release(self) -> None:
        gc.collect()
        self.tracker.release_workspaces()
        self.tracker.settle()
        self.tracker.allocator.empty_cache()

    def describe(self, peaks: Peaks) -> Memory:
        card, tracer, allocator = self.card, self.tracker, self.tracker.allocator
        allocated, reserved = peaks.peak_allocated_bytes, peaks.peak_reserved_bytes
        incomplete = self._on_other_devices()
        reason, missing = incomplete or _NOTHING_THERE, ["allocated", "reserved", "process"]
        if allocated and not allocator.tuning.is_native:
            reason, reserved = "cudaMallocAsync's pools are not modelled", None
        process = reserved and reserved + card.context_bytes
        figures = dict(zip(missing, (allocated, reserved, process), strict=True))
        fits = (reserved or allocated) <= allocator.capacity if allocated else None
        on_host = self._on_host() if allocated else None
        return Memory(
            allocated,
            reserved,
            process,
            source="predicted",
            unavailable={metric: reason for metric, size in figures.items() if not size},
            incomplete=incomplete,
            fixture_bytes=self._fixture_bytes,
            earlier_bytes=self._rest_bytes,
            fragmentation=allocator.fragmentation() if reserved else None,
            reserved_by=tuple(
                LineCount(frames.place(*at), frames.source(*at), size)
                for at, size in tracer.requests.reserved_by.most_common(3)
            ),
            allocator_retries=allocator.retries - self._retries,
            prediction=Prediction(
                gpu=card.name,
                gpu_memory_bytes=card.memory_bytes,
                context_bytes=card.context_bytes,
                fits=fits if fits or on_host != "tensors" else None,
                not_derived=tuple(sorted(tracer.requests.not_derived)),
                error_range=None if tracer.requests.not_derived or not allocated else ERROR_RANGE,
                rules=RULES,
                assumed=self._assumed(),
                on_host=on_host,
                lacks_speeds=card.speeds is None,
                below_bytes=tracer.requests.mark.allocated - tracer.requests.least_bytes,
                above_bytes=max(0, tracer.requests.most_bytes - (allocated or 0)),
            ),
        )

    def _assumed(self) -> tuple[str, ...]:
        if self._placement.holds_the_host:
            return ()  # Most of a suite may be so, which the summary says once.
        lines = {_UNMOVED: self._placement.unmoved_model, _MIXED: self._placement.mixed}
        return tuple(f"{what}, at {line}" for what, line in lines.items() if line)

    def _on_host(self) -> OnHost | None:
        if not self._placement.holds_the_host:
            return None
        return "tensors" if self._placement.unmoved_model is None else "model and tensors"

    def overhead_s(self) -> float:
        """All of the time: other kernels run than in a plain step."""
        since = self._installed_at
        return self._tracked_s + (0 if since is None else clock.now() - since)

    def synchronize(self) -> None:
        """As the real device is, between steps."""
        if Tracer.current is not None and self._installed_at is not None:
            self.tracker.settle()
            self.tracker.allocator.synchronize()


_NOTHING_THERE = (
    "no tensor was seen on the device (use profiler.device; "
    "--gpu-budget-gpu=none counts all CPU tensors)"
)
