"""Peaks from the statistics of CUDA's caching allocator, with other tests' memory taken off."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import psutil
import torch

from pytest_gpubudget import locks
from pytest_gpubudget.measure import clock
from pytest_gpubudget.measure.nvml import Card
from pytest_gpubudget.measure.tensors import Holding
from pytest_gpubudget.model import GpuStatus, Memory, Peaks
from pytest_gpubudget.patching import patched
from pytest_gpubudget.ranks import launched
from pytest_gpubudget.runs.channel import SESSION_VARIABLE
from pytest_gpubudget.storages import Block

# Every public way to reset the peaks ends in one of these, looked up at the time of the call.
_RESETS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")


class CudaBackend:
    slows_steps = False
    #: Following the operators would change the peak, so that is done in a run of its own.
    census = timeline = None

    def __init__(self, device: torch.device, is_main: bool = True) -> None:
        self.device = device
        #: The other visible cards. Reading their statistics creates no context on them.
        self.others = [
            CudaBackend(torch.device("cuda", index), is_main=False)
            for index in range(torch.cuda.device_count() if is_main else 0)
            if index != device.index
        ]
        #: (allocated, reserved) bytes that were there before the test, and are not its own.
        self._foreign = (0, 0)
        #: The allocator's (allocated, reserved) peaks from before someone reset them.
        self._rescued = (0, 0)
        self._fixture_bytes: dict[str, int] = {}
        self._inherited_bytes = 0
        self._incomplete: str | None = None
        self._retries_before = 0

    @contextmanager
    def tracking(self, holdings: Sequence[Holding]) -> Iterator[None]:
        torch.cuda.init()
        release_memory(self.device)
        for each in (self, *self.others):
            each._count(holdings)
        del holdings
        with ExitStack() as patches:
            for name in _RESETS:
                if hasattr(torch._C, name):
                    reset = self._rescuing(getattr(torch._C, name))
                    patches.enter_context(patched(torch._C, name, reset))
            yield

    def _count(self, holdings: Sequence[Holding]) -> None:
        segments = _segments(self.device)
        # A block may be larger than its tensor, and all of it counts as allocated.
        sizes = {b["address"]: b["size"] for segment in segments for b in segment["blocks"]}
        held: dict[int, int] = {}

        def hold(blocks: list[Block]) -> int:
            before = sum(held.values())
            for block in blocks:
                if block.device == self.device:
                    address = block.owner.data_ptr()
                    held[address] = sizes.get(address, 0) if sizes else block.size_bytes
            return sum(held.values()) - before

        counts = ((holding.name, hold(holding.blocks)) for holding in holdings)
        self._fixture_bytes = {name: size for name, size in counts if size}
        # Nothing shows whether the test uses these, so they count, and excuse a failure.
        self._inherited_bytes = sum(hold(holding.inherited) for holding in holdings)
        held_reserved = sum(
            segment["total_size"]
            for segment in segments
            if any(block["address"] in held for block in segment["blocks"])
        )
        allocated, reserved = self._read("current")
        held_allocated = sum(held.values())
        self._foreign = (allocated - held_allocated, reserved - max(held_reserved, held_allocated))
        self._incomplete = None
        if _has_graph(segments):
            self._incomplete = (
                "a CUDA graph from before the test is alive, so the cuBLAS workspaces could not "
                "be released and may be missing from the peak"
            )

    def _rescuing(self, reset: Callable[..., Any]) -> Callable[..., Any]:
        def rescue_then_reset(*args: Any, **kwargs: Any) -> Any:
            for each in (self, *self.others):
                each._rescued = each._highest()
            return reset(*args, **kwargs)

        return rescue_then_reset

    def _read(self, which: str) -> tuple[int, int]:
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        return stats["allocated_bytes"]["all"][which], stats["reserved_bytes"]["all"][which]

    def _highest(self) -> tuple[int, int]:
        allocated, reserved = self._read("peak")
        return max(allocated, self._rescued[0]), max(reserved, self._rescued[1])

    def pause(self) -> AbstractContextManager[None]:
        return nullcontext()

    def peaks(self) -> Peaks:
        allocated, reserved = self._highest()
        allocated -= self._foreign[0]
        # The test may have used free space in a segment that a foreign tensor keeps reserved.
        return Peaks(allocated, max(allocated, reserved - self._foreign[1]))

    def reset_peaks(self) -> None:
        for each in (self, *self.others):
            torch.cuda.reset_peak_memory_stats(each.device)
        for each in (self, *self.others):
            each._rescued = (0, 0)
            each._retries_before = each._statistic("num_alloc_retries") or 0

    def _statistic(self, name: str) -> int | None:
        figure = torch.cuda.memory_stats_as_nested_dict(self.device).get(name)
        return figure["all"]["current"] if isinstance(figure, dict) else figure

    def live_allocations(self) -> int | None:
        return self._statistic("allocation")

    def live_bytes(self) -> int:
        return self._read("current")[0] - self._foreign[0]

    def release(self) -> None:
        release_memory(self.device)

    def describe(self, peaks: Peaks) -> Memory:
        allocated, reserved = peaks.peak_allocated_bytes, peaks.peak_reserved_bytes
        if allocated is None or reserved is None or allocated <= 0:
            reason = f"no tensor was seen on {self.device}"
            unavailable = dict.fromkeys(("allocated", "reserved", "process"), reason)
            return Memory(source="measured", unavailable=unavailable)
        status, now_reserved = self.status(), self._read("current")[1]
        process, unavailable = None, {}
        if status.process_bytes is None:
            unavailable["process"] = status.unavailable["process_bytes"]
        else:
            # NVML has no peak: add what lies outside the allocator to the allocator's.
            process = reserved + max(0, status.process_bytes - now_reserved)
        stuck, retries = map(self._statistic, ("inactive_split_bytes", "num_alloc_retries"))
        is_native = torch.cuda.get_allocator_backend() == "native"
        return Memory(
            allocated,
            reserved,
            process,
            source="measured",
            unavailable=unavailable,
            incomplete=self._incomplete,
            fixture_bytes=self._fixture_bytes,
            inherited_bytes=self._inherited_bytes,
            fragmentation=stuck / now_reserved
            if is_native and now_reserved and stuck is not None
            else None,
            allocator_retries=retries - self._retries_before
            if is_native and retries is not None
            else None,
        )

    def counter(self) -> None:
        """Counting needs a dispatch mode, under which backward allocates differently."""

    def overhead_s(self) -> float:
        return 0.0

    def synchronize(self) -> None:
        if not torch.cuda.is_current_stream_capturing():
            for each in (self, *(other for other in self.others if other._read("current")[1])):
                torch.cuda.synchronize(each.device)

    def status(self) -> GpuStatus:
        uuid = _uuid(self.device)
        return _card(uuid).status(family=_family(uuid))


def card_names(device: torch.device, count: int) -> list[str]:
    """What every process of the machine knows this card by, and the next ones up to `count`."""
    return [_uuid(card) for card in cards_from(device, count)] if device.type == "cuda" else []


def cards_from(device: torch.device, count: int) -> list[torch.device]:
    """Starts again at the first if there are too few."""
    visible = torch.cuda.device_count()
    return [torch.device("cuda", ((device.index or 0) + n) % visible) for n in range(count)]


def _uuid(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def release_memory(device: torch.device) -> None:
    """Gives back all that nothing refers to, so that every test pays for its own workspaces."""
    gc.collect()
    if not torch.cuda.is_initialized():
        return
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    # Releasing a workspace that a graph was captured with can crash the graph's replay.
    if not _has_graph(_segments(None)):
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


def _segments(device: torch.device | None) -> list[dict[str, Any]]:
    if torch.cuda.get_allocator_backend() != "native":  # cudaMallocAsync has no snapshots.
        return []
    segments: list[dict[str, Any]] = torch.cuda.memory_snapshot()
    return [s for s in segments if device is None or s["device"] == device.index]


def _has_graph(segments: list[dict[str, Any]]) -> bool:
    """A graph allocates from a private pool. Searching the heap is slow, so that comes second."""
    has_snapshots = torch.cuda.get_allocator_backend() == "native"
    if has_snapshots and not any(any(segment["segment_pool_id"]) for segment in segments):
        return False
    return any(issubclass(type(thing), torch.cuda.CUDAGraph) for thing in gc.get_objects())


def _family(uuid: str) -> set[int]:
    """The processes of this test run, and of those that wait for their turn on the card."""
    session = int(os.environ.get(SESSION_VARIABLE, os.getpid()))
    found = set()
    for pid in {session, launched.root_pid() or session, *(p.pid for p in locks.takers(uuid))}:
        with suppress(psutil.Error):
            found |= {pid, *clock.descendants(pid)}
    return found


@cache
def _card(uuid: str) -> Card:
    return Card(uuid)
