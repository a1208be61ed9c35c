"""Triton's kernels in compiled code, which Inductor cannot launch without a GPU.

Each launch becomes one operator of ours, so the graph stays whole, as it does on a card.
"""

import inspect
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from pytest_gpubudget.predict.device.triton_kernels.launching import may_write
from pytest_gpubudget.tracking import internals

_SCHEMA = "_triton_kernel(Tensor(a!)[] written, Tensor[] read, Scalar[] numbers, str key) -> ()"
#: By the key in a graph: the arguments of the launch, with a `_Slot` for each that varies.
_LAUNCHES: dict[str, Any] = {}


class _Slot:
    """A position in one of the operator's three lists."""

    def __init__(self, which: int, index: int) -> None:
        self.which, self.index = which, index


@contextmanager
def recognised() -> Iterator[None]:
    """Around one compile. Told that Triton has no device, it would trace the launcher's Python."""
    truth, asking = internals.find("has_triton"), inspect.getfile(internals.find("VariableBuilder"))

    def has_triton(*args: Any, **kwargs: Any) -> bool:
        if sys._getframe(1).f_code.co_filename == asking and "triton" in sys.modules:
            return True
        return bool(truth(*args, **kwargs))

    with (
        internals.replaced("has_triton", has_triton),
        internals.replaced("decompose_custom_triton_ops", False),
    ):
        yield


def is_a_launch(target: object) -> bool:
    return target is internals.triton_kernel_wrapper_mutation


def as_an_operator(given: dict[str, Any]) -> tuple[Any, tuple[Any, ...]]:
    """The target and the arguments of the node that stands for a launch."""
    kernel = internals.kernel_side_table.get_kernel(given["kernel_idx"])
    source = (kernel if hasattr(kernel, "src") else kernel.fn).src
    lists: tuple[list[fx.Proxy], ...] = [], [], []
    written = {id(value) for name, value in given["kwargs"].items() if may_write(source, name)}

    def slot_for(value: fx.Proxy) -> _Slot:
        is_a_tensor = isinstance(value.node.meta["example_value"], Tensor)
        which = int(id(value) not in written) if is_a_tensor else 2
        lists[which].append(value)
        return _Slot(which, len(lists[which]) - 1)

    _define()
    _LAUNCHES[key := uuid.uuid4().hex] = internals.tree_map_only(fx.Proxy, slot_for, given)
    return torch.ops.gpubudget._triton_kernel.default, (*lists, key)


def _launch(written: list[Tensor], read: list[Tensor], numbers: list[Any], key: str) -> None:
    lists: tuple[list[Any], ...] = written, read, numbers
    given = internals.tree_map_only(_Slot, lambda at: lists[at.which][at.index], _LAUNCHES[key])
    internals.triton_kernel_wrapper_mutation_dense(**given)


@cache
def _define() -> torch.library.Library:
    library = torch.library.Library("gpubudget", "FRAGMENT")
    library.define(_SCHEMA)
    library.impl("_triton_kernel", _launch, "CPU")
    torch.library.register_fake("gpubudget::_triton_kernel", lambda *_: None, lib=library)
    return library
