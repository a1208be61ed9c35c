"""The memory that a CUDA graph addresses. The graph keeps none of its tensors alive."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_gpubudget.predict.device.redirector import cannot_stand_in
from pytest_gpubudget.predict.fake import NoData, lacks_data

__tracebackhide__ = True

#: Dtype, offset, shape and strides.
_Layout = tuple[torch.dtype, int, tuple[int, ...], tuple[int, ...]]
#: Of all graphs, as that of a backward pass reads what the one of its forward pass has left.
_KNOWN: "weakref.WeakKeyDictionary[Any, Memory]" = weakref.WeakKeyDictionary()


class Memory:
    """One storage. Once that is freed, a substitute holds what a replay writes there."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.original, self.size_bytes = weakref.ref(storage), storage.nbytes()
        self.graphs = 0
        self.substitute: Tensor | None = None
        #: The layout that the substitute stands for as it is.
        self.layout: _Layout | None = None


class Place(NamedTuple):
    """Where an argument or a result lies. Use it with modes turned off."""

    memory: Memory
    layout: _Layout
    is_conjugate: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Place":
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise cannot_stand_in("a CUDA graph of sparse, nested or quantized tensors")
        storage = tensor.untyped_storage()
        memory = _KNOWN.get(storage) or _KNOWN.setdefault(storage, Memory(storage))
        memory.size_bytes = max(memory.size_bytes, storage.nbytes())
        return cls(memory, _layout(tensor), tensor.is_conj())

    def read(self) -> Tensor:
        memory, (dtype, *geometry) = self.memory, self.layout
        if memory.substitute is not None and memory.layout == self.layout:
            tensor = memory.substitute
        else:
            if (storage := memory.original()) is None:
                if memory.substitute is None:
                    memory.substitute = torch.zeros(memory.size_bytes, dtype=torch.uint8)
                storage = memory.substitute.untyped_storage()
            tensor = torch.empty(0, dtype=dtype).set_(storage, *geometry)
        return tensor.conj() if self.is_conjugate else tensor

    def write(self, result: Tensor) -> None:
        memory = self.memory
        stands_for_it = memory.original() is None and _layout(result) == self.layout
        # The state of attention's generator has another shape in a replay.
        if stands_for_it or result.shape != self.layout[2]:
            memory.substitute, memory.layout = result, self.layout
        elif (fake := NoData.current) and (lacks_data(result) or lacks_data(self.read())):
            fake.storages.forget(self.read())
        else:
            self.read().copy_(result)


def _layout(tensor: Tensor) -> _Layout:
    return tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()
