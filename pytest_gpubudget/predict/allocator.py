"""A model of PyTorch's CUDA caching allocator, on plain numbers."""

from __future__ import annotations

import enum
import math
import weakref
from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

from pytest_gpubudget.model.units import MIB
from pytest_gpubudget.predict.tuning import Tuning
from pytest_gpubudget.tracking.internals import RELEASE

_GRAIN = 512
_SMALL, _SMALL_SEGMENT = MIB, 2 * MIB
_OWN_SEGMENT_FROM, _SEGMENT_GRAIN = 10 * MIB, 2 * MIB
#: The address space of an expandable segment: more than any test asks for.
_EXPANDABLE_BYTES = 2**50


class _State(enum.Enum):
    FREE = enum.auto()
    USED = enum.auto()
    UNMAPPED = enum.auto()


# An enum's own attributes are slow to read.
_FREE, _USED, _UNMAPPED = _State


class Owner:
    """Of a CUDA graph's private pools, whose cache cannot be emptied while this is alive."""


class _Pool:
    """The blocks of one size class on one stream, and of one owner."""

    def __init__(self) -> None:
        #: (size, address, block) of each free block, in order.
        self.free: list[tuple[int, int, Block]] = []
        #: The holes and the end of its expandable segment.
        self.unmapped: list[Block] = []
        self.page_bytes = 0


@dataclass(eq=False, slots=True)
class Block:
    address: int
    size: int
    pool: _Pool
    state: _State = _USED
    is_expandable: bool = False
    previous: Block | None = None
    next: Block | None = None
    #: Another stream uses it, so it is not free until the device has caught up.
    is_shared: bool = False
    #: When it was last freed, in allocations.
    freed_at: int = 0

    @property
    def is_whole_segment(self) -> bool:
        return self.previous is None and self.next is None


@dataclass
class Watermark:
    """The highest figures since it was reset."""

    allocated: int = 0
    reserved: int = 0


