"""Finding out, while the test's objects are alive, whether memory leaks and what holds it."""

import gc
import itertools
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_gpubudget.measure.owners import LeakOwner, owner_of
from pytest_gpubudget.model.details import LEAKING_HOST_BYTES, Leak, Sample
from pytest_gpubudget.stats import trend
from pytest_gpubudget.tracking import frames, internals
from pytest_gpubudget.tracking.ledger import Ledger, Line, Storage
from pytest_gpubudget.tracking.modes import unseen
from pytest_gpubudget.tracking.nodes import MOST as DEEPEST
from pytest_gpubudget.tracking.storages import buffers_of

#: The host's heap is not exact. Growth is noticed from this much a step.
_LEAST_HOST_BYTES = LEAKING_HOST_BYTES // 4
#: A graph is kept if nodes from this share of the later steps can still be reached.
_KEPT = 0.9
#: Finding a holder searches the heap several times.
_SUSPECTS = 5


class Counts(NamedTuple):
    """When a sample was taken: autograd's count of nodes, and the ledger's of storages."""

    nodes: int
    storages: int


def device_growth(samples: Sequence[Sample]) -> float | None:
    """Bytes a step. The count of allocations shows a small leak among batches of varying size."""
    if (rate := trend.rise([(s.step, s.live_bytes) for s in samples])) is not None:
        return rate
    return 0.0 if _has_more_tensors(samples) else None


def _has_more_tensors(samples: Sequence[Sample]) -> bool:
    return trend.rise([(s.step, s.allocations or 0) for s in samples]) is not None


class _Suspect(NamedTuple):
    #: Weak, so that the search for its holder does not find this.
    tensor: weakref.ref[Tensor]
    line: Line | None
    #: What is left of its like from the later steps.
    size_bytes: int = 0


