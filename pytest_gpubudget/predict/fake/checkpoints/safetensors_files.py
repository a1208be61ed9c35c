"""safetensors' files, for tensors without data. Shapes come from a file's header."""

from __future__ import annotations

import importlib.util
import io
import json
import os
from collections.abc import Iterator
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.predict.fake.checkpoints import stubs, torch_files
from pytest_gpubudget.predict.fake.checkpoints.guard import Guard
from pytest_gpubudget.predict.fake.rebinding import Pair
from pytest_gpubudget.predict.fake.storages import Shape, Storages, lacks_data
from pytest_gpubudget.tracking.modes import unseen

__tracebackhide__ = True

_DTYPE_NAMES = """BOOL=bool U8=uint8 U16=uint16 U32=uint32 U64=uint64 I8=int8 I16=int16 I32=int32
    I64=int64 F16=float16 BF16=bfloat16 F32=float32 F64=float64 C64=complex64 F8_E4M3=float8_e4m3fn
    F8_E5M2=float8_e5m2 F8_E4M3FNUZ=float8_e4m3fnuz F8_E5M2FNUZ=float8_e5m2fnuz
    F8_E8M0=float8_e8m0fnu"""
_DTYPES = {
    code: getattr(torch, name)
    for code, name in (pair.split("=") for pair in _DTYPE_NAMES.split())
    if hasattr(torch, name)
}
_METADATA = "__metadata__"
_MOST_HEADER_BYTES = 10**8  # safetensors' own limit.


def stand_ins(guard: Guard) -> Iterator[Pair]:
    if importlib.util.find_spec("safetensors") is None:
        return
    module = importlib.import_module("safetensors.torch")
    real_open, save_file, save, load = module.safe_open, module.save_file, module.save, module.load

    def safe_open(filename: Any, framework: str, device: Any = "cpu", **kwargs: Any) -> Any:
        if Storages.current is not None and framework in ("pt", "torch", "pytorch"):
            filename = os.fspath(guard.for_loading(filename))
            if stubs.is_stub(filename):
                with open(filename, "rb") as file:  # Given the name, torch would come back here.
                    tensors, metadata = torch.load(file, "cpu", weights_only=True)
                return _Opened(tensors, metadata, device)
            if (header := _header_of(filename)) is not None:
                return _RealFile(filename, *header, Storages.current, device)
        return real_open(filename, framework, device, **kwargs)

    @wraps(save_file)
    def save_without_data(tensors: Any, filename: Any, metadata: Any = None) -> None:
        if Storages.current is None:
            save_file(tensors, filename, metadata)
        elif not _save_stub(guard, tensors, metadata, filename):
            save_file(tensors, guard.for_saving(filename, is_stub=False), metadata)

    @wraps(save)
    def to_bytes(tensors: Any, metadata: Any = None) -> Any:
        is_stub = _save_stub(guard, tensors, metadata, stub := io.BytesIO())
        return stub.getvalue() if is_stub else save(tensors, metadata)

    @wraps(load)
    def from_bytes(data: bytes) -> Any:
        if Storages.current is None or not stubs.begins_a_stub(data):
            return load(data)
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)[0]

    yield real_open, safe_open
    yield save_file, save_without_data
    yield save, to_bytes
    yield load, from_bytes


def _save_stub(guard: Guard, tensors: dict[str, Any], metadata: Any, file: Any) -> bool:
    """Writes one if any tensor has no data. Says whether it did."""
    if not any(isinstance(each, Tensor) and lacks_data(each) for each in tensors.values()):
        return False
    plain = {name: tensor.detach() for name, tensor in tensors.items()}
    return torch_files.save_stub(guard, (plain, metadata), file)


def _header_of(path: str) -> tuple[dict[str, Any], int] | None:
    """It and the offset of the data. None for a file that safetensors had better explain."""
    try:
        with open(path, "rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(size, _MOST_HEADER_BYTES)))
        entries = [entry for name, entry in header.items() if name != _METADATA]
        end = max((entry["data_offsets"][1] for entry in entries), default=0)
        is_known = all(entry["dtype"] in _DTYPES for entry in entries)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return (header, 8 + size) if is_known and os.path.getsize(path) == 8 + size + end else None


class _Opened:
    """What `safe_open` gives."""

    def __init__(self, tensors: dict[str, Tensor], metadata: Any, device: Any) -> None:
        self._tensors, self._metadata, self._device = tensors, metadata, device

    def __enter__(self) -> _Opened:
        return self

    def __exit__(self, *_: object) -> None:
        """No file is held open."""

    def keys(self) -> list[str]:
        return sorted(self._tensors)

    def offset_keys(self) -> list[str]:
        return list(self._tensors)

    def metadata(self) -> Any:
        return self._metadata

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self, name, self._tensors[name])

    def get_tensor(self, name: str) -> Tensor:
        return self.part(name, ...)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self._tensors}

    def part(self, name: str, index: Any) -> Tensor:
        return self._read(name)[index].contiguous().to(self._device)

    def _read(self, name: str) -> Tensor:
        return self._tensors[name]


class _RealFile(_Opened):
    def __init__(
        self, path: str, header: dict[str, Any], start: int, storages: Storages, device: Any
    ) -> None:
        metadata = header.pop(_METADATA, None)
        with unseen():
            tensors = {
                name: torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")
                for name, entry in sorted(header.items(), key=lambda pair: pair[1]["data_offsets"])
            }
        super().__init__(tensors, metadata, device)
        self._path, self._storages = path, storages
        allowance = torch_files.Allowance()
        #: Of the tensors that are read.
        self._offsets = {
            name: start + header[name]["data_offsets"][0]
            for name, tensor in tensors.items()
            if tensor.numel() and allowance.takes(tensor.nbytes, tensor.dtype)
        }

    def _read(self, name: str) -> Tensor:
        shape = Shape.of(self._tensors[name])
        if name not in self._offsets:
            return self._storages.tensor(shape)
        with open(self._path, "rb") as file:
            file.seek(self._offsets[name])
            content = bytearray(file.read(shape.bytes))
        return torch.frombuffer(content, dtype=shape.dtype).view(shape.size)


class _Slice:
    """What `get_slice` gives."""

    def __init__(self, opened: _Opened, name: str, like: Tensor) -> None:
        self._opened, self._name, self._like = opened, name, like

    def get_shape(self) -> list[int]:
        return list(self._like.shape)

    def get_dtype(self) -> str:
        return next(code for code, dtype in _DTYPES.items() if dtype == self._like.dtype)

    def __getitem__(self, index: Any) -> Tensor:
        return self._opened.part(self._name, index)
