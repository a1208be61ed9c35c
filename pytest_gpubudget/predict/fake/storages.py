"""Making storages without data, telling them from others, and resizing and copying them."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage

from pytest_gpubudget.model.errors import CannotPredict
from pytest_gpubudget.model.units import MIB
from pytest_gpubudget.predict.fake import address_space
from pytest_gpubudget.system.patching import added
from pytest_gpubudget.tracking import frames, internals
from pytest_gpubudget.tracking.modes import unseen
from pytest_gpubudget.tracking.storages import buffers_of

__tracebackhide__ = True

#: Results up to this size are really computed, if their inputs have values.
REAL_BYTES = MIB
#: So are larger masks and indices: each up to this size, and all that are alive up to that.
_LARGE_BYTES, _ALL_LARGE_BYTES = 64 * MIB, 512 * MIB
_OWN_ADDRESSES_BYTES = 2**14
_CAN_SWAP = internals.find("swap_data_ptr_") is not None


class Shape(NamedTuple):
    """All that there is to a tensor without data."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Shape:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def bytes(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(*self[:2], strict=True))
        return 0 if 0 in self.size else (last + 1) * self.dtype.itemsize


class Doubt(enum.IntEnum):
    """How far a tensor's values can be trusted. A result is as doubtful as its worst input."""

    #: They are what the code would have computed.
    NONE = 0
    #: They follow from an assumed choice, such as of an expert or a token. Data could give them.
    ASSUMED = 1
    #: Booleans from a comparison of values that are not known.
    GUESSED = 2
    #: There are none.
    NO_DATA = 3


class _Note(weakref.ref[Any]):
    """What is known of a storage that was made or written under `fake=True`."""

    __slots__ = ("doubt", "fill", "is_own", "key", "real_bytes")
    key: int
    doubt: Doubt
    #: It has no data, but each element is known to be this one.
    fill: Tensor | None
    #: It was made in this test, so no other test can read what is written to it.
    is_own: bool
    #: Its share of the memory that large results with values take.
    real_bytes: int


class Storages:
    """Knows which storages of one test have values."""

    #: None outside `fake=True`, and while a fixture that other tests share is set up.
    current: Storages | None = None

    def __init__(self) -> None:
        self._notes: dict[int, _Note] = {}
        self._real_bytes = 0

    def __contains__(self, storage: object) -> bool:
        """Whether it lacks the values that the code would have computed."""
        note = self._notes.get(id(storage))
        return note is not None and note.doubt is not Doubt.NONE

    def _note(self, storage: UntypedStorage) -> _Note:
        if (note := self._notes.get(id(storage))) is None:
            note = self._notes[id(storage)] = _Note(storage, self._drop)
            note.key, note.doubt, note.fill = id(storage), Doubt.NONE, None
            note.is_own, note.real_bytes = False, 0
        return note

    def _drop(self, note: Any) -> None:
        self._notes.pop(note.key, None)
        self._real_bytes -= note.real_bytes

    def _notes_on(self, tensor: Tensor) -> list[_Note]:
        return [note for each in _storages_of(tensor) if (note := self._notes.get(id(each)))]

    def doubt(self, tensor: Tensor) -> Doubt:
        return max([note.doubt for note in self._notes_on(tensor)], default=Doubt.NONE)

    def lacks_data(self, tensor: Tensor) -> bool:
        return self.doubt(tensor) is not Doubt.NONE

    def is_own(self, tensor: Tensor) -> bool:
        return any(note.is_own for note in self._notes_on(tensor))

    def fill_of(self, tensor: Tensor) -> Tensor | None:
        """The one value of a large constant, such as a mask of ones."""
        fills = [note.fill for note in self._notes_on(tensor) if note.fill is not None]
        return fills[0] if fills and fills[0].dtype == tensor.dtype else None

    def add(self, storage: UntypedStorage, doubt: Doubt = Doubt.NO_DATA) -> None:
        note = self._note(storage)
        note.doubt, note.fill = max(note.doubt, doubt), None

    def forget(self, *tensors: Tensor, doubt: Doubt = Doubt.NO_DATA) -> None:
        """What they hold is no longer what the code would have computed."""
        for tensor in tensors:
            for storage in _storages_of(tensor):
                self.add(storage, doubt)

    def has_room_for(self, size_bytes: int) -> bool:
        """Whether one more large result may have values."""
        return size_bytes <= _LARGE_BYTES and self._real_bytes + size_bytes <= _ALL_LARGE_BYTES

    def adopt(self, tensor: Tensor, doubt: Doubt) -> None:
        """Takes note of a new tensor that was really computed."""
        for storage in _storages_of(tensor):
            note = self._note(storage)
            note.is_own, note.doubt = True, max(note.doubt, doubt)
            if not note.real_bytes and storage.nbytes() > REAL_BYTES:
                note.real_bytes = storage.nbytes()
                self._real_bytes += note.real_bytes

    def new(self, size_bytes: int) -> UntypedStorage:
        note = self._note(storage := _untouched(size_bytes))
        note.doubt, note.is_own = Doubt.NO_DATA, True
        return storage

    def tensor(self, shape: Shape, fill: Tensor | None = None) -> Tensor:
        """One without data."""
        storage = self.new(shape.bytes)
        self._note(storage).fill = fill
        with unseen():
            tensor = torch.empty(0, dtype=shape.dtype, device="cpu")
            return tensor.set_(storage, 0, shape.size, shape.stride)

    def know(self, tensor: Tensor, fill: Tensor) -> None:
        """Each element of a new tensor is known to be this one."""
        for storage in _storages_of(tensor):
            note = self._note(storage)
            if storage.nbytes() > REAL_BYTES:
                note.doubt, note.fill = Doubt.NO_DATA, fill
            else:
                torch.empty(0, dtype=fill.dtype, device="cpu").set_(storage).fill_(fill)
                note.doubt = Doubt.NONE

    def spell_out(self, tensor: Tensor) -> None:
        """Gives a large constant its data, if there is room."""
        fill, storage = self.fill_of(tensor), tensor.untyped_storage()
        if fill is not None and _CAN_SWAP and self.has_room_for(storage.nbytes()):
            count = storage.nbytes() // fill.itemsize
            _replace_memory(storage, fill.expand(count).clone().untyped_storage())
            note = self._note(storage)
            note.doubt, note.fill = Doubt.NONE, None
            self.adopt(tensor, Doubt.NONE)