class LeakFinder:
    """Looks for a leak and its owner. Without a ledger, as on a GPU, no line is known."""

    def __init__(self, ledger: Ledger | None, device: torch.device) -> None:
        self._ledger = ledger
        self._device = device
        #: The latest suspects, up to the first whose holder has no limit.
        self._found: list[tuple[_Suspect, LeakOwner]] = []

    def examine(
        self, samples: Sequence[Sample], counts: Sequence[Counts], has_ended: bool
    ) -> Leak | None:
        if len(samples) < trend.LEAST_POINTS:
            return None
        on_device, on_host = device_growth(samples), self._host_growth(samples)
        is_growing = on_device is not None or on_host is not None
        with unseen():
            nodes, suspects = self._kept_graph(counts, is_growing)
            if not nodes and not is_growing:
                return None
            if not nodes and on_device is None and (on_host or 0) < LEAKING_HOST_BYTES:
                return Leak("host", on_host, is_faint=True)
            suspects = suspects or self._most_kept(counts, on_device is not None)
        if suspects or not has_ended:
            self._found = _with_holders(suspects)
        later = samples[len(samples) // 4 :]
        steps = later[-1].step - later[0].step
        leak = Leak("host", on_host) if on_device is None else Leak("device", on_device or None)
        leak = replace(leak, nodes_per_step=round(nodes / steps, 1))
        if not self._found:  # Sizes that vary can rise by chance, but hardly in every step.
            falls = any(a.live_bytes > b.live_bytes for a, b in itertools.pairwise(later))
            # With a ledger, a tensor that is made longer is a suspect. This is a longer batch.
            is_replaced = self._ledger is not None and not _has_more_tensors(samples)
            return None if on_device is not None and (falls or is_replaced) else leak
        suspect, holder = self._found[-1]
        if holder.is_bounded:
            return None
        if suspect.size_bytes and (on_device == 0 or len(self._found) > 1):
            leak = replace(leak, bytes_per_step=suspect.size_bytes / steps)
        if suspect.line is not None:
            line, source = frames.place(*suspect.line), frames.source(*suspect.line)
            leak = replace(leak, line=line, source=source)
        return replace(leak, holder=holder.text, is_cycle=holder.is_cycle)

    def _host_growth(self, samples: Sequence[Sample]) -> float | None:
        shared = self._device.type == "cpu"  # The device's tensors are in the same heap.
        points = [(s.step, s.heap_bytes - shared * s.live_bytes) for s in samples if s.heap_bytes]
        return trend.rise(points, _LEAST_HOST_BYTES)

    def _storage(self, tensor: Tensor) -> Storage | None:
        if self._ledger is None or (buffer := next(buffers_of(tensor), None)) is None:
            return None
        return self._ledger.storages.get(id(buffer.owner))

    def _kind(self, tensor: Tensor) -> Any:
        """What made it, or else what it looks like."""
        storage = self._storage(tensor)
        return (storage.site.line, storage.operator) if storage else (tensor.shape, tensor.dtype)

    def _suspect(self, tensor: Tensor, size_bytes: int = 0) -> _Suspect:
        storage = self._storage(tensor)
        return _Suspect(weakref.ref(tensor), storage.site.line if storage else None, size_bytes)

    def _kept_graph(self, counts: Sequence[Counts], is_growing: bool) -> tuple[int, list[_Suspect]]:
        """The nodes of the later steps, if they are still there, and what reaches most steps."""
        if self._ledger is None:
            candidates = _all_tensors() if is_growing else []
        else:
            storages = (held[2] for held in list(self._ledger.live.values()))
            candidates = [storage.tensor() for storage in storages if storage and storage.tensor]
        roots = [tensor for tensor in candidates if tensor is not None and tensor.grad_fn]
        roots.sort(key=lambda tensor: internals.sequence_nr_of(tensor.grad_fn)())
        bounds = [each.nodes for each in counts[len(counts) // 4 :]]
        reached: dict[Any, set[int]] = defaultdict(set)
        seen: set[Any] = set()
        nodes = 0
        for root in roots:
            stack, samples = [(root.grad_fn, 0)], reached[self._kind(root)]
            while stack:
                node, depth = stack.pop()
                if node is not None and node not in seen and depth < DEEPEST:
                    seen.add(node)
                    stack += [(earlier, depth + 1) for earlier, _ in node.next_functions]
                    if bounds[0] <= (number := internals.sequence_nr_of(node)()) < bounds[-1]:
                        samples.add(bisect_right(bounds, number))
                        nodes += 1
        if len(set().union(*reached.values())) < _KEPT * (len(bounds) - 1):
            return 0, []
        # Of those that reach as far, the last is the one that is held: it holds the others.
        most = max(map(len, reached.values()))
        kind = [kind for kind, samples in reached.items() if len(samples) >= _KEPT * most][-1]
        return nodes, [self._suspect(next(root for root in roots if self._kind(root) == kind))]

    def _most_kept(self, counts: Sequence[Counts], on_device: bool) -> list[_Suspect]:
        """The lines that have tensors left from the most steps."""
        bounds = [each.storages for each in counts[len(counts) // 4 :]]
        groups: dict[Any, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        joined = set()
        for index, tensor in enumerate(_all_tensors()):
            if self._ledger is None:
                if (tensor.device == self._device) == on_device:
                    groups[self._kind(tensor)][index].append(tensor)
            elif (storage := self._storage(tensor)) and bounds[0] < storage.number <= bounds[-1]:
                groups[storage.site.line][bisect_right(bounds, storage.number - 1)].append(tensor)
                joined |= {storage.site.line} if storage.is_extended else set()
        ranked = []
        for kind, by_sample in groups.items():
            # One tensor that is made longer in each step is a leak too.
            if kind in joined or 2 * len(by_sample) >= len(bounds):
                size = sum(
                    t.numel() * t.element_size() for each in by_sample.values() for t in each
                )
                ranked.append((len(by_sample), self._suspect(by_sample[min(by_sample)][0], size)))
        ranked.sort(key=lambda pair: (-pair[0], -pair[1].size_bytes))
        return [suspect for _, suspect in ranked[:_SUSPECTS]]


def _with_holders(suspects: list[_Suspect]) -> list[tuple[_Suspect, LeakOwner]]:
    found = []
    for suspect in suspects:
        if suspect.tensor() is not None:
            found.append((suspect, owner_of([suspect.tensor()])))
            if not found[-1][1].is_bounded:
                break
    return found


def _all_tensors() -> list[Any]:
    return [thing for thing in gc.get_objects() if type(thing) is Tensor and not thing.is_nested]