class Allocator:
    """Hands out blocks as CUDA's does. Where that would run out of memory, this one goes on."""

    def __init__(self, tuning: Tuning, capacity: float = math.inf) -> None:
        self.tuning = tuning
        self.capacity = capacity
        self.allocated = self.reserved = 0
        #: How often the cache had to be emptied to make room.
        self.retries = 0
        #: The segments, or runs of pages, that were given back to the driver.
        self.released = 0
        self._marks: list[Watermark] = []
        #: Whose pools serve requests, while a CUDA graph is captured.
        self.owner: weakref.ref[Owner] | None = None
        self._pools: dict[tuple[bool, int, weakref.ref[Owner] | None], _Pool] = defaultdict(_Pool)
        self._waiting: list[Block] = []
        self._allocations = 0
        # Ties go to the lowest address, and the driver hands out falling ones. Later releases
        # of torch take the oldest segment, as rising addresses would.
        self._addresses_rise = RELEASE >= (2, 12)
        self._next_address = 2**62

    def watermark(self) -> Watermark:
        self._marks.append(Watermark(self.allocated, self.reserved))
        return self._marks[-1]

    def reset(self, mark: Watermark) -> None:
        mark.allocated, mark.reserved = self.allocated, self.reserved

    def allocate(self, size: int, stream: int = 0) -> Block:
        self._allocations += 1
        tuning = self.tuning
        size = self._rounded(size)
        pool = self._pools[size <= _SMALL, stream, self.owner]
        block = self._take(self._cached(pool, size) or self._reserve(pool, size))
        if (rest := block.size - size) > 0:
            if size <= _SMALL or block.is_expandable or not tuning.is_native:
                splits = rest >= _GRAIN or not tuning.is_native
            else:
                splits = rest > _SMALL and size < tuning.max_split_bytes
            if splits:
                self._put(self._split(block, size), _FREE)
        self.allocated += block.size
        for mark in self._marks:
            if self.allocated > mark.allocated:
                mark.allocated = self.allocated
            if self.reserved > mark.reserved:
                mark.reserved = self.reserved
        return block

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        if block.is_shared:
            self._waiting.append(block)
        else:
            self._put(block, _FREE)

    def synchronize(self) -> None:
        while self._waiting:
            block = self._waiting.pop()
            block.is_shared = False
            self._put(block, _FREE)

    def empty_cache(self) -> None:
        self.synchronize()
        for (*_, owner), pool in self._pools.items():
            for _, _, block in [] if owner and owner() else list(pool.free):
                if block.is_expandable:
                    self._unmap(block)
                elif block.is_whole_segment:
                    self._release(block)

    def fragmentation(self) -> float:
        """The share of reserved memory that is free, but that `empty_cache` cannot give back."""
        free = (block for pool in self._pools.values() for *_, block in pool.free)
        stuck = sum(b.size for b in free if not (b.is_whole_segment or b.is_expandable))
        return stuck / self.reserved if self.reserved else 0.0

    def _rounded(self, size: int) -> int:
        if not self.tuning.is_native:
            return size
        for below, divisions in self.tuning.divisions:
            if size < below:
                if divisions > 1 and size > _GRAIN * divisions:
                    return _round_up(size, (1 << size.bit_length() - 1) // divisions)
                break
        return _round_up(max(size, 1), _GRAIN)

    def _cached(self, pool: _Pool, size: int) -> Block | None:
        """The smallest free block that fits."""
        index = bisect_left(pool.free, (size,))
        if index == len(pool.free):
            return None
        block = pool.free[index][2]
        # A block that could grow is left for last.
        while (
            pool.unmapped and _reach(block) > block.size and (index := index + 1) < len(pool.free)
        ):
            if _reach(pool.free[index][2]) >= _reach(block):
                break
            block = pool.free[index][2]
        limit = self.tuning.max_split_bytes
        if size >= limit:
            limit = size + self.tuning.max_rounding_bytes
        return block if block.size < limit else None

    def _reserve(self, pool: _Pool, size: int) -> Block:
        """A free block from new memory, after making room for it if need be."""
        self._collect_garbage()
        if not self._has_room(pool, size):
            self._release_oversize(pool, size)
        if not self._has_room(pool, size):
            self.retries += 1
            self.empty_cache()
        if self.tuning.expandable:
            return self._expand(pool, size)
        size = self._segment_size(size)
        self.reserved += size
        return self._put(self._new_range(pool, size), _FREE)

    def _segment_size(self, size: int) -> int:
        if size <= _SMALL:
            return _SMALL_SEGMENT
        if size < _OWN_SEGMENT_FROM:
            return self.tuning.large_segment_bytes
        return _round_up(size, _SEGMENT_GRAIN)

    def _has_room(self, pool: _Pool, size: int) -> bool:
        needed = self._segment_size(size)
        if self.tuning.expandable:
            needed = sum(mapped for _, mapped in self._holes_for(pool, size))
        return self.reserved + needed <= self.capacity

    def _new_range(self, pool: _Pool, size: int) -> Block:
        old = self._next_address
        self._next_address += size if self._addresses_rise else -size
        return Block(min(old, self._next_address), size, pool)

    def _release(self, block: Block) -> None:
        self._take(block)
        self.reserved -= block.size
        self.released += 1

    def _release_oversize(self, pool: _Pool, size: int) -> None:
        """One oversize segment that is large enough; or else several, the largest first."""
        least = self.tuning.max_split_bytes
        oversize = [b for *_, b in pool.free if b.size >= least and b.is_whole_segment]
        wanted = max(size, least)
        for block in [b for b in oversize if b.size >= wanted][:1] or oversize[::-1]:
            if wanted > 0:
                wanted -= block.size
                self._release(block)

    def _collect_garbage(self) -> None:
        """Releases the older large segments, which torch does only under a memory fraction."""
        if not self.tuning.collect_from or self.tuning.share == 1:
            return
        pools = [
            pool for (is_small, _, owner), pool in self._pools.items() if not (is_small or owner)
        ]
        while self.reserved > self.tuning.collect_from * self.capacity:
            whole = [b for pool in pools for *_, b in pool.free if b.is_whole_segment]
            if not whole:
                return
            usual = sum(block.freed_at for block in whole) / len(whole)
            for block in whole:
                if block.freed_at <= usual:
                    self._release(block)

    def _holes_for(self, pool: _Pool, size: int) -> list[tuple[Block, int]]:
        """What to map of which holes, for the lowest range of `size` that nothing uses."""
        if not pool.unmapped:
            pool.page_bytes = _SMALL_SEGMENT if size <= _SMALL else self.tuning.large_segment_bytes
            whole = self._new_range(pool, _round_up(_EXPANDABLE_BYTES, pool.page_bytes))
            whole.is_expandable = True
            self._put(whole, _UNMAPPED)
        for hole in sorted(pool.unmapped, key=lambda hole: hole.address):
            before = hole.previous
            block: Block | None = before if before and before.state is _FREE else hole
            missing, holes = size, []
            while block is not None and block.state is not _USED and missing > 0:
                if block.state is _UNMAPPED:
                    holes.append((block, min(block.size, _round_up(missing, pool.page_bytes))))
                missing -= block.size
                block = block.next
            if missing <= 0:
                return holes or [(hole, 0)]
        raise MemoryError(f"no card has {size} bytes")

    def _expand(self, pool: _Pool, size: int) -> Block:
        for hole, mapped in self._holes_for(pool, size):
            if not mapped:  # The free block before it is large enough, though oversize.
                assert hole.previous is not None
                return hole.previous
            self._take(hole)
            if mapped < hole.size:
                self._put(self._split(hole, mapped), _UNMAPPED)
            self.reserved += mapped
            block = self._put(hole, _FREE)
        return block

    def _unmap(self, block: Block) -> None:
        """Gives back the whole pages inside a free block."""
        pool = block.pool
        end = max(pool.unmapped, key=lambda hole: hole.address)
        head = (end.address - block.address) % pool.page_bytes
        pages = (block.size - head) // pool.page_bytes * pool.page_bytes
        if pages <= 0:
            return
        self._take(block)
        middle = self._split(block, head) if head else block
        if pages < middle.size:
            self._put(self._split(middle, pages), _FREE)
        if head:
            self._put(block, _FREE)
        self._put(middle, _UNMAPPED)
        self.reserved -= pages
        self.released += 1

    def _split(self, block: Block, size: int) -> Block:
        """Cuts a used block to `size`, and returns the rest."""
        address, left = block.address + size, block.size - size
        rest = Block(address, left, block.pool, _USED, block.is_expandable, block, block.next)
        if block.next is not None:
            block.next.previous = rest
        block.size, block.next = size, rest
        return rest

    def _take(self, block: Block) -> Block:
        if block.state is _FREE:
            del block.pool.free[bisect_left(block.pool.free, (block.size, block.address))]
        else:
            block.pool.unmapped.remove(block)
        block.state = _USED
        return block

    def _put(self, block: Block, state: _State) -> Block:
        """Gives a used block to its pool, merged with the neighbours that are in that state."""
        if (before := block.previous) is not None and before.state is state:
            self._take(before)
            block = _joined(before, block)
        if (after := block.next) is not None and after.state is state:
            self._take(after)
            block = _joined(block, after)
        block.state, block.freed_at = state, self._allocations
        if state is _FREE:
            insort(block.pool.free, (block.size, block.address, block))
        else:
            block.pool.unmapped.append(block)
        return block


def _joined(first: Block, second: Block) -> Block:
    first.size, first.next = first.size + second.size, second.next
    if second.next is not None:
        second.next.previous = first
    return first


def _reach(block: Block) -> int:
    after = block.next
    return block.size + (after.size if after and after.state is _UNMAPPED else 0)


def _round_up(size: int, grain: int) -> int:
    return -(-size // grain) * grain
