"""Peaks from the statistics of CUDA's caching allocator, with other tests' memory taken off."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache

import psutil
import torch

from pytest_gpubudget.devices.cuda import card_peaks, rnn_dropout
from pytest_gpubudget.devices.cuda.autotuning import Autotuning
from pytest_gpubudget.devices.cuda.block_watch import BlockWatch
from pytest_gpubudget.devices.cuda.card_peaks import CardPeaks
from pytest_gpubudget.devices.cuda.earlier import EarlierTensors
from pytest_gpubudget.devices.cuda.hindrance import Hindrance
from pytest_gpubudget.devices.cuda.nvml import Driver
from pytest_gpubudget.devices.cuda.queue import CardQueue, has_context
from pytest_gpubudget.model.measurement import GpuStatus, Memory, Peaks
from pytest_gpubudget.system import clock, locks, roles
from pytest_gpubudget.system.roles import SESSION_VARIABLE
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.ledger import Garbage
from pytest_gpubudget.tracking.reach import FixtureTensors


class CardMemory:
    """The test's memory on one card."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.card = CardPeaks(device)
        self.earlier = EarlierTensors([self.card])
        self._fixture_bytes: dict[str, int] = {}
        self._inherited_bytes = 0
        self._incomplete: str | None = None
        self._retries_before = 0

    def begin(self, holdings: Sequence[FixtureTensors], earlier: EarlierTensors) -> None:
        self.earlier = earlier
        self.card.begin()
        counts = ((holding.name, self.card.claim(holding.blocks)) for holding in holdings)
        self._fixture_bytes = {name: size for name, size in counts if size}
        # Backward uses such things as gradients unseen, so these count, and excuse a failure.
        self._inherited_bytes = sum(self.card.claim(holding.inherited) for holding in holdings)
        self._incomplete = None
        if _has_graph(self.device):
            self._incomplete = (
                "a CUDA graph from before the test is alive, so the cuBLAS workspaces could not "
                "be released and may be missing from the peak"
            )

    def peaks(self) -> Peaks:
        self.earlier.look_at_gradients()
        allocated, reserved = self.card.highest()
        # The test may have used free space in a segment that a foreign tensor keeps reserved.
        return Peaks(allocated, max(allocated, reserved))

    def restart(self) -> None:
        self.card.reset()
        self._retries_before = self._statistic("num_alloc_retries") or 0

    def _statistic(self, name: str) -> int | None:
        figure = self.card.statistics().get(name)
        return figure["all"]["current"] if isinstance(figure, dict) else figure

    def describe(self, peaks: Peaks) -> Memory:
        allocated, reserved = peaks.peak_allocated_bytes, peaks.peak_reserved_bytes
        if allocated is None or reserved is None or allocated <= 0:
            reason = f"no tensor was seen on {self.device}"
            unavailable = dict.fromkeys(("allocated", "reserved", "process"), reason)
            return Memory(source="measured", unavailable=unavailable)
        status, now_reserved = self.status(), self.card.read("current").reserved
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
            earlier_bytes=self.earlier.used_bytes[self.device],
            inherited_bytes=self._inherited_bytes,
            fragmentation=stuck / now_reserved
            if is_native and now_reserved and stuck is not None
            else None,
            allocator_retries=retries - self._retries_before
            if is_native and retries is not None
            else None,
        )

    def status(self) -> GpuStatus:
        card = _card(_uuid(self.device))
        return card.status(_family(card))


