"""`torch.save` and `torch.load`, for tensors without data."""

import inspect
import os
import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch

from pytest_gpubudget.model.units import MIB
from pytest_gpubudget.predict.fake.checkpoints import stubs
from pytest_gpubudget.predict.fake.checkpoints.guard import Guard
from pytest_gpubudget.predict.fake.reading.unknown import Unknown
from pytest_gpubudget.predict.fake.rebinding import Pair
from pytest_gpubudget.predict.fake.storages import REAL_BYTES, Storages
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.modes import unseen

__tracebackhide__ = True

_PICKLE = "data.pkl"
#: A stub keeps storages up to this size, such as counters and the state of the random numbers,
#: and that much of them in all.
_KEPT_BYTES, _ALL_KEPT_BYTES = 2**13, MIB
#: So much of a real file is read, in small tensors.
_READ_BYTES = 16 * MIB


class Allowance:
    """Decides which tensors of one real file are read."""

    def __init__(self) -> None:
        self._left_bytes = _READ_BYTES

    def takes(self, size_bytes: int, dtype: torch.dtype) -> bool:
        if dtype in (torch.int64, torch.bool):  # Tokens, labels and masks, and never weights.
            return True
        if size_bytes > min(REAL_BYTES, max(self._left_bytes, _KEPT_BYTES)):
            return False
        self._left_bytes -= size_bytes
        return True


def stand_ins(guard: Guard) -> Iterator[Pair]:
    save, load = torch.save, torch.load
    signature = inspect.signature(save)

    @wraps(save)
    def save_without_data(*args: Any, **kwargs: Any) -> None:
        if Storages.current is not None:
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            given = call.arguments
            if save_stub(guard, *list(given.values())[:4]):
                return
            given["f"] = guard.for_saving(given["f"], is_stub=False)
            args, kwargs = call.args, call.kwargs
        save(*args, **kwargs)

    @wraps(load)
    def load_without_data(f: Any, *args: Any, **kwargs: Any) -> Any:
        if Storages.current is None:
            return load(f, *args, **kwargs)
        name = getattr(f, "name", None) if hasattr(f, "read") else f
        with ExitStack() as stack:
            stack.enter_context(torch.serialization.safe_globals([Unknown]))
            if (saved := guard.for_loading(name)) is not name:
                f = saved if name is f else stack.enter_context(open(saved, "rb"))
            kwargs["mmap"] = False  # A mapping of the file would count against `ulimit -d`.
            return load(f, *args, **kwargs)

    yield save, save_without_data
    yield load, load_without_data


def save_stub(
    guard: Guard, saved: Any, file: Any, pickler: Any = pickle, protocol: int = 2
) -> bool:
    """Writes a stub if any tensor in `saved` has no data. Says whether it did."""
    storages, records = Storages.current, []
    assert storages is not None
    recorder = SimpleNamespace(write_record=lambda *record: records.append(record))
    internals.save(saved, recorder, pickler, protocol, False)
    if not any(content in storages for _, content, _ in records):
        return False
    file, room = guard.for_saving(file, is_stub=True), _ALL_KEPT_BYTES
    with internals.open_zipfile_writer(
        os.fspath(file) if hasattr(file, "__fspath__") else file
    ) as to:
        for name, content, size_bytes in records:
            if not name.startswith("data/"):
                to.write_record(stubs.DESCRIPTION if name == _PICKLE else name, content, size_bytes)
            elif content not in storages and size_bytes <= min(_KEPT_BYTES, room):
                to.write_record(name, content, size_bytes)
                room -= size_bytes
    return True


class _Archive:
    """torch's reader of an archive, which leaves the weights in it."""

    def __init__(self, reader: Any, storages: Storages) -> None:
        self._reader, self._storages = reader, storages
        self._allowance = Allowance()
        #: Of the storage that is being loaded.
        self.dtype = torch.uint8

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def get_record(self, name: str) -> Any:
        is_stub = name == _PICKLE and self._reader.has_record(stubs.DESCRIPTION)
        return self._reader.get_record(stubs.DESCRIPTION if is_stub else name)

    def get_record_offset(self, name: str) -> Any:
        """Loading to the meta device asks for it."""
        return self._reader.get_record_offset(name) if self._reader.has_record(name) else 0

    def get_storage_from_record(self, name: str, size_bytes: int, kind: Any) -> Any:
        is_left_out = self._reader.has_record(stubs.DESCRIPTION) and not self.has_record(name)
        if not is_left_out and self._allowance.takes(size_bytes, self.dtype):
            return self._reader.get_storage_from_record(name, size_bytes, kind)
        with unseen():
            empty = torch.empty(0, dtype=torch.uint8, device="cpu")
            return empty.set_(self._storages.new(size_bytes))


def reading_shapes() -> AbstractContextManager[None]:
    load = internals.find("load")

    def load_shapes(reader: Any, map_location: Any, pickler: Any, *a: Any, **k: Any) -> Any:
        if Storages.current is not None:
            reader = _Archive(reader, Storages.current)
            pickler = SimpleNamespace(Unpickler=_telling_dtypes(pickler.Unpickler, reader))
        return load(reader, map_location, pickler, *a, **k)

    return internals.replaced("load", load_shapes)


def _telling_dtypes(unpickler: Any, archive: _Archive) -> Any:
    """Only the pickle knows what a storage holds."""

    class Unpickler(unpickler):  # type: ignore[misc]
        def load(self) -> Any:
            load_storage = self.persistent_load  # type: ignore[has-type]

            def tell_and_load(saved: Any) -> Any:
                archive.dtype = getattr(saved[1], "dtype", torch.uint8)
                return load_storage(saved)

            self.persistent_load = tell_and_load
            return super().load()

    return Unpickler
