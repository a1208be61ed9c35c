"""The kernels of a convolution. cuDNN's choice among its own is not published."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pytest_gpubudget.predict.kernels.cudnn import (
    VECTOR_BYTES,
    has_channels_last,
    has_odd_groups,
    is_a_product,
    is_depthwise,
    misplaced,
)
from pytest_gpubudget.predict.kernels.plan import parts, round_up
from pytest_gpubudget.predict.time.kernel import (
    ACROSS,
    Call,
    Kernel,
    copy_of,
    precision_of,
    rule,
    summing,
    touched,
)
from pytest_gpubudget.predict.time.products import product
from pytest_gpubudget.tracking import internals

#: Winograd's algorithm for 3 × 3 filters needs this many times fewer products.
_WINOGRAD = 2.25
#: Each tap of a filter loads the image from the cache again, in pieces of at least so many bytes.
#: So many of those bytes take as long as one strided element.
_PIECE_BYTES, _CACHED_BYTES = 64, 18


@rule("convolution")
def _forward(call: Call) -> Iterator[Kernel]:
    result = call.outputs[0]
    yield from _laying_out(call)
    yield from _one_pass(call, result, "output")
    if call.given["bias"] is not None and not _is_torchs_own(call):
        yield Kernel("strided", 2 * touched(result), elements=result.numel())


@rule("convolution_backward")
def _backward(call: Call) -> Iterator[Kernel]:
    above, (of_input, of_weight, of_bias) = call.given["grad_output"], call.given["output_mask"]
    yield from _laying_out(call)
    if of_input:
        yield from _one_pass(call, above, "input")
    if of_weight:
        yield from _one_pass(call, above, "weight")
    if of_bias:
        yield from summing(above, [0, *range(2, above.dim())], (), call.card)


def _laying_out(call: Call) -> Iterator[Kernel]:
    is_last = has_channels_last(call.given)
    for image in misplaced(call.given, is_last):
        yield copy_of(image, fastest=1 - image.dim() if is_last else -1)


def _is_torchs_own(call: Call) -> bool:
    """cuDNN gets a depthwise convolution only with channels last, or in float16."""
    is_taken = has_channels_last(call.given) or call.given["weight"].dtype is torch.float16
    return is_depthwise(call.given) and not (is_taken and internals.get_cudnn_enabled())


def _depthwise(call: Call, output: Tensor, writes: str, size_bytes: int) -> Kernel:
    """No tensor core helps, so the instructions for each tap set the pace."""
    source, weight = call.given["input"], call.given["weight"]
    taps, plane = math.prod(weight.shape[2:]), math.prod(output.shape[2:])
    if _is_torchs_own(call):
        each = {
            "output": max(2.3 + 0.15 * taps, 0.25 * taps),
            "input": max(6.2, 0.32 * taps),
            "weight": 0.55 * taps * (1 + 64 / plane),
        }[writes]
    else:
        each = 0.03 * taps * weight.element_size()
        if writes == "weight" and weight.element_size() > 2 and taps > 9:
            each = 1.6 * taps  # It has no kernel of its own, and runs as so many groups.
        each *= 2 if writes == "input" else max(call.given["stride"])
    return Kernel(
        "stream", size_bytes, elements=each * (source if writes == "input" else output).numel()
    )


def _one_pass(call: Call, output: Tensor, writes: str) -> Iterator[Kernel]:
    """Each pass is a product in which two of input, weight and output give the third."""
    source, weight, groups = (call.given[name] for name in ("input", "weight", "groups"))
    size_bytes = source.nbytes + weight.nbytes + output.nbytes
    if is_depthwise(call.given):
        yield _depthwise(call, output, writes, size_bytes)
        return
    taps, precision = math.prod(weight.shape[2:]), precision_of(weight.dtype, call)
    narrow = source if call.given["transposed"] else output
    positions = narrow.numel() // max(1, narrow.shape[1])
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]
    if not internals.get_cudnn_enabled():
        in_an_image, images = math.prod(narrow.shape[2:]), len(source) * groups
        yield from _unfolding(call, (outputs, in_an_image, inputs * taps), images)
        return
    if precision in ("half", "tf32"):
        grain = VECTOR_BYTES // weight.element_size()
        outputs, inputs = round_up(outputs, grain), round_up(inputs, grain)
        # Forward, a pointwise filter is a product in any layout.
        if not has_channels_last(call.given) and (
            writes != "output" or not is_a_product(call.given)
        ):
            yield from (Kernel("transpose", 2 * t.nbytes) for t in (source, weight, output))
        elif has_odd_groups(call.given):
            yield from (
                Kernel("strided", 2 * t.nbytes, elements=ACROSS * t.numel())
                for t in (source, output)
            )
    if writes == "input" and not call.given["transposed"]:
        # Each pixel visits all of its taps, also those beyond the edge of an unpadded output.
        pixels = source.numel() // max(1, source.shape[1]) // math.prod(call.given["stride"])
        positions = max(positions, pixels)
    shape = {
        "output": (positions, outputs, inputs * taps),
        "input": (positions, inputs, outputs * taps),
        "weight": (outputs, inputs * taps, positions),
    }[writes]
    kernel = product(*shape, groups, size_bytes, precision)
    if precision in ("half", "tf32") and taps > 1:
        read, written = (outputs, inputs) if writes == "input" else (inputs, outputs)
        row_bytes = max(_PIECE_BYTES, groups * read * weight.element_size())
        loaded_bytes = positions * taps * row_bytes * parts(written, 256)
        kernel = kernel._replace(elements=loaded_bytes / _CACHED_BYTES)
    is_winograd = (
        precision == "fp32" and weight.shape[2:] == (3, 3) and max(call.given["stride"]) == 1
    )
    yield kernel._replace(flops=kernel.flops / _WINOGRAD) if is_winograd else kernel


def _unfolding(call: Call, shape: tuple[int, int, int], images: int) -> Iterator[Kernel]:
    """Without cuDNN, each image and group is unfolded into columns for a product of its own."""
    (outputs, positions, depth), weight = shape, call.given["weight"]
    columns_bytes = positions * depth * weight.element_size()
    if math.prod((*weight.shape[2:], *call.given["stride"])) > 1:
        yield Kernel("strided", columns_bytes, elements=positions * depth, repeats=images)
    size_bytes = columns_bytes + outputs * (positions + depth) * weight.element_size()
    yield product(*shape, 1, size_bytes, precision_of(weight.dtype, call))._replace(repeats=images)
