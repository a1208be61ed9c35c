"""Which of the host's memory would be page-locked. Only that is copied without a wait."""

import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.predict.device.residence import memory_of
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import internals

__tracebackhide__ = True

_MARK = "_gpubudget_pinned"


class _Loader(threading.local):
    #: Its batch is not copied, as a thread of its own does that on a GPU's host.
    is_pinning = False


_LOADER = _Loader()


def is_pinned(owner: object) -> bool:
    return hasattr(owner, _MARK)


def holds(tensor: Tensor) -> bool:
    with internals.DisableTorchFunction():
        return any(is_pinned(owner) for owner, _ in memory_of(tensor))


def marked(tensor: Tensor) -> Tensor:
    with internals.DisableTorchFunction():
        for owner, _ in memory_of(tensor):
            setattr(owner, _MARK, True)
    return tensor


def pin(tensor: Tensor) -> Tensor:
    """As `tensor.pin_memory()`."""
    return marked(tensor if _LOADER.is_pinning or holds(tensor) else tensor.clone())


def for_loaders() -> Iterator[tuple[Any, str, Any]]:
    """A `DataLoader` starts no thread for pinning, which would ask for a device."""
    start, kind = internals.find("get_iterator"), internals.BaseDataLoaderIter
    take = kind.__next__

    def start_unpinned(loader: torch.utils.data.DataLoader[Any]) -> Any:
        with patched(loader, "pin_memory", False):
            batches = start(loader)
        setattr(batches, _MARK, loader.pin_memory)
        return batches

    def take_pinned(batches: Any) -> Any:
        batch = take(batches)
        if not (getattr(batches, _MARK, False) and internals.len_torch_function_stack()):
            return batch
        with patched(_LOADER, "is_pinning", True):
            return internals.pin_memory(batch)

    yield *internals.place("get_iterator"), start_unpinned
    yield kind, "__next__", take_pinned
