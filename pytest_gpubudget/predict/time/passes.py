"""The kernels that only pass over memory: element-wise ones, copies and lookups."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pytest_gpubudget.predict.kernels.cudnn import is_channels_last
from pytest_gpubudget.predict.kernels.plan import parts
from pytest_gpubudget.predict.kernels.reducing import CHUNK
from pytest_gpubudget.predict.time.kernel import (
    BLOCK,
    Call,
    Kernel,
    gathering,
    one_pass,
    rule,
    touched,
)

#: How many tensors the arguments of one foreach kernel hold, and how many chunks.
_LISTED, _CHUNKS = 144, 320
#: So few blocks leave the card partly idle at the end of each kernel, and get this share of it.
_FILLED = 0.9
#: The most tokens whose gradients are added up without a sort.
_UNSORTED = 3072
#: The threads that share the work where each index names a single number.
_WARP = 32
#: The mode of a bag whose gradient goes to one row.
_MAXIMUM = 2
SCATTERS = (
    *("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_fill"),
    *("index_put", "_index_put_impl", "_unsafe_index_put"),
)


def elementwise(call: Call) -> Iterator[Kernel]:
    """The rule of any operator that has no other."""
    yield one_pass([*call.inputs, *call.outputs])


def listed(call: Call) -> Iterator[Kernel]:
    """The rule of foreach operators and fused optimizers, which give back nothing in place.

    One block of threads works through each chunk, however few chunks there are.
    """
    first = next(each for each in call.given.values() if isinstance(each, list | tuple))
    written = call.outputs or first
    if "exp_avgs" in call.given:
        written = [*first, *call.given["exp_avgs"], *call.given["exp_avg_sqs"]]
    read = {id(tensor): tensor for tensor in call.inputs}.values()
    sizes = [tensor.numel() for tensor in first]
    chunks = sum(parts(size, CHUNK) for size in sizes)
    kernels = max(parts(len(call.inputs), _LISTED), parts(chunks, _CHUNKS))
    size_bytes = sum(tensor.nbytes for tensor in (*read, *written)) / kernels / _FILLED
    loads = min(max(sizes, default=0), CHUNK) / BLOCK / 2
    yield Kernel("stream", size_bytes, loads=loads, repeats=kernels)


@rule("fill", "zero", "zeros", "ones", "full", "arange", "linspace", "eye", "scalar_tensor")
@rule("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
@rule("rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "normal", "uniform")
@rule("bernoulli", "random", "exponential")
def _filling(call: Call) -> Iterator[Kernel]:
    yield Kernel("stream", touched(*call.outputs))


@rule("copy", "_to_copy")
def _copy(call: Call) -> Iterator[Kernel]:
    """Of the casts, only that from float32 to 16 bits has a kernel with vectors."""
    source, target = call.inputs[-1], call.outputs[0]
    is_narrowed = (source.element_size(), target.element_size()) == (4, 2)
    yield one_pass([target, source], may_cast=is_narrowed)


@rule("slice_backward", "select_backward", "diagonal_backward", "constant_pad_nd")
@rule("as_strided_backward", "unfold_backward")
def _embedding_in_zeros(call: Call) -> Iterator[Kernel]:
    if call.inputs[0].shape == call.outputs[0].shape:  # Nothing is padded.
        yield from elementwise(call)
        return
    yield from _filling(call)
    yield Kernel("strided", 2 * call.inputs[0].nbytes, elements=call.inputs[0].numel())


@rule("cat", "stack")
def _joining(call: Call) -> Iterator[Kernel]:
    is_strided = not all(t.is_contiguous() or is_channels_last(t) for t in call.inputs)
    elements = 1.5 * call.outputs[0].numel() * is_strided
    yield Kernel("rows", touched(*call.inputs, *call.outputs), elements=elements)


@rule("roll")
def _rolling(call: Call) -> Iterator[Kernel]:
    """One axis after the other."""
    source, axes = call.inputs[0], len(call.given["shifts"])
    yield from gathering(source)
    yield Kernel("strided", 2 * source.nbytes, elements=1.75 * source.numel(), repeats=axes)


@rule("embedding", "gather", "index", "index_select", "take", "_unsafe_index")
def _lookup(call: Call) -> Iterator[Kernel]:
    """It reads only as much as it returns."""
    result = call.outputs[0]
    yield Kernel("strided", 2 * result.nbytes + touched(*call.inputs[1:]), elements=result.numel())


@rule(*SCATTERS)
def _scattering(call: Call) -> Iterator[Kernel]:
    """In place, it touches only what the indices name. For a fixed order, it sorts them."""
    target, *rest = call.inputs
    if call.outputs[0] is not target:
        yield Kernel("stream", 2 * target.nbytes)
    is_a_fill, loads = not any(name in call.given for name in ("src", "source", "values")), 0.0
    if call.given.get("accumulate") or (
        torch.are_deterministic_algorithms_enabled() and not is_a_fill
    ):
        indices = call.given.get("indices") or [call.given["index"]]
        count = max(index.numel() for index in indices if index is not None)
        yield from _sorting_indices(count, passes=parts(target.numel().bit_length(), 8))
        if call.given.get("accumulate"):
            loads = _duplicates(target, indices)
        elif "alpha" in call.given and target.dim():  # `index_add` becomes that.
            loads = _duplicates(target, [None] * (call.given["dim"] % target.dim()) + indices)
    elements = max(map(Tensor.numel, rest), default=0)
    size_bytes = touched(*rest) + 2 * elements * target.element_size()
    yield Kernel("strided", size_bytes, elements=elements, loads=loads)


def _duplicates(target: Tensor, indices: Sequence[Tensor | None]) -> float:
    """The least that the commonest index occurs. One warp adds its rows, one after the other."""
    named = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in named.values()):
        return 0
    count = math.prod(torch.broadcast_shapes(*(index.shape for index in named.values())))
    places = math.prod(target.shape[axis] for axis in named)
    return count / max(1, places) / (_WARP if places == target.numel() else 1)


def _sorting_indices(count: int, passes: int) -> Iterator[Kernel]:
    """About a dozen short kernels check, number and group them, around a radix sort."""
    yield Kernel("stream", 8 * count, repeats=12)
    yield Kernel("rows", 32 * count, loads=12, repeats=passes)


@rule("embedding_dense_backward")
def _embedding_backward(call: Call) -> Iterator[Kernel]:
    """Of a few tokens, each block goes through all, a warp's worth at a time."""
    yield from _filling(call)
    if is_sorted := (count := call.given["indices"].numel()) > _UNSORTED:
        yield from _sorting_indices(count, passes=8)
    yield Kernel("rows", 3 * touched(call.inputs[0]), loads=0 if is_sorted else 3 * count / _WARP)


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _bagging(call: Call) -> Iterator[Kernel]:
    """It reads the rows that are named, and not the table."""
    table, count, bags = call.given["weight"], call.given["indices"].numel(), call.outputs[0]
    elements = count * table.shape[1]
    size_bytes = elements * table.element_size() + bags.nbytes
    yield Kernel("strided", size_bytes, elements=elements, loads=count / max(1, len(bags)))


@rule("_embedding_bag_backward", "_embedding_bag_dense_backward")
def _bagging_backward(call: Call) -> Iterator[Kernel]:
    above, count = call.inputs[0], call.given["indices"].numel()
    yield from _filling(call)
    if call.given["mode"] != _MAXIMUM:
        yield from _sorting_indices(count, passes=8)
        yield Kernel("rows", count * above.shape[1] * above.element_size())
