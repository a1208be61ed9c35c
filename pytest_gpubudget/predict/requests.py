"""The requests that CUDA's operators make of the allocator, carried out on its model."""

import os
from collections import Counter
from typing import Any

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict import tuning
from pytest_gpubudget.predict.allocator import Allocator, Block
from pytest_gpubudget.predict.kernels.plan import NO_PLAN, Plan
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking.ledger import Ledger, Line, Storage

#: A storage, and its bytes on CUDA.
Request = tuple[Storage, int]
#: The phase, the stream, and whether the thread is the main one.
At = tuple[str, int, bool]


class Requests:
    """Keeps the allocator and the ledger in step. It sees no tensor, so it can work in arrears."""

    def __init__(self, card: Card, ledger: Ledger) -> None:
        self._card, self._ledger = card, ledger
        self._from_environment = tuning.from_environment(os.environ)
        self.allocator = Allocator(self._from_environment)
        self.tune(self._from_environment)
        self._has_allocated = False
        #: The peaks that are measured, and those that the user's code reads and resets.
        self.mark, self.users_mark = self.allocator.watermark(), self.allocator.watermark()
        #: The allocated peak without cuDNN's workspaces, and at a convolution with its largest.
        self.least_bytes = self.most_bytes = 0
        #: The bytes that the allocator has reserved for the tensors of each line.
        self.reserved_by: Counter[Line] = Counter()
        #: Operators whose memory is not derived.
        self.not_derived: set[str] = set()
        self._workspaces: dict[tuple[str, bool | None, int], Block] = {}
        self._phase, self._stream, self._is_main = "forward", 0, True

    def tune(self, settings: tuning.Tuning) -> None:
        total = self._card.memory_bytes
        self.allocator.tuning = settings
        self.allocator.capacity = min(total - self._card.context_bytes, settings.share * total)

    def reset_peaks(self) -> None:
        self.allocator.reset(self.mark)
        self.reserved_by.clear()
        self.least_bytes = self.most_bytes = self.allocator.allocated
        self._ledger.reset_peak()

    def start_again(self, storages: list[Storage]) -> None:
        """As if these had never been on the card."""
        for storage in storages:
            self._free(storage.block)
            storage.block = None
        self.release_workspaces()
        self.allocator.synchronize()
        self.allocator.empty_cache()
        self.allocator.reset(self.users_mark)
        self.reset_peaks()
        for peak in self._ledger.watchers:
            peak.move(self._ledger.live_bytes, self._ledger.count)
        self.not_derived.clear()
        self._has_allocated = False

    def work_off(self, records: list[tuple[Any, ...]]) -> None:
        """Each is one of the three methods below, and its arguments."""
        for record in records:
            record[0](self, *record[1:])

    def carry_out(self, plan: Plan, new: list[Request], at: At) -> None:
        """Those of one operator."""
        self._phase, self._stream, self._is_main = at
        scratch = list(map(self._allocate, plan.before)) if plan.before else []
        for storage, size in reversed(new) if plan.last_result_first else new:
            old, storage.block = storage.block, self._allocate(size, storage)
            if old is not None:
                self._free(old)
        if plan is NO_PLAN:
            return
        if plan.not_derived:
            self.not_derived.add(plan.not_derived)
        scratch += map(self._allocate, plan.after)
        if (workspace := plan.cudnn_workspace) is not None:
            self.most_bytes = max(self.most_bytes, self.allocator.allocated + workspace.most_bytes)
            with patched(self, "least_bytes", self.least_bytes):
                scratch.append(self._allocate(workspace.likely_bytes))
        if plan.uses_cublas:
            self._need_workspace("cuBLAS")
        while scratch:
            self._free(scratch.pop())
        if plan.lasting:
            self._need_workspace(*plan.lasting)

    def decide(self, result: Storage, source: Storage, is_gone: bool, at: At) -> None:
        """A result that may be computed in place takes its source's block, if that is gone."""
        if not is_gone:
            self.carry_out(NO_PLAN, [(result, result.counted_bytes)], at)
        elif (block := source.block) is not None:
            result.block, source.block = block, None
            self._ledger.leave(block)
            self._ledger.enter(block, block.size, result)

    def free_all(self, freed: list[Storage]) -> None:
        for storage in freed:
            self._free(storage.block, storage.was_collected)

    def release_workspaces(self) -> None:
        while self._workspaces:
            self._free(self._workspaces.popitem()[1])

    def _need_workspace(self, library: str, size: int | None = None) -> None:
        """One for each thread and stream. On a GPU, backward has a thread of its own."""
        key = library, None if self._phase == "backward" else self._is_main, self._stream
        if key not in self._workspaces:
            size = tuning.cublas_workspace_bytes(self._card, os.environ) if size is None else size
            if block := self._allocate(size):
                self._workspaces[key] = block

    def _begin(self) -> None:
        """CUDA reads its variables at the first allocation, so the test itself may set them."""
        self._has_allocated = True
        if (settings := tuning.from_environment(os.environ)) != self._from_environment:
            self.tune(settings)

    def _allocate(self, size: int, storage: Storage | None = None) -> Block | None:
        if not size:
            return None
        if not self._has_allocated:
            self._begin()
        allocator = self.allocator
        reserved = allocator.reserved
        block = allocator.allocate(size, self._stream)
        if allocator.reserved > reserved and storage is not None and storage.site.line:
            self.reserved_by[storage.site.line] += allocator.reserved - reserved
        if allocator.allocated > self.least_bytes:
            self.least_bytes = allocator.allocated
        self._ledger.enter(block, block.size, storage)
        self._ledger.mark_peak(self._phase)
        return block

    def _free(self, block: Block | None, was_collected: bool = False) -> None:
        if block is not None:
            self._ledger.leave(block, was_collected)
            self.allocator.free(block)
