"""The one account of a test's storages: which are alive, and which were at a peak."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import get_ident
from typing import Any

from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy

from pytest_gpubudget.model.details import Category
from pytest_gpubudget.tracking.internals import is_zerotensor
from pytest_gpubudget.tracking.storages import buffers_of

_BUILT = "_gpubudget_built"
_NO_TENSORS = frozenset({int, float, bool, type(None)})
#: A file and a line.
Line = tuple[str, int]


@dataclass(slots=True, eq=False)
class CallSite:
    """Where an operator was called."""

    module: str | None = None
    #: The user's lines, innermost first, and the first of them.
    stack: tuple[Line, ...] = ()
    line: Line | None = None
    #: It recorded a graph, whose backward pass has not come.
    awaits_backward: bool = False


_UNSEEN = CallSite()


class Storage(weakref.ref[Any]):
    """What is known of one storage, to which it is a weak reference."""

    __slots__ = (
        *("key", "number", "device", "size_bytes", "counted_bytes", "block", "is_inferred"),
        *("site", "category", "operator", "dtype", "shape", "is_extended", "tensor"),
        *("was_collected", "thread", "held_bytes"),
    )
    key: int
    #: In the order in which they were first seen.
    number: int
    #: The type of its device; None if it has no data.
    device: str | None
    #: When it was last seen, and when it was last counted: -1 if it does not count.
    size_bytes: int
    counted_bytes: int
    #: On a predicted GPU: the allocator's block, and whether it is there only as it was needed.
    block: Any
    is_inferred: bool
    #: Its bytes, if it has a block though it is the host's.
    held_bytes: int
    #: Where it came from. Its category may only turn out later.
    site: CallSite
    category: Category
    operator: str
    dtype: object
    shape: tuple[int, ...]
    #: The same line made it from a shorter one, by `cat`.
    is_extended: bool
    #: Its tensor, if that is part of an autograd graph.
    tensor: weakref.ref[Any] | None
    #: Once it has died: whether the garbage collector freed it.
    was_collected: bool
    #: The one in which it was first seen.
    thread: int


#: A tensor with one of its storages.
Use = tuple[Tensor, Storage]
#: Its number, its bytes, and its storage: None for workspaces and scratch.
Allocation = tuple[int, int, Storage | None]


class Peak:
    """A high point. An allocation that is freed is remembered only if it was alive then."""

    __slots__ = ("count", "gone", "size_bytes")

    def __init__(self) -> None:
        self.size_bytes = self.count = 0
        self.gone: list[Allocation] = []

    def move(self, size_bytes: int, count: int) -> None:
        self.size_bytes, self.count = size_bytes, count
        self.gone.clear()


class Ledger:
    """Has a record of each storage that was seen. A back end says which of them count."""

    def __init__(self) -> None:
        self.storages: dict[int, Storage] = {}
        self.live: dict[object, Allocation] = {}
        #: `count` is of the allocations so far, and `seen` of the storages.
        self.live_bytes = self.count = self.seen = 0
        #: Storages die at any moment, so the back end takes them off at the next operator.
        self.freed: list[Storage] = []
        #: Says which of `phases` is under way.
        self.phase: Callable[[], str] = lambda: "forward"
        self.phases = {name: Peak() for name in ("forward", "backward", "optimizer")}
        #: Further peaks, which their owners move back.
        self.watchers: list[Peak] = []
        self.garbage = Garbage()
        #: The test's own.
        self.thread = get_ident()
        #: Storages that an earlier test built, as this one comes upon them.
        self.left_behind: list[object] = []
        #: Sparse, nested and subclass tensors need a closer look, which most tests are spared.
        self.has_seen_unusual = False
        self._on_death = self._note_death

    def look_at(self, values: Iterable[Any]) -> list[Use]:
        """The tensors among an operator's arguments or results. Disable torch functions first."""
        found = []
        for value in values:
            kind = type(value)
            if (kind is Tensor or kind is Parameter) and not value.is_nested:
                try:
                    owner = value.untyped_storage()
                except RuntimeError:  # It is sparse, oneDNN's or one of torch.func's.
                    found += self._look_inside(value)
                    continue
                if (storage := self.storages.get(id(owner))) is None:
                    device = "cpu" if value.is_cpu else None if value.is_meta else value.device.type
                    storage = self._record(owner, None if is_zerotensor(value) else device)
                storage.size_bytes = owner.nbytes()
                found.append((value, storage))
            elif kind is list or kind is tuple:
                if value and type(value[0]) is not int:
                    found += self.look_at(value)
            elif kind not in _NO_TENSORS and isinstance(value, Tensor):
                found += self._look_inside(value)
        return found

    def _look_inside(self, tensor: Tensor) -> list[Use]:
        self.has_seen_unusual = True
        if is_lazy(tensor):
            return [(tensor, self.storage_of(tensor.untyped_storage(), 0, tensor.device.type))]
        return [
            (tensor, self.storage_of(each.owner, each.size_bytes, each.device.type))
            for each in buffers_of(tensor)
        ]

    def storage_of(self, owner: object, size_bytes: int, device: str) -> Storage:
        storage = self.storages.get(id(owner)) or self._record(owner, device)
        storage.size_bytes = size_bytes
        return storage

    def _record(self, owner: object, device: str | None) -> Storage:
        storage = Storage(owner, self._on_death)
        storage.key = key = id(owner)
        storage.number = self.seen = self.seen + 1
        storage.device, storage.thread = device, get_ident()
        storage.counted_bytes, storage.held_bytes = -1, 0
        storage.site, storage.category, storage.operator = _UNSEEN, "inputs", ""
        storage.block = storage.dtype = storage.tensor = None
        storage.is_inferred = storage.is_extended = False
        self.storages[key] = storage
        if hasattr(owner, _BUILT):
            self.left_behind.append(owner)
        return storage

    def _note_death(self, storage: Any) -> None:
        is_known = self.storages.pop(storage.key, None) is not None
        if is_known and (storage.counted_bytes >= 0 or storage.held_bytes):
            storage.was_collected = self.garbage.is_collecting
            self.freed.append(storage)

    def take_freed(self) -> list[Storage]:
        freed, self.freed = self.freed, []
        return freed

    def enter(self, block: object, size_bytes: int, storage: Storage | None) -> None:
        self.count += 1
        self.live_bytes += size_bytes
        self.live[block] = self.count, size_bytes, storage

    def leave(self, block: object, was_collected: bool = False) -> None:
        if (held := self.live.pop(block, None)) is not None:
            number = held[0]
            self.live_bytes -= held[1]
            if was_collected:
                self.garbage.collected_bytes += held[1]
            for peak in self.phases.values():
                if number <= peak.count:
                    peak.gone.append(held)
            for peak in self.watchers:
                if number <= peak.count:
                    peak.gone.append(held)

    def mark_peak(self, phase: str | None = None) -> None:
        live_bytes = self.live_bytes
        if live_bytes > (peak := self.phases[phase or self.phase()]).size_bytes:
            peak.move(live_bytes, self.count)
        for peak in self.watchers:
            if live_bytes > peak.size_bytes:
                peak.move(live_bytes, self.count)

    def reset_peak(self) -> None:
        for peak in self.phases.values():
            peak.move(0, 0)
        self.mark_peak()

    @property
    def highest(self) -> Peak:
        return max(self.phases.values(), key=lambda peak: peak.size_bytes)

    def at(self, peak: Peak) -> list[Allocation]:
        return peak.gone + [held for held in list(self.live.values()) if held[0] <= peak.count]

    def close(self) -> None:
        """What the test built and leaves alive is noted, for a later test that uses it."""
        while self.storages:
            storage = self.storages.popitem()[1]
            is_built = storage.operator and storage.category not in ("gradients", "optimizer state")
            if is_built and (owner := storage()) is not None:
                setattr(owner, _BUILT, True)


def was_built(owner: object) -> bool:
    """Whether an earlier measured test has made it, as a model or as data."""
    return hasattr(owner, _BUILT)


class Garbage:
    """Counts the memory that only the garbage collector frees. When that runs is chance."""

    def __init__(self) -> None:
        self.collected_bytes = 0
        self.is_collecting = False

    @contextmanager
    def watching(self, allocated: Callable[[], int] = lambda: 0) -> Iterator[None]:
        """`allocated` is for a device whose single allocations are not followed."""
        before = 0

        def around_a_collection(phase: str, _: object) -> None:
            nonlocal before
            self.is_collecting = phase == "start"
            if self.is_collecting:
                before = allocated()
            else:
                self.collected_bytes += max(0, before - allocated())

        gc.callbacks.append(around_a_collection)
        try:
            yield
        finally:
            gc.callbacks.remove(around_a_collection)
