"""The caching allocator's figures for one card, less the memory that is not this test's."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.storages import Buffer

# Every public way to reset the peaks ends in one of these, looked up at the time of the call.
_RESETS = ("cuda_resetPeakMemoryStats", "accelerator_resetPeakStats")
_STATISTICS = ("allocated_bytes", "reserved_bytes")
#: Calls and returns between a storage's weak references hearing of its end, and that end.
_MOST_LOOKS = 50
# As they are before `keeping` replaces them. A build without CUDA has neither.
_reset, _statistics = map(internals.find, ("cuda_resetPeakMemoryStats", "cuda_memoryStats"))


class Sizes(NamedTuple):
    allocated: int = 0
    reserved: int = 0

    def less(self, other: Sizes) -> Sizes:
        return Sizes(self.allocated - other.allocated, self.reserved - other.reserved)

    def at_least(self, other: Sizes) -> Sizes:
        return Sizes(*map(max, self, other))


class CardPeaks:
    """One card's peak for one test. Anyone may reset torch's own, and this one outlasts that."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        #: What was there before the test, and is not known to be its own.
        self.foreign = Sizes()
        self._blocks: dict[int, tuple[int, int]] = {}
        self._segments: dict[int, int] = {}
        self._claimed: set[int] = set()
        #: torch's peaks from before a reset: those that count, and those that we made it forget.
        self._rescued = self._hidden = Sizes()
        #: The test's own peak up to the last `settle`.
        self._settled = Sizes()
        #: A peak of torch's that is no higher than this includes a block that has gone.
        self._stale_bytes = 0
        self._trials = 0

    def statistics(self) -> dict[str, Any]:
        """Empty until CUDA has started. Reading them creates no context."""
        return _statistics(self.device.index) if torch.cuda.is_initialized() else {}

    def read(self, which: str) -> Sizes:
        found = self.statistics()
        return Sizes(*(found[name]["all"][which] for name in _STATISTICS if found))

    def begin(self) -> None:
        """All that is on the card is foreign, until it is claimed. So is torch's peak so far."""
        self.reset()
        self.foreign = self.read("current")
        own = [segment for segment in segments() if segment["device"] == self.device.index]
        self._segments = {segment["address"]: segment["total_size"] for segment in own}
        self._blocks = {
            block["address"]: (block["size"], segment["address"])
            for segment in own
            for block in segment["blocks"]
        }
        self._claimed = set()

    def is_foreign(self, block: Buffer) -> bool:
        return block.owner.data_ptr() not in self._claimed

    def claim(self, blocks: Iterable[Buffer]) -> int:
        """Counts them as the test's since the last `settle`. Returns the bytes that this adds."""
        return sum(
            self.claim_at(block.owner.data_ptr(), block.size_bytes)
            for block in blocks
            if block.device == self.device
        )

    def claim_at(self, address: int, size_bytes: int) -> int:
        if address in self._claimed:
            return 0
        self._claimed.add(address)
        reserved = size_bytes
        if self._blocks:  # A block may be larger than its tensor, and all of it is allocated.
            size_bytes, segment = self._blocks.get(address, (0, 0))
            reserved = self._segments.pop(segment, 0)
        self.foreign = self.foreign.less(Sizes(size_bytes, reserved))
        return size_bytes

    def forget(self, address: int, size_bytes: int) -> None:
        """A foreign block is about to be freed. Its segment stays."""
        self.settle()
        self._stale_bytes = self.read("current").allocated
        reserved = self.foreign.reserved
        self.claim_at(address, size_bytes)
        self.foreign = self.foreign._replace(reserved=reserved)
        if sys.getprofile() is None:  # Nothing else tells of the moment after the free.
            sys.setprofile(partial(self._look_for_the_free, iter(range(_MOST_LOOKS))))

    def _look_for_the_free(self, looks: Iterator[int], *_: object) -> None:
        if self.read("current").allocated != self._stale_bytes or next(looks, None) is None:
            sys.setprofile(None)
            self.highest()

    def highest(self) -> Sizes:
        if self._stale_bytes and self.read("peak").allocated <= self._stale_bytes:
            self._restart()
        self._stale_bytes = 0
        latest = Sizes() if self._trials else self.read("peak")
        return latest.at_least(self._rescued).less(self.foreign).at_least(self._settled)

    def settle(self) -> None:
        """What is claimed from here on was no part of the peak so far."""
        self._settled, self._rescued = self.highest(), Sizes()
        self._restart()

    def rescue(self) -> None:
        """Before a reset."""
        self.highest()
        if not self._trials:
            self._rescued = self._rescued.at_least(self.read("peak"))

    def reset(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)
        self._rescued = self._hidden = self._settled = Sizes()
        self._stale_bytes = 0

    def _restart(self) -> None:
        self._hidden = self._hidden.at_least(self.read("peak"))
        _reset(self.device.index)

    @contextmanager
    def leaving_out(self) -> Iterator[None]:
        """What is allocated and freed again inside is no part of the peak."""
        self.rescue()
        self._trials += 1
        try:
            yield
        finally:
            self._trials -= 1
            self._restart()


@contextmanager
def keeping(cards: Sequence[CardPeaks]) -> Iterator[None]:
    """The test's resets of torch's peaks do not reach ours, and ours do not reach the test."""
    by_index = {card.device.index: card for card in cards}

    def rescuing(reset: Callable[[int], None]) -> Callable[[int], None]:
        def rescue_then_reset(index: int) -> None:
            if card := by_index.get(index):
                card.rescue()
                card._hidden = Sizes()
            reset(index)

        return rescue_then_reset

    def statistics(index: int) -> Any:
        found = _statistics(index)
        for name, hidden in zip(_STATISTICS, by_index[index]._hidden, strict=True):
            found[name]["all"]["peak"] = max(found[name]["all"]["peak"], hidden)
        return found

    with ExitStack() as patches:
        for name in _RESETS:
            if reset := internals.find(name):
                patches.enter_context(internals.replaced(name, rescuing(reset)))
        patches.enter_context(internals.replaced("cuda_memoryStats", statistics))
        yield


def segments() -> list[dict[str, Any]]:
    if torch.cuda.get_allocator_backend() != "native":  # cudaMallocAsync has no snapshots.
        return []
    found: list[dict[str, Any]] = torch.cuda.memory_snapshot()
    return found
