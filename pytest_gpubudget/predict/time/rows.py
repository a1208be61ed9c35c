"""The kernels that work along an axis: reductions, scans, sorts, softmax and norms.

Most give a row to one block of threads, so a few long rows leave the card idle.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pytest_gpubudget.predict.kernels.cudnn import is_channels_last
from pytest_gpubudget.predict.time.kernel import (
    BLOCK,
    Call,
    Kernel,
    Rule,
    gathering,
    one_pass,
    rule,
    summing,
    touched,
)

#: The bytes that the largest block reads at once, in vectors.
_WIDE_BYTES = 1024 * 16


@rule("sort", "_unique2", "unique_dim", "randperm", "mode")
def _sorting(call: Call) -> Iterator[Kernel]:
    """A radix sort moves keys and 64-bit indices once for each byte of a key."""
    keys = (call.inputs or call.outputs)[0]
    width = keys.element_size()
    yield Kernel("rows", 2 * keys.numel() * (width + 8), repeats=width)


@rule("kthvalue", "median", "nanmedian")
def _selecting(call: Call) -> Iterator[Kernel]:
    """A block reads its row once for every two bits. The median of all is read from a sort."""
    source = call.inputs[0]
    if "dim" not in call.given or not source.dim():
        yield from _sorting(call)
        return
    passes, length = 4 * source.element_size(), source.shape[call.given["dim"]]
    elements, loads = passes * source.numel() / 4, passes * length / (2 * BLOCK)
    yield Kernel("rows", touched(source), elements=elements, loads=loads)


@rule("multinomial")
def _drawing(call: Call) -> Iterator[Kernel]:
    """It searches cumulative sums, or checks the weights and takes the top of them with noise."""
    is_searching = call.given["replacement"] and call.given["num_samples"] > 1
    yield Kernel("rows", touched(call.inputs[0]), repeats=5 if is_searching else 8)


def _reading(times: int = 1) -> Rule:
    """For an operator that reads its inputs so many times, in as many kernels."""

    def kernels(call: Call) -> Iterator[Kernel]:
        yield from [Kernel("rows", touched(*call.inputs))] * (times - 1)
        yield Kernel("rows", touched(*call.inputs, *call.outputs))

    return kernels


@rule("sum", "nansum", "mean", "prod", "linalg_vector_norm", "norm")
def _sum(call: Call) -> Iterator[Kernel]:
    return summing(call.inputs[0], call.given.get("dim"), call.outputs, call.card)


rule("var", "std")(_reading())
rule("amax", "amin", "argmax", "argmin", "var_mean", "std_mean", "any", "all")(_reading())
rule("mv", "addmv", "dot")(_reading())
rule("topk")(_reading(times=4))


def _along_an_outer_axis(source: Tensor, dim: int) -> int:
    """The length of an axis that is not the innermost; else 0."""
    is_outer = source.dim() and math.prod(source.shape[dim:][1:]) > 1
    return source.shape[dim] if is_outer else 0


@rule("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")
def _scanning(call: Call) -> Iterator[Kernel]:
    """Along an outer axis, each thread walks all of it. Only a lone row is shared by blocks."""
    source, dim = call.inputs[0], call.given["dim"]
    loads: float = _along_an_outer_axis(source, dim)
    if not loads and source.dim() and source.shape[dim] < source.numel():
        loads = source.shape[dim] / BLOCK
    yield Kernel("rows", touched(source, *call.outputs), loads=loads)


@rule("_softmax", "_log_softmax")
def _softmax(call: Call) -> Iterator[Kernel]:
    """A row that is too long for shared memory is read again."""
    source, dim = call.inputs[0], call.given["dim"]
    is_long = source.dim() and source.shape[dim] * source.element_size() > 2**16
    size_bytes = touched(source, *call.outputs) + is_long * source.nbytes
    yield from gathering(source)
    yield Kernel("rows", size_bytes, loads=_softmax_loads(source, dim, passes=3))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(call: Call) -> Iterator[Kernel]:
    yield from gathering(*call.inputs)
    yield _softmax_gradient(call)


@rule("_softmax_backward_data")
def _softmax_backward(call: Call) -> Iterator[Kernel]:
    """It multiplies the gradient by the output before its kernel runs."""
    yield one_pass([*call.inputs, *call.outputs])
    yield _softmax_gradient(call)


def _softmax_gradient(call: Call) -> Kernel:
    loads = _softmax_loads(call.outputs[0], call.given["dim"], passes=2)
    return Kernel("rows", touched(*call.inputs, *call.outputs), loads=loads)


def _softmax_loads(source: Tensor, dim: int, passes: int) -> float:
    """Along an outer axis, threads share a row only if its neighbours cannot fill a block."""
    if not (length := _along_an_outer_axis(source, dim)):
        return passes * math.prod(source.shape[dim:]) * source.element_size() / _WIDE_BYTES
    neighbours = math.prod(source.shape[dim:][1:])
    return length * (neighbours / 1024 if neighbours <= 64 else 1)


@rule("native_group_norm", "native_group_norm_backward")
def _group_norm(call: Call) -> Iterator[Kernel]:
    """A block sums each group of an image, and in backward each channel."""
    given, elements = call.given, call.inputs[0].numel()
    summed = given["HxW"] * (1 if "grad_out" in given else given["C"] // given["group"])
    yield from gathering(*call.inputs)
    yield Kernel("rows", touched(*call.inputs), elements=elements * 0.75, loads=summed / BLOCK)
    yield Kernel("strided", touched(*call.inputs, *call.outputs), elements=elements)


@rule("native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training")
@rule("native_batch_norm_backward")
def _batch_norm(call: Call) -> Iterator[Kernel]:
    """Statistics take a pass of their own. With channels first, a block takes each channel.

    Only cuDNN's kernels for training read in vectors, and it has none for bfloat16.
    """
    source, is_backward = call.given["input"], "grad_out" in call.given
    is_summing = call.given.get("training") or is_backward
    is_first = source.dim() > 2 and not is_channels_last(source)
    has_vectors = is_summing and source.dtype is not torch.bfloat16
    kernel = Kernel("stream", touched(*call.inputs), elements=source.numel() * (not has_vectors))
    if is_summing and is_first:
        loads = (
            (2 if is_backward else 0.65 if has_vectors else 1)
            * source.numel()
            / source.shape[1]
            / BLOCK
        )
        kernel = kernel._replace(kind="rows", loads=loads)
    if is_summing:
        yield kernel
    yield kernel._replace(size_bytes=touched(*call.inputs, *call.outputs))


@rule(
    "native_layer_norm", "_fused_rms_norm", "native_layer_norm_backward", "_fused_rms_norm_backward"
)
def _layer_norm(call: Call) -> Iterator[Kernel]:
    """A block of threads takes each row, however short. Backward sums for the weights too."""
    source = call.given["input"]
    rows = source.numel() // (length := math.prod(call.given["normalized_shape"]))
    yield from gathering(*call.inputs)
    is_backward = "grad_out" in call.given
    elements = rows * BLOCK * (0.6 if is_backward else 1.1)
    size_bytes = touched(*call.inputs, *call.outputs)
    yield Kernel("rows", size_bytes, elements=elements, loads=length / BLOCK)
    if is_backward:  # Only beyond so many rows do several blocks share a column.
        yield Kernel("stream", touched(*call.inputs), loads=rows / 50 * (rows <= 65536))
