"""The memory behind a tensor."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.internals import is_traceable_wrapper_subclass

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


class Buffer(NamedTuple):
    """One allocation. It lives as long as its owner: a storage, or a tensor that has none."""

    owner: Any
    size_bytes: int
    device: torch.device
    #: If it is a gradient, where that is known: the owner of its tensor's memory.
    gradient_of: Any = None


def buffers_of(tensor: torch.Tensor) -> Iterator[Buffer]:
    parts: list[Any] | None
    if is_traceable_wrapper_subclass(tensor):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
    elif type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        parts = list(vars(tensor).values()) if not _has_data(tensor) else None
    elif tensor.layout in _SPARSE_PARTS:
        with internals.DisableTorchDispatch(), torch.no_grad():
            parts = [getattr(tensor, name)() for name in _SPARSE_PARTS[tensor.layout]]
    else:
        parts = None
    if parts is not None:
        for part in parts:
            if isinstance(part, torch.Tensor):
                yield from buffers_of(part)
    elif tensor.is_mkldnn:
        yield Buffer(tensor, tensor.numel() * tensor.element_size(), tensor.device)
    elif _has_data(tensor):
        storage = tensor.untyped_storage()
        yield Buffer(storage, storage.nbytes(), storage.device)


def _has_data(tensor: torch.Tensor) -> bool:
    """False for meta, fake, lazy and wrapper tensors, whose storage is only a size."""
    try:
        storage = tensor.untyped_storage()
        return storage.device.type != "meta" and storage.data_ptr() != 0
    except (RuntimeError, ValueError):
        return False
