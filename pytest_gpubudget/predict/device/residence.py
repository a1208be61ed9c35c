"""Which memory would be on the card. It is the same CPU memory either way."""

import itertools
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from torch import Tensor

from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.operators import PLAIN
from pytest_gpubudget.tracking.storages import buffers_of

_MARK = "_gpubudget_placed"
_ORDER = itertools.count(1)

#: What keeps an allocation alive, which is a storage as a rule, and its bytes.
Owned = tuple[Any, int]


class Residence(Protocol):
    """Knows which memory is on the card: the tracer in a measurement, and tags outside one."""

    #: Whether it sees operators, and so places their results by itself.
    follows_operators: bool

    def has(self, owner: object) -> bool: ...

    def was_given(self, owner: object) -> bool:
        """Whether the code put it there, and it is not only budgeted as if it had."""

    def put(self, memory: Iterable[Owned]) -> None: ...

    def receive(self, memory: Iterable[Owned]) -> None:
        """As `put`, for memory that the code has filled on the host."""

    def read_back(self, memory: Iterable[Owned]) -> None:
        """The code reads so many bytes of each, by no operator."""

    def doubt(self, what: str) -> None:
        """Names something on the device whose memory is not derived."""


class Tags:
    """Notes on the memory itself that it is on the card, for what is made outside a measurement."""

    follows_operators = False

    def has(self, owner: object) -> bool:
        return hasattr(owner, _MARK)

    was_given = has

    def put(self, memory: Iterable[Owned]) -> None:
        for owner, _ in memory:
            if not hasattr(owner, _MARK):
                setattr(owner, _MARK, next(_ORDER))

    receive = put

    def read_back(self, memory: Iterable[Owned]) -> None:
        """Outside a measurement nothing is counted."""

    def doubt(self, what: str) -> None:
        """Outside a measurement there is no figure to doubt."""

    def order(self, owner: object) -> int:
        """When it was put there; 0 if it never was."""
        return getattr(owner, _MARK, 0)


TAGS = Tags()


def memory_of(tensor: Tensor) -> list[Owned]:
    """Its memory on the CPU. Call it with torch functions disabled."""
    while internals.is_functorch_wrapped_tensor(tensor):
        tensor = internals.get_unwrapped(tensor)
    is_plain = type(tensor) in PLAIN or torch.nn.parameter.is_lazy(tensor)
    if is_plain and tensor.is_cpu and internals.has_storage(tensor):
        storage = tensor.untyped_storage()
        return [] if internals.is_zerotensor(tensor) else [(storage, storage.nbytes())]
    return [(b.owner, b.size_bytes) for b in buffers_of(tensor) if b.device.type == "cpu"]
