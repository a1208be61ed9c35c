"""What a rule is told about an operator, and how it describes the kernels that CUDA runs for it."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pytest_gpubudget.model.cards import Card

#: How a kernel moves its data, which decides how much of the bandwidth it gets.
Kind = Literal["stream", "strided", "rows", "transpose", "product", "fused"]
Precision = Literal["fp64", "fp32", "tf32", "half", "byte"]


class Kernel(NamedTuple):
    """The work of one kernel, whatever the card's speed."""

    kind: Kind
    size_bytes: float
    #: With the padding of its tiles.
    flops: float = 0.0
    precision: Precision = "fp32"
    #: Of a strided kernel, which works out the place of each.
    elements: int = 0
    #: Of a product: the tiles that can be worked on at once.
    tiles: float = math.inf
    #: The shorter side of its tiles, and whether tensor cores can load its rows in vectors.
    width: int = 128
    is_aligned: bool = True
    #: Of a kernel with few threads: the loads that each makes, one after the other.
    loads: float = 0.0
    #: How many such kernels run, one after the other.
    repeats: int = 1


class Call(NamedTuple):
    """One call of an operator."""

    #: Its arguments by name, and the tensors among those and among its results.
    given: dict[str, Any]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    card: Card
    #: Whether torch lets this operator round float32 to TensorFloat-32.
    allows_tf32: bool


Rule = Callable[[Call], Iterable[Kernel]]
#: By the operator's name, which stands for its in-place form too.
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def touched(*tensors: Tensor | None) -> int:
    """The bytes that a pass over these moves. A broadcast element is read once."""
    return sum(
        math.prod(n for n, stride in zip(t.shape, t.stride(), strict=True) if stride or not n)
        * t.element_size()
        for t in tensors
        if t is not None
    )


def gathering(*tensors: Tensor | None) -> list[Kernel]:
    """The copies that make these contiguous."""
    scattered = (t for t in tensors if t is not None and not t.is_contiguous())
    return [copy_of(tensor) for tensor in scattered]


def copy_of(tensor: Tensor) -> Kernel:
    return Kernel("strided", touched(tensor) + tensor.nbytes, elements=tensor.numel())


def precision_of(dtype: torch.dtype, call: Call) -> Precision:
    """What a product of this dtype is computed in. A card without tensor cores for it has fp32."""
    capability, speeds = call.card.capability, call.card.speeds
    has_halves = capability >= ((8, 0) if dtype is torch.bfloat16 else (7, 0))
    if dtype in (torch.float64, torch.complex128):
        return "fp64"
    if dtype.itemsize <= 2 and has_halves and (speeds is None or speeds.fp16):
        return "half" if dtype.itemsize == 2 else "byte"
    has_tf32 = capability >= (8, 0) and (speeds is None or speeds.tf32)
    return "tf32" if dtype.itemsize >= 4 and call.allows_tf32 and has_tf32 else "fp32"
