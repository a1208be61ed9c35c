"""Making storages without data, telling them from others, and resizing and copying them."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from pytest_gpubudget.model.errors import CannotPredict
from pytest_gpubudget.model.units import MIB
from pytest_gpubudget.predict.fake import address_space
from pytest_gpubudget.system.patching import added
from pytest_gpubudget.tracking import frames, internals

__tracebackhide__ = True

#: Results up to this size are really computed, if their inputs have values.
REAL_BYTES = MIB
_OWN_ADDRESSES_BYTES = 2**14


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


class Storages:
    """The storages of one test that have no data."""

    #: None outside `fake=True`, and while a fixture that other tests share is set up.
    current: Storages | None = None

    def __init__(self) -> None:
        self._empty: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __contains__(self, storage: object) -> bool:
        return id(storage) in self._empty

    def add(self, storage: UntypedStorage) -> None:
        self._empty[id(storage)] = storage

    def lacks_data(self, tensor: Tensor) -> bool:
        return internals.has_storage(tensor) and id(tensor.untyped_storage()) in self._empty

    def forget(self, *tensors: Tensor) -> None:
        """What they hold is no longer what the code would have computed."""
        for tensor in filter(internals.has_storage, tensors):
            self.add(tensor.untyped_storage())

    def new(self, size_bytes: int) -> UntypedStorage:
        self.add(storage := _untouched(size_bytes))
        return storage

    def tensor(self, shape: Shape) -> Tensor:
        with internals.DisableTorchDispatch():
            tensor = torch.empty(0, dtype=shape.dtype, device="cpu")
            return tensor.set_(self.new(shape.bytes), 0, shape.size, shape.stride)


def lacks_data(tensor: Tensor) -> bool:
    """Whether `fake=True` has left it without values."""
    with internals.DisableTorchFunction():
        return Storages.current is not None and Storages.current.lacks_data(tensor)


def _untouched(size_bytes: int) -> UntypedStorage:
    with internals.DisableTorchFunction(), internals.DisableTorchDispatch():
        if size_bytes < _OWN_ADDRESSES_BYTES:
            return torch.zeros(size_bytes, dtype=torch.uint8, device="cpu").untyped_storage()
        return torch.frombuffer(address_space.take(size_bytes), dtype=torch.uint8).untyped_storage()


@contextmanager
def resizable() -> Iterator[None]:
    """A storage's own methods run no operator. FSDP frees and regrows its storages by them."""
    resize, clone = UntypedStorage.resize_, UntypedStorage.clone

    def resize_without_data(storage: UntypedStorage, size: int) -> Any:
        empty = Storages.current
        is_large = size > max(REAL_BYTES, storage.nbytes()) and storage.device.type == "cpu"
        if empty is None or not (storage in empty or is_large):
            return resize(storage, size)
        if size != storage.nbytes():
            _replace_memory(storage, size)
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


def _replace_memory(storage: UntypedStorage, size_bytes: int) -> None:
    """In place, so that every view of the storage follows."""
    if (swap := internals.find("swap_data_ptr_")) is None:
        line = frames.users_line()
        raise CannotPredict(f"fake=True needs torch 2.13 to resize a storage, at {line}")
    swap(storage, UntypedStorage(0, device="cpu"))  # torch swaps only with an empty one.
    swap(storage, _untouched(size_bytes))
