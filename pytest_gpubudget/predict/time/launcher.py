"""Turns what a test does on the predicted device into launches, for the timeline and counters."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.model.gpu_time import BLOCKING, GRAPHS, Launching
from pytest_gpubudget.predict.composites import higher_order
from pytest_gpubudget.predict.device import pinning
from pytest_gpubudget.predict.time import flex
from pytest_gpubudget.predict.time.accounts import Placed
from pytest_gpubudget.predict.time.kernel import Kernel, touched
from pytest_gpubudget.predict.time.launches import Invocation, Launch, Launches
from pytest_gpubudget.predict.time.timeline import GpuSteps
from pytest_gpubudget.predict.time.traffic import Traffic
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.ledger import Use
from pytest_gpubudget.tracking.operators import Operator, are_ordinary, tensors_in
from pytest_gpubudget.tracking.tracker import Tracker

_FUSED = "fused by torch.compile"
_WAITED = "called a synchronizing CUDA operation"
_COPIES = {"_to_copy", "copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
#: Their kernels take a number from the host, even if it is given as a tensor.
_READING_NUMBERS = {"masked_fill", "index_fill", "linspace", "logspace"}
#: These change a tensor's description, or answer from it.
_NO_KERNEL = {
    *("is_same_size", "is_set_to", "is_pinned", "record_stream", "resize_", "resize_as_"),
    *("_has_compatible_shallow_copy_type", "_assert_tensor_metadata", "_assert_scalar", "sym_size"),
    *("new_empty_strided", "empty_permuted", "_efficientzerotensor", "unsafe_split"),
    *("unsafe_split_with_sizes", "wait_tensor", "_wrap_tensor_autograd"),
}


class Launcher:
    """Prices a tracker's operators, copies and waits while a measurement counts steps."""

    #: As `torch.cuda.set_sync_debug_mode` sets it: 1 warns of each wait, and 2 raises.
    debug_mode = 0

    def __init__(self, card: Card, tracker: Tracker) -> None:
        self.launches = Launches(card)
        #: The usual pricing, which has nothing more to say once a call's launch is known.
        self.by_shape = self.launches.of_operator
        #: The convolutions for which cuDNN has searched.
        self._searched: set[tuple[Kernel, ...]] = set()
        self._pass_over = lru_cache(1024)(self.launches.of_one_pass)
        self._is_replaying = False
        self._readers: list[GpuSteps] = []
        self._work, self._origins, self._backlog = tracker.work, tracker.origins, tracker.backlog
        self._ledger, self._tracker = tracker.ledger, tracker
        self.add = tracker.backlog.queue(self._account)
        self.traffic = Traffic(self.launches, self._ledger, self._arrive)

    def steps(self) -> GpuSteps:
        return GpuSteps(self.launches, self._readers)

    def pricing(self, operator: Operator) -> Callable[[Invocation], Launch | None] | None:
        """What gives the launch of a call on the device; None if the operator never has one."""
        if operator.name in _NO_KERNEL:
            return None
        if "c10d" in (operator.label or "") or (operator.label or "").startswith("_dtensor"):
            return self.traffic.of_collective
        if operator.reads_from is None or torch.Tag.inplace_view in operator.func.tags:
            return None
        if operator.name in _COPIES:
            return self._copy
        if operator.name.removesuffix("_") in _READING_NUMBERS:
            return self._reading_numbers
        if operator.name == "where":
            return self._sending_numbers
        if operator.name in ("convolution", "convolution_backward"):
            return self._convolving
        if operator.name.startswith("_flex_attention"):
            return self._attending
        return self._indexing if operator.name in _INDEXING else self.by_shape

    def _copy(self, seen: Invocation) -> Launch | None:
        if not seen.inputs:  # It converts a number.
            return None
        (_, source), (target, storage) = seen.inputs[-1], seen.outputs[0]
        if (is_there := source.counted_bytes >= 0) == (storage.counted_bytes >= 0):
            return self.by_shape(seen)
        label = "copy to the host" if is_there else "copy to the device"
        waits = not seen.given["non_blocking"]
        if is_there and not waits and seen.operator.name == "_to_copy":
            pinning.marked(target)  # torch makes it so.
        if not target.numel():
            return None
        is_pinned = pinning.is_pinned((storage if is_there else source)())
        copy = self.launches.of_transfer(label, target.nbytes, waits, is_pinned)
        return self.traffic.beside(copy, storage)

    def crossing(self, seen: Invocation) -> Launch | None:
        """The launch of a call whose result is on the host."""
        if seen.operator.label == "c10d::barrier":  # NCCL's runs on the card, which is waited for.
            return self.launches.of_wait("barrier")
        is_copied = seen.operator.name in _COPIES and seen.inputs and seen.outputs
        if is_copied and are_ordinary(seen.args) and seen.inputs[-1][1].counted_bytes >= 0:
            return self._copy(seen)
        return None

    def _convolving(self, seen: Invocation) -> Launch:
        """A first step has only new shapes, so a search counts from the second."""
        launch = self.by_shape(seen)
        is_searching = internals.get_cudnn_benchmark() and internals.get_cudnn_enabled()
        if is_searching and launch.kernels not in self._searched:
            self._searched.add(launch.kernels)
            is_cudnns = any(kernel.kind == "product" for kernel in launch.kernels)
            if is_cudnns and all(reader.has_a_step for reader in self._readers):
                self._happened(self.launches.of_search(launch))
        return launch

    def _attending(self, seen: Invocation) -> Launch:
        """Calls of equal shapes may have other masks."""
        given = higher_order.arguments(*seen.args)
        given["share"] = flex.share_of(given["block_mask"])
        return self.launches.priced(seen, given)

    def _indexing(self, seen: Invocation) -> Launch:
        """A mask on the host is counted there, and its indices follow without a wait."""
        indices = self._ledger.look_at(tensors_in(seen.args[1]))
        masks = [storage for index, storage in indices if index.dtype is torch.bool]
        for index, storage in indices:
            if storage.counted_bytes < 0 and index.dtype is not torch.bool:
                self.transfer("copy to the device", index.nbytes)
        values = self._ledger.look_at(seen.args[2:3])
        # One number that is written under one mask is a masked fill.
        is_a_fill = len(masks) == 1 and any(each.numel() == 1 for each, _ in values)
        if not is_a_fill:
            self._move_numbers(values, from_the_card=False)
            if any(storage.counted_bytes >= 0 for storage in masks):
                self.wait(seen.operator.label or seen.operator.name)
        return self.by_shape(seen)

    def _reading_numbers(self, seen: Invocation) -> Launch:
        numbers = self._ledger.look_at(map(seen.given.get, ("value", "start", "end")))
        self._move_numbers(numbers, from_the_card=True)
        return self.by_shape(seen)

    def _sending_numbers(self, seen: Invocation) -> Launch:
        self._move_numbers(seen.inputs, from_the_card=False)
        return self.by_shape(seen)

    def _move_numbers(self, numbers: list[Use], from_the_card: bool) -> None:
        label = "copy to the host" if from_the_card else "copy to the device"
        for number, storage in numbers:
            if (storage.counted_bytes >= 0) == from_the_card:
                self.transfer(label, number.nbytes)

    def _arrive(self, collective: Launch) -> None:
        self._backlog.catch_up()
        for reader in self._readers:
            reader.wait_for(collective)

    def transfer(self, label: str, size_bytes: int) -> None:
        """A copy over the bus that no operator shows, and that the host waits for."""
        if size_bytes:
            self._happened(self.launches.of_transfer(label, size_bytes))

    def fused(self, kernel: object, args: Sequence[Any]) -> None:
        """A kernel that Inductor has generated, as one pass over its tensors."""
        if self._work.readers:
            with internals.DisableTorchFunction():
                self._happened(self._pass_over(_FUSED, touched(*tensors_in(args))))

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """The kernels inside are those of a CUDA graph, which the host launches as one."""
        self._happened(self.launches.of_a_graph)
        self._backlog.catch_up()
        with patched(self, "_is_replaying", True):
            yield
            self._backlog.catch_up()

    def wait(self, label: str, is_debugged: bool = True) -> None:
        self._happened(self.launches.of_wait(label, is_debugged))

    def flush(self, segments: int) -> None:
        for launch in self.launches.of_flush(segments):
            self._happened(launch)

    def doubt(self, what: str) -> None:
        """Names work that no operator shows."""
        self._happened(_doubtful(what))

    def debug(self, launch: Launch | None) -> None:
        if self.debug_mode and launch and launch.is_debugged:
            if self.debug_mode == 2:
                raise RuntimeError(_WAITED)
            warnings.warn(_WAITED, stacklevel=1)

    def _happened(self, launch: Launch) -> None:
        self.debug(launch)
        if self._work.readers:
            site = self._origins.site_of(sys._getframe(1), of_operator=True)
            line = site.line or self._origins.line_behind_backward()
            phase, lone = self._origins.phase(), self._tracker.lone_step
            if lone is None or lone.includes(site, phase):
                self.add((launch, line, site.module, phase))

    def _account(self, placed: list[Placed]) -> None:
        if self._is_replaying or os.environ.get(BLOCKING) == "1":
            manner: Launching = GRAPHS if self._is_replaying else BLOCKING
            placed = [(each[0].launched(manner), *each[1:]) for each in placed]
        for reader in self._readers:
            reader.add(placed)
        by_line = self._work.by_line
        for launch, line, _, _ in placed:
            if launch.counts:
                for counter, amount in launch.counts.items():
                    by_line[counter, line] += amount


def _doubtful(what: str) -> Launch:
    launch = Launch(what, 0.0, {})
    launch.not_derived = what
    return launch
