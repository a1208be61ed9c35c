"""Turns what a test does on the predicted device into launches, for the timeline and counters."""

import sys
from typing import Any

import torch

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.time.launches import Launch, Launches
from pytest_gpubudget.predict.time.timeline import GpuSteps
from pytest_gpubudget.tracking import collectives
from pytest_gpubudget.tracking.ledger import Line, Use
from pytest_gpubudget.tracking.operators import Operator, are_ordinary, by_name, tensors_in
from pytest_gpubudget.tracking.tracker import Tracker

_COPIES = {"_to_copy", "copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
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

    def steps(self) -> GpuSteps:
        return GpuSteps(self.launches, self._readers)

    def pricing(self, operator: Operator) -> Any:
        """What gives the launch of a call on the device; None if the operator never has one."""
        if "c10d" in (operator.label or "") or (operator.label or "").startswith("_dtensor"):
            return self._collective
        if operator.reads_from is None or operator.name in _NO_KERNEL:
            return None
        if torch.Tag.inplace_view in operator.func.tags:
            return None
        if operator.name in _COPIES:
            return self._copy
        return self._indexing if operator.name in _INDEXING else self.launches.of_operator

    def _copy(
        self, operator: Operator, args: Any, kwargs: Any, result: Any, *uses: list[Use]
    ) -> Launch | None:
        (_, source), (target, storage) = uses[0][-1], uses[1][0]
        if (is_there := source.counted_bytes >= 0) == (storage.counted_bytes >= 0):
            return self.launches.of_operator(operator, args, kwargs, result, *uses)
        label = "copy to the host" if is_there else "copy to the device"
        waits = not by_name(operator.func, args, kwargs)["non_blocking"]
        return self.launches.of_transfer(label, target.nbytes, waits) if target.numel() else None

    def crossing(
        self, operator: Operator, args: Any, kwargs: Any, result: Any, *uses: list[Use]
    ) -> Launch | None:
        """The launch of a call whose result is on the host."""
        is_copied = operator.name in _COPIES and uses[0] and uses[1] and are_ordinary(args)
        if is_copied and uses[0][-1][1].counted_bytes >= 0:
            return self._copy(operator, args, kwargs, result, *uses)
        return None

    def _indexing(
        self, operator: Operator, args: Any, kwargs: Any, result: Any, *uses: list[Use]
    ) -> Launch:
        for index, storage in self._ledger.look_at(tensors_in(args[1])):
            if storage.counted_bytes < 0:
                self.transfer("copy to the device", index.nbytes)
        return self.launches.of_operator(operator, args, kwargs, result, *uses)

    def _collective(self, operator: Operator, args: Any, kwargs: Any, *_: Any) -> Launch | None:
        """DDP and FSDP hide theirs behind other work. Tensor parallelism has to wait."""
        if (found := collectives.collective_of(operator.func, args, kwargs)) is None:
            return None
        is_in_a_layer = operator.func.namespace in collectives.FUNCTIONAL
        is_sharded = found.kind in ("all_gather", "reduce_scatter")
        overlaps = not is_in_a_layer and (is_sharded or self._origins.phase() == "backward")
        return self.launches.of_collective(found.kind, found.ranks, found.bytes_sent, overlaps)

    def transfer(self, label: str, size_bytes: int) -> None:
        """A copy over the bus that no operator shows, and that the host waits for."""
        if size_bytes:
            self._happened(self.launches.of_transfer(label, size_bytes, waits=True))

    def wait(self, label: str) -> None:
        self._happened(self.launches.of_wait(label))

    def flush(self, segments: int) -> None:
        self._happened(self.launches.of_flush(segments))

    def doubt(self, what: str) -> None:
        """Names work that no operator shows."""
        self._happened(_doubtful(what))

    def _happened(self, launch: Launch) -> None:
        if self._work.readers:
            site = self._origins.site_of(sys._getframe(1))
            line = site.line or self._origins.line_behind_backward()
            self._backlog.append((self.account, (launch, line, site.module, self._origins.phase())))

    def account(self, launch: Launch, line: Line | None, layer: str | None, phase: str) -> None:
        for reader in self._readers:
            reader.add(launch, line, layer, phase)
        for counter, amount in launch.counts.items():
            self._work.by_line[counter, line] += amount


def _doubtful(what: str) -> Launch:
    launch = Launch(what, 0.0, {})
    launch.not_derived = what
    return launch