class CudaBackend(CardMemory):
    """Measures on a real GPU, without following its operators."""

    #: Following the operators would change the peak, so that is done in a run of its own.
    tracker = None
    restarts = 0

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        visible = cards_from(device, torch.cuda.device_count())
        self.others = [CardMemory(other) for other in sorted(visible[1:], key=str)]
        self._cards = [each.card for each in (self, *self.others)]
        self._queue = CardQueue(self._cards)
        self._autotuning = Autotuning(self._cards, _release_workspaces)
        self._garbage = Garbage()

    @property
    def slows_steps(self) -> bool:
        return self._autotuning.sees_convolutions

    @contextmanager
    def tracking(self, holdings: Sequence[FixtureTensors]) -> Iterator[None]:
        torch.cuda.init()
        _generators = rnn_dropout.set_aside(self.device)
        release_memory(self.device)
        earlier = EarlierTensors(self._cards)
        for each in (self, *self.others):
            each.begin(holdings, earlier)
        del holdings
        garbage = self._garbage.watching(lambda: self.card.read("current").allocated)
        with card_peaks.keeping(self._cards), earlier.watching(), garbage:
            try:
                self._autotuning.install()
                yield
            finally:
                self._autotuning.remove()
        self._queue.synchronize()  # A kernel that fails does so in the test that launched it.

    @contextmanager
    def pause(self) -> Iterator[None]:
        self._autotuning.remove()
        try:
            yield
        finally:
            self._autotuning.install()

    def reset_peaks(self) -> None:
        for each in (self, *self.others):
            each.restart()
        self._autotuning.restart()

    def describe(self, peaks: Peaks) -> Memory:
        return replace(super().describe(peaks), searched_bytes=self._autotuning.searched_bytes)

    def live_allocations(self) -> int | None:
        return self._statistic("allocation")

    def live_bytes(self) -> int:
        return self.card.read("current").less(self.card.foreign).allocated

    def earlier_bytes(self) -> int:
        return self.earlier.used_bytes[self.device]

    def collected_bytes(self) -> int:
        return self._garbage.collected_bytes

    def release(self) -> None:
        release_memory(self.device)

    def overhead_s(self) -> float:
        return self._autotuning.overhead_s

    def synchronize(self) -> None:
        self._queue.synchronize()

    def stopwatch(self, with_reference: bool, block: int) -> BlockWatch:
        # Creating the context is no part of a step. But a card that admits only one may be meant
        # for a process that the test starts.
        if not (has_context(self.device) or _card(_uuid(self.device)).admits_one_process()):
            torch.cuda.synchronize(self.device)
        hindrance = Hindrance(lambda: [_card(_uuid(d)) for d in self._queue.in_use], _family)
        return BlockWatch(self._queue, hindrance, with_reference, block)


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
    _empty_caches(device)


def make_room(device: torch.device) -> None:
    """For another process. A search for garbage is slow, and is left out if the cards are empty."""
    _empty_caches(device)
    if any(map(torch.cuda.memory_reserved, range(torch.cuda.device_count()))):
        release_memory(device)


def _empty_caches(device: torch.device) -> None:
    if not torch.cuda.is_initialized():
        return
    if has_context(device):
        torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    _release_workspaces()
    torch.cuda.empty_cache()


def _release_workspaces() -> None:
    """Releasing one that a graph was captured with can crash the graph's replay."""
    if not _has_graph():
        internals.find("cuda_clearCublasWorkspaces")()


def _has_graph(device: torch.device | None = None) -> bool:
    """A graph allocates from a private pool. Searching the heap is slow, so that comes second."""
    segments = [s for s in card_peaks.segments() if device is None or s["device"] == device.index]
    has_snapshots = torch.cuda.get_allocator_backend() == "native"
    if has_snapshots and not any(any(segment["segment_pool_id"]) for segment in segments):
        return False
    return any(issubclass(type(thing), torch.cuda.CUDAGraph) for thing in gc.get_objects())


def _family(card: Driver) -> set[int]:
    """The processes of this test run, and of those that wait for their turn on the card."""
    session = int(os.environ.get(SESSION_VARIABLE, os.getpid()))
    takers = (process.pid for process in locks.takers(card.uuid))
    found = set()
    for pid in {session, roles.root_pid() or session, *takers}:
        with suppress(psutil.Error):
            found |= {pid, *clock.descendants(pid)}
    return found


@cache
def _card(uuid: str) -> Driver:
    return Driver(uuid)
