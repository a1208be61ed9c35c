"""What a rule is told about an operator, and how it describes the kernels that CUDA runs for it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.kernels import reduction_buffer

#: How a kernel moves its data, which decides how much of the bandwidth it gets.
Kind = Literal["stream", "strided", "rows", "transpose", "product", "fused"]
#: "split" is float32 by three products in TensorFloat-32.
Precision = Literal["fp64", "fp32", "split", "tf32", "half", "byte"]
#: What an element costs more when neighbouring threads read far apart, as in a transposing copy.
ACROSS = 3
#: The threads of a usual block.
BLOCK = 512


class Kernel(NamedTuple):
    """The work of one kernel, whatever the card's speed."""

    kind: Kind
    size_bytes: float
    #: With the padding of its tiles.
    flops: float = 0.0
    precision: Precision = "fp32"
    #: What else it does, in units of what a strided kernel takes to find and load one element.
    #: The rules' multiples of that are read from single kernels on an H100.
    elements: float = 0
    #: Of a product: the tiles that can be worked on at once.
    tiles: float = math.inf
    #: The shorter side of its tiles.
    width: int = 128
    #: Of a kernel with few threads: the loads that each makes, one after the other.
    loads: float = 0.0
    #: How many such kernels run, one after the other.
    repeats: int = 1
    #: Of a product: its `elements` are only there as its rows cannot be read in vectors.
    is_unaligned: bool = False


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


def one_pass(tensors: Sequence[Tensor], may_cast: bool = False) -> Kernel:
    """Only tensors of one dtype that lie alike in memory, without gaps, are read in vectors."""
    wide = [tensor for tensor in tensors if tensor.numel() > 1]
    layouts = {_layout(tensor) for tensor in wide}
    is_cast = not may_cast and len({t.dtype for t in wide if t.is_floating_point()}) > 1
    if len(layouts) <= 1 and None not in layouts and not is_cast:
        return Kernel("stream", touched(*tensors))
    elements = max(map(Tensor.numel, tensors))
    fastest = {_fastest_axis(tensor) for tensor in tensors if tensor.numel() == elements}
    is_across = len(fastest - {None}) > 1
    return Kernel("strided", touched(*tensors), elements=elements * (ACROSS if is_across else 1))


def _fastest_axis(tensor: Tensor) -> int | None:
    """Counted from the last. None if any is broadcast."""
    axes = [
        (tensor.stride(axis), axis) for axis in range(-tensor.dim(), 0) if tensor.size(axis) > 1
    ]
    stride, axis = min(axes, default=(0, 0))
    return axis if stride else None


def _layout(tensor: Tensor) -> tuple[tuple[int, int], ...] | None:
    axes = tuple((s, n) for s, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1)
    span = sum(stride * (n - 1) for stride, n in axes) + 1
    return axes if span == tensor.numel() else None


def gathering(*tensors: Tensor | None) -> list[Kernel]:
    """The copies that make these contiguous."""
    return [copy_of(t) for t in tensors if t is not None and not t.is_contiguous()]


def copy_of(tensor: Tensor, fastest: int = -1) -> Kernel:
    """Into a tensor without gaps, whose neighbours in memory lie along that axis."""
    each = 1 if _fastest_axis(tensor) in (None, fastest) else ACROSS
    return Kernel("strided", touched(tensor) + tensor.nbytes, elements=tensor.numel() * each)


def summing(source: Tensor, dims: Any, results: Sequence[Tensor], card: Card) -> Iterator[Kernel]:
    """Where many blocks share a sum, the last adds up their totals alone."""
    yield Kernel("stream", touched(source, *results), elements=source.numel() / 4)
    if staging := reduction_buffer.of_tensor(source, dims, card):
        yield Kernel("stream", 0, loads=2 * staging.last_loads)


def precision_of(dtype: torch.dtype, call: Call) -> Precision:
    """What a product of this dtype is computed in. A card without tensor cores for it has fp32."""
    capability, speeds = call.card.capability, call.card.speeds
    has_halves = capability >= ((8, 0) if dtype is torch.bfloat16 else (7, 0))
    if dtype in (torch.float64, torch.complex128):
        return "fp64"
    if dtype.itemsize <= 2 and has_halves and (speeds is None or speeds.fp16):
        return "half" if dtype.itemsize == 2 else "byte"
    return "tf32" if dtype.itemsize >= 4 and call.allows_tf32 and has_tf32(call.card) else "fp32"


def has_tf32(card: Card) -> bool:
    return card.capability >= (8, 0) and (card.speeds is None or bool(card.speeds.tf32))
