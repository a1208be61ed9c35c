"""The kernels of a convolution. cuDNN's choice among its own is not published."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pytest_gpubudget.predict.kernels.cudnn import is_channels_last
from pytest_gpubudget.predict.kernels.plan import round_up
from pytest_gpubudget.predict.time.kernel import Call, Kernel, precision_of, rule, touched
from pytest_gpubudget.predict.time.products import product

#: Tensor cores take channels in multiples of this many bytes.
_VECTOR_BYTES = 16
#: A multiprocessor does this many products in the time of one load.
_LOADING = 4
#: Winograd's algorithm for 3 × 3 filters needs this many times fewer products.
_WINOGRAD = 2.25


@rule("convolution")
def _forward(call: Call) -> Iterator[Kernel]:
    result = call.outputs[0]
    yield from _one_pass(call, result, "output")
    if call.given["bias"] is not None:
        yield Kernel("strided", 2 * touched(result), elements=result.numel())


@rule("convolution_backward")
def _backward(call: Call) -> Iterator[Kernel]:
    above, (of_input, of_weight, of_bias) = call.given["grad_output"], call.given["output_mask"]
    if of_input:
        yield from _one_pass(call, above, "input")
    if of_weight:
        yield from _one_pass(call, above, "weight")
    if of_bias:
        yield Kernel("rows", touched(above))


def _depthwise_cost(call: Call, is_last: bool) -> int:
    """cuDNN has kernels for 16 bits. torch's own load the numbers for each product."""
    weight = call.given["weight"]
    if weight.dtype is torch.float16 or (is_last and weight.element_size() == 2):
        return 1
    # Twice the float32 lanes load no faster, and only the usual filters have unrolled loops.
    return _LOADING * (1 + (call.card.capability >= (8, 6))) * (2 if weight.shape[-1] > 5 else 1)


def _one_pass(call: Call, output: Tensor, writes: str) -> Iterator[Kernel]:
    """Each pass is a product in which two of input, weight and output give the third."""
    source, weight, groups = (call.given[name] for name in ("input", "weight", "groups"))
    size_bytes = source.nbytes + weight.nbytes + output.nbytes
    taps, precision = math.prod(weight.shape[2:]), precision_of(weight.dtype, call)
    narrow = source if call.given["transposed"] else output
    positions = narrow.numel() // max(1, narrow.shape[1])
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]
    is_last = is_channels_last(source) or is_channels_last(weight)
    if groups > 1 and inputs == 1:
        flops = 2 * narrow.numel() * taps * _depthwise_cost(call, is_last)
        yield Kernel("stream" if is_last and writes == "output" else "rows", size_bytes, flops)
        return
    if precision in ("half", "tf32"):
        grain = _VECTOR_BYTES // weight.element_size()
        outputs, inputs = round_up(outputs, grain), round_up(inputs, grain)
        # Forward, a pointwise filter is a product in any layout.
        if not is_last and (taps > 1 or writes != "output"):
            yield from (Kernel("transpose", 2 * t.nbytes) for t in (source, weight, output))
    shape = {
        "output": (positions, outputs, inputs * taps),
        "input": (positions, inputs, outputs * taps),
        "weight": (outputs, inputs * taps, positions),
    }[writes]
    kernel = product(*shape, groups, size_bytes, precision)
    is_winograd = (
        precision == "fp32" and weight.shape[2:] == (3, 3) and max(call.given["stride"]) == 1
    )
    yield kernel._replace(flops=kernel.flops / _WINOGRAD) if is_winograd else kernel
