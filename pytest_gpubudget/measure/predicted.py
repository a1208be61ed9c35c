"""The peaks that a named card would show, from a run on the CPU."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from pytest_gpubudget.cards import Card
from pytest_gpubudget.measure import clock
from pytest_gpubudget.measure.dispatch import DispatchBackend, on_other_devices
from pytest_gpubudget.measure.tensors import Holding
from pytest_gpubudget.model import Memory, Peaks, Prediction
from pytest_gpubudget.patching import patched
from pytest_gpubudget.predict import autocast, fake, kernels
from pytest_gpubudget.predict.composites import Composites
from pytest_gpubudget.predict.intercepting import placing
from pytest_gpubudget.predict.placement import Placer
from pytest_gpubudget.predict.places import MARKS, memory_of
from pytest_gpubudget.predict.tracer import Tracer

#: Prediction over real peak, less one, on the published peaks whose operators are all derived.
#: benchmarks/prediction.py fails if one of them falls outside.
ERROR_RANGE = (-0.001, 0.001)
#: Goes up in each release that predicts another peak for any code.
RULES = 3
_TORCHS_OWN = ("torch.distributed.", "torch.nested.", "torch._subclasses.")
_UNMOVED = "a model that was never moved to the GPU is budgeted as if it were there"
_MIXED = "a host tensor met one on the GPU, and is counted there; a real GPU may refuse that"


class PredictedBackend(DispatchBackend):
    """It runs where `redirect.standing_in` is in force."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card = card
        self._tracked_s = 0.0
        self._installed_at: float | None = None

    def _begin(self, holdings: Sequence[Holding]) -> dict[str, int]:
        self._tracer = tracer = Tracer(self.card, self.census)
        self._retries = 0
        self._composites = Composites(self.card, tracer.would_run_there)
        self._placer = Placer(tracer)
        self._placer.before = self._before_function
        # What was left on the host, or added by earlier tests, counts once this test uses it there.
        held = [(h.name, block) for h in holdings for block in h.blocks if MARKS.has(block.owner)]
        sizes: dict[str, int] = {}
        for name, block in sorted(held, key=lambda pair: MARKS.order(pair[1].owner)):
            before = tracer.allocator.allocated
            tracer.put([(block.owner, block.size_bytes)])
            sizes[name] = sizes.get(name, 0) + tracer.allocator.allocated - before
        blocks = (block for holding in holdings for block in holding.blocks)
        tracer.other_devices |= {block.device.type for block in blocks} - {"cpu"}
        Tracer.current = tracer
        return {name: size for name, size in sizes.items() if size}

    def _end(self) -> None:
        Tracer.current = None
        self._tracer.close()

    def _install(self) -> None:
        self._casts_as_cuda = False
        self._hooks.enter_context(patched(self, "_installed_at", clock.now()))
        self._hooks.callback(self._leave)
        self._hooks.enter_context(self._composites.installed())
        self._hooks.enter_context(placing(self._placer))
        super()._install()

    @contextmanager
    def pause(self) -> Iterator[None]:
        with super().pause():
            is_paused = self._installed_at is None
            # One of its own, so that no earlier test bears on these steps' times.
            with placing(Placer(MARKS) if is_paused else self._placer):
                yield

    def _leave(self) -> None:
        self._tracked_s = self.overhead_s()
        MARKS.put(self._tracer.memory())  # The code may still ask where its tensors are.

    def _before_function(self) -> None:
        # Installing the lists takes milliseconds, which most tests can be spared.
        if not self._casts_as_cuda and torch.is_autocast_enabled("cpu"):
            self._casts_as_cuda = True
            self._hooks.enter_context(autocast.as_on_cuda())

    def looks_inside(self, types: Sequence[type]) -> bool:
        """Those that wrap plain tensors, but for torch's own, which also run on fake tensors."""
        wrappers = [kind for kind in types if hasattr(kind, "__tensor_flatten__")]
        if all(kind.__module__.startswith(_TORCHS_OWN) for kind in wrappers):
            return False
        return not fake.stands_in_for_compiled_code()  # Which would fuse what they do.

    def parts_of(self, func: Any) -> Callable[..., Any] | None:
        return self._composites.parts_of(func) or super().parts_of(func)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._tracer.run(func, args, kwargs, self._call)

    def _see_buffer(self, buffer: torch.Tensor) -> None:
        self._tracer.not_derived.add(kernels.COMPILED)
        with torch._C.DisableTorchFunction():
            self._tracer.put(memory_of(buffer), is_inferred=self._tracer.assumes_the_model)

    def _see_resized(self, storage: torch.UntypedStorage) -> None:
        if self._tracer.has(storage):
            self._tracer.put([(storage, storage.nbytes())], not self._tracer.was_given(storage))

    def _hold(self, storages: Sequence[Any]) -> None:
        there = sorted(filter(MARKS.has, storages), key=MARKS.order)
        self._tracer.put((storage, storage.nbytes()) for storage in there)

    @property
    def restarts(self) -> int:
        return self._tracer.restarts

    def peaks(self) -> Peaks:
        self._tracer.settle()
        return Peaks(self._tracer.mark.allocated, self._tracer.mark.reserved)

    def reset_peaks(self) -> None:
        self._tracer.reset_peaks()
        self._retries = self._tracer.allocator.retries

    def live_bytes(self) -> int:
        return self._tracer.settle().allocated

    def release(self) -> None:
        gc.collect()
        self._tracer.release_workspaces()
        self._tracer.settle().empty_cache()

    def describe(self, peaks: Peaks) -> Memory:
        card, tracer, allocator = self.card, self._tracer, self._tracer.allocator
        allocated, reserved = peaks.peak_allocated_bytes, peaks.peak_reserved_bytes
        incomplete = on_other_devices(tracer.other_devices)
        reason, missing = incomplete or _NOTHING_THERE, ["allocated", "reserved", "process"]
        if allocated and not allocator.tuning.is_native:
            reason, reserved = "cudaMallocAsync's pools are not modelled", None
        process = reserved and reserved + card.context_bytes
        figures = dict(zip(missing, (allocated, reserved, process), strict=True))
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
            allocator_retries=allocator.retries - self._retries,
            prediction=Prediction(
                gpu=card.name,
                gpu_memory_bytes=card.memory_bytes,
                context_bytes=card.context_bytes,
                fits=(reserved or allocated) <= allocator.capacity if allocated else None,
                not_derived=tuple(sorted(tracer.not_derived)),
                error_range=None if tracer.not_derived or not allocated else ERROR_RANGE,
                rules=RULES,
                assumed=self._assumed(),
                below_bytes=tracer.mark.allocated - tracer.least_bytes,
                above_bytes=max(0, tracer.most_bytes - (allocated or 0)),
            ),
        )

    def _assumed(self) -> tuple[str, ...]:
        lines = {_UNMOVED: self._tracer.unmoved_model, _MIXED: self._tracer.mixed}
        return tuple(f"{what}, at {line}" for what, line in lines.items() if line)

    def overhead_s(self) -> float:
        """All of the time: other kernels run than in a plain step."""
        since = self._installed_at
        return self._tracked_s + (0 if since is None else clock.now() - since)

    def synchronize(self) -> None:
        """As the real device is, between steps."""
        if Tracer.current is not None and self._installed_at is not None:
            self._tracer.settle().synchronize()


_NOTHING_THERE = (
    "no tensor was seen on the device (use profiler.device; "
    "--gpu-budget-gpu=none counts all CPU tensors)"
)