def lacks_data(tensor: Tensor) -> bool:
    """Whether `fake=True` has left it without the values that the code would have computed."""
    with internals.DisableTorchFunction():
        return Storages.current is not None and Storages.current.lacks_data(tensor)


def _storages_of(tensor: Tensor) -> list[Any]:
    """A subclass such as DTensor has those of the tensors that it wraps."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return [each.owner for each in buffers_of(tensor) if not isinstance(each.owner, Tensor)]
    try:
        return [tensor.untyped_storage()]
    except (RuntimeError, ValueError):  # It is sparse or lazy, or one of torch.func's.
        return []


def _untouched(size_bytes: int) -> UntypedStorage:
    with unseen():
        if size_bytes < _OWN_ADDRESSES_BYTES:
            return torch.zeros(size_bytes, dtype=torch.uint8, device="cpu").untyped_storage()
        if _has_to_be_resizable(size_bytes):
            return UntypedStorage(size_bytes, device="cpu")
        return torch.frombuffer(address_space.take(size_bytes), dtype=torch.uint8).untyped_storage()


def _has_to_be_resizable(size_bytes: int) -> bool:
    """An earlier torch can resize only the heap's memory, and FSDP needs that.

    The heap's costs nothing either while it is not touched, but it counts towards limits, and no
    block may be larger than the machine.
    """
    is_a_rank = not _CAN_SWAP and dist.is_available() and dist.is_initialized()
    return is_a_rank and size_bytes < psutil.virtual_memory().total


@contextmanager
def resizable() -> Iterator[None]:
    """A storage's own methods run no operator. FSDP frees and regrows its storages by them."""
    resize = UntypedStorage.resize_
    clone: Any = UntypedStorage.clone

    def resize_without_data(storage: UntypedStorage, size: int) -> Any:
        empty = Storages.current
        is_large = size > max(REAL_BYTES, storage.nbytes()) and storage.device.type == "cpu"
        if empty is None or not (storage in empty or is_large):
            return resize(storage, size)
        if size == storage.nbytes():
            return storage
        if _CAN_SWAP:
            _replace_memory(storage, _untouched(size))
        elif storage.resizable():
            resize(storage, 0)  # So that nothing is copied.
            resize(storage, size)
        else:
            line = frames.users_line()
            raise CannotPredict(f"fake=True needs torch 2.12 to resize this storage, at {line}")
        empty.add(storage)
        return storage

    def clone_without_data(storage: UntypedStorage) -> Any:
        if (empty := Storages.current) is None or storage not in empty:
            return clone(storage)
        return empty.new(storage.nbytes()).copy_(storage)

    with (
        added(UntypedStorage, "resize_", resize_without_data),
        added(UntypedStorage, "clone", clone_without_data),
    ):
        yield


def _replace_memory(storage: UntypedStorage, memory: UntypedStorage) -> None:
    """In place, so that every view of the storage follows."""
    swap = internals.swap_data_ptr_
    swap(storage, UntypedStorage(0, device="cpu"))  # torch swaps only with an empty one.
    swap(storage, memory)
