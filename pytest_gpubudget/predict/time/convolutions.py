"""The kernels of a convolution. cuDNN's choice among its own is not published."""

import math
from collections.abc import Iterator

from torch import Tensor

from pytest_gpubudget.predict.kernels.cudnn import is_channels_last
from pytest_gpubudget.predict.kernels.plan import round_up
from pytest_gpubudget.predict.time.kernel import Call, Kernel, precision_of, rule, touched
from pytest_gpubudget.predict.time.products import product

#: Tensor cores take channels in multiples of this many bytes.
_VECTOR_BYTES = 16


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


def _one_pass(call: Call, output: Tensor, writes: str) -> Iterator[Kernel]:
    """Each pass is a product in which two of input, weight and output give the third."""
    source, weight, groups = (call.given[name] for name in ("input", "weight", "groups"))
    size_bytes = source.nbytes + weight.nbytes + output.nbytes
    taps, precision = math.prod(weight.shape[2:]), precision_of(weight.dtype, call)
    narrow = source if call.given["transposed"] else output
    positions = narrow.numel() // max(1, narrow.shape[1])
    outputs, inputs = weight.shape[0] // groups, weight.shape[1]
    if groups > 1 and inputs == 1:
        yield Kernel("depthwise", size_bytes, 2 * narrow.numel() * taps)
        return
    if precision in ("half", "tf32"):
        grain = _VECTOR_BYTES // weight.element_size()
        outputs, inputs = round_up(outputs, grain), round_up(inputs, grain)
        if not (is_channels_last(source) or is_channels_last(weight)) and taps > 1:
            yield from (Kernel("transpose", 2 * t.nbytes) for t in (source, weight, output))
    shape = {
        "output": (positions, outputs, inputs * taps),
        "input": (positions, inputs, outputs * taps),
        "weight": (outputs, inputs * taps, positions),
    }[writes]
    yield product(*shape, groups, size_bytes, precision)
