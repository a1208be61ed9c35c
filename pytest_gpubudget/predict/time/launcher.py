"""Turns what a test does on the predicted device into launches, for the timeline and counters."""

import sys
from typing import Any

import torch

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.device import pinning
from pytest_gpubudget.predict.time.launches import Launch, Launches
from pytest_gpubudget.predict.time.timeline import GpuSteps, Placed
from pytest_gpubudget.predict.time.traffic import Traffic
from pytest_gpubudget.tracking.ledger import Use
from pytest_gpubudget.tracking.operators import Operator, are_ordinary, by_name, tensors_in
from pytest_gpubudget.tracking.tracker import Tracker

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

    def __init__(self, card: Card, tracker: Tracker) -> None:
        self.launches = Launches(card)
        self._readers: list[GpuSteps] = []
        self._work, self._origins, self._backlog = tracker.work, tracker.origins, tracker.backlog
        self._ledger = tracker.ledger
        self.add = tracker.backlog.queue(self._account)
        self.traffic = Traffic(self.launches, self._ledger, self._arrive)

    def steps(self) -> GpuSteps:
        return GpuSteps(self.launches, self._readers)

    def pricing(self, operator: Operator) -> Any:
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
        return self._indexing if operator.name in _INDEXING else self.launches.of_operator

    def _copy(
        self, operator: Operator, args: Any, kwargs: Any, result: Any, *uses: Any
    ) -> Launch | None:
        (_, source), (target, storage) = uses[0][-1], uses[1][0]
        if (is_there := source.counted_bytes >= 0) == (storage.counted_bytes >= 0):
            return self.launches.of_operator(operator, args, kwargs, result, *uses)
        label = "copy to the host" if is_there else "copy to the device"
        waits = not by_name(operator.func, args, kwargs)["non_blocking"]
        if is_there and not waits and operator.name == "_to_copy":
            pinning.marked(target)  # torch makes it so.
        is_pinned = pinning.is_pinned((storage if is_there else source)())
        transfer = self.launches.of_transfer
        return transfer(label, target.nbytes, waits, is_pinned) if target.numel() else None

    def crossing(
        self, operator: Operator, args: Any, kwargs: Any, result: Any, *uses: Any
    ) -> Launch | None:
        """The launch of a call whose result is on the host."""
        is_copied = operator.name in _COPIES and uses[0] and uses[1] and are_ordinary(args)
        if is_copied and uses[0][-1][1].counted_bytes >= 0:
            return self._copy(operator, args, kwargs, result, *uses)
        return None

    def _indexing(
        self, operator: Operator, args: Any, kwargs: Any, result: Any, *uses: Any
    ) -> Launch:
        """A mask on the host is counted there, and its indices follow without a wait."""
        indices = self._ledger.look_at(tensors_in(args[1]))
        masks = [storage for index, storage in indices if index.dtype is torch.bool]
        for index, storage in indices:
            if storage.counted_bytes < 0 and index.dtype is not torch.bool:
                self.transfer("copy to the device", index.nbytes)
        values = self._ledger.look_at(args[2:3])
        # One number that is written under one mask is a masked fill.
        is_a_fill = len(masks) == 1 and any(each.numel() == 1 for each, _ in values)
        if not is_a_fill:
            self._move_numbers(values, from_the_card=False)
            if any(storage.counted_bytes >= 0 for storage in masks):
                self.wait(operator.label or operator.name)
        return self.launches.of_operator(operator, args, kwargs, result, *uses)

    def _reading_numbers(
        self, operator: Operator, args: Any, kwargs: Any, result: Any, *uses: Any
    ) -> Launch:
        given = by_name(operator.func, args, kwargs)
        numbers = self._ledger.look_at(given.get(name) for name in ("value", "start", "end"))
        self._move_numbers(numbers, from_the_card=True)
        return self.launches.of_operator(operator, args, kwargs, result, *uses)

    def _sending_numbers(
        self, operator: Operator, args: Any, kwargs: Any, result: Any, *uses: Any
    ) -> Launch:
        self._move_numbers(uses[0], from_the_card=False)
        return self.launches.of_operator(operator, args, kwargs, result, *uses)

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

    def wait(self, label: str) -> None:
        self._happened(self.launches.of_wait(label))

    def flush(self, segments: int) -> None:
        self._happened(self.launches.of_flush(segments))

    def doubt(self, what: str) -> None:
        """Names work that no operator shows."""
        self._happened(_doubtful(what))

    def _happened(self, launch: Launch) -> None:
        if self._work.readers:
            site = self._origins.site_of(sys._getframe(1), of_operator=True)
            line = site.line or self._origins.line_behind_backward()
            self.add((launch, line, site.module, self._origins.phase()))

    def _account(self, placed: list[Placed]) -> None:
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
