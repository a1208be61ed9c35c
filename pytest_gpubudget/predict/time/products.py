"""The kernels of matrix products, fused attention and cuDNN's RNNs."""

import math
from collections.abc import Iterator
from functools import partial

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.kernels.plan import parts, round_up
from pytest_gpubudget.predict.kernels.products import suits_cublas
from pytest_gpubudget.predict.kernels.recurrent import sizes_of
from pytest_gpubudget.predict.time.kernel import (
    Call,
    Kernel,
    Precision,
    copy_of,
    has_tf32,
    precision_of,
    rule,
    touched,
)

#: The side of the smallest tile that is worth its loads, and the depth of one step along a sum.
_TILE, _STEP = 32, 16
#: The elements in the tile that large products use, and the least depth of a sum that is split.
_LARGE_TILE, _SPLIT_DEPTH = 128 * 128, 512
#: From here on, only kernels written for the card reach its tensor cores' rate. Older ones take
#: this many times as long.
_HOPPER, _OLDER = (9, 0), 1.4
_OLDER_TILE = (128, 256)
#: By an RNN's gates: few threads sum its biases' gradients, and each waits so often for a row.
_LOADS_FOR_A_BIAS = {1: 0.015, 3: 0.15, 4: 0.04}


def product(
    rows: int, columns: int, depth: int, batch: int, size_bytes: float, precision: Precision
) -> Kernel:
    """`batch` products of a rows × depth matrix and a depth × columns one."""
    if min(rows, columns) == 1:  # A matrix and a vector need no tiles.
        return Kernel("rows", size_bytes)
    padded = batch * round_up(rows, _TILE) * round_up(columns, _TILE)
    tiles = padded / _LARGE_TILE * max(1, depth / _SPLIT_DEPTH)
    width = min(round_up(min(rows, columns), _TILE), 128)
    flops = 2 * padded * round_up(depth, _STEP)
    return Kernel("product", size_bytes, flops, precision, tiles=tiles, width=width)


@rule("mm", "addmm", "_addmm_activation", "bmm", "baddbmm", "addbmm", "_int_mm", "_scaled_mm")
def _matrices(call: Call) -> Iterator[Kernel]:
    has_term = "beta" in call.given
    left, right = call.inputs[has_term : has_term + 2]
    result = call.outputs[0]
    yield from (copy_of(matrix) for matrix in (left, right) if not suits_cublas(matrix))
    size_bytes = touched(left, right, result)
    if has_term and call.inputs[0].dim() > 1:  # Only a bias is added by the product's own kernel.
        yield Kernel("stream", touched(call.inputs[0], result))
        size_bytes += touched(result)
    batch, (rows, depth) = math.prod(left.shape[:-2]), left.shape[-2:]
    kernel = product(
        rows, right.shape[-1], depth, batch, size_bytes, precision_of(left.dtype, call)
    )
    pitches = (max(m.stride()[-2:]) * m.element_size() for m in (left, right, result))
    if kernel.precision in ("fp32", "fp64") or (grain := math.gcd(16, *pitches)) == 16:
        yield kernel
        return
    # They fall back to older kernels, in which each tile loads its operands in small pieces.
    columns, (height, width) = right.shape[-1], _OLDER_TILE
    loaded = depth * (rows * parts(columns, width) + columns * parts(rows, height)) + rows * columns
    pieces = batch * loaded * left.element_size() / grain
    slower = _OLDER if call.card.capability >= _HOPPER else 1
    yield kernel._replace(flops=kernel.flops * slower, elements=pieces / 2, is_unaligned=True)


@rule("_grouped_mm", "_scaled_grouped_mm")
def _experts(call: Call) -> Iterator[Kernel]:
    """The groups share out one of the dimensions, so together they are about one product."""
    left, right = call.inputs[:2]
    batch = len(left) if left.dim() == right.dim() == 3 else 1
    size_bytes, precision = touched(left, right, *call.outputs), precision_of(left.dtype, call)
    yield product(left.shape[-2], right.shape[-1], left.shape[-1], batch, size_bytes, precision)


def attention(
    flops: float, size_bytes: float, precision: Precision, tiles: float, card: Card
) -> Kernel:
    """Whatever torch's setting, float32 is split into TensorFloat-32 where the card has that."""
    if precision in ("fp32", "tf32"):
        precision = "split" if has_tf32(card) else "fp32"
    is_older = precision == "split" and card.capability >= _HOPPER
    return Kernel("fused", size_bytes, flops * (_OLDER if is_older else 1), precision, tiles=tiles)


ATTENTION = {
    f"_scaled_dot_product_{backend}_attention{suffix}": backend
    for backend in ("flash", "efficient", "cudnn")
    for suffix in ("", "_backward")
}


def fused_attention(backend: str, call: Call, share: float = 1) -> Iterator[Kernel]:
    """Forward has two products. Backward has five, as it works out the scores again."""
    query, key, is_backward = call.given["query"], call.given["key"], "out" in call.given
    precision = precision_of(query.dtype, call)
    side = 128 if precision == "half" and backend != "efficient" else 64
    queries = math.prod(query.shape[:-2]) * round_up(query.shape[-2], side)
    keys = round_up(key.shape[-2], side)
    # Under a causal mask, blocks over the diagonal are skipped.
    scores = share * queries * ((keys + side) // 2 if call.given["is_causal"] else keys)
    flops = (
        2
        * (5 if is_backward else 2)
        * scores
        * round_up(query.shape[-1], 32 if backend == "flash" else 64)
    )
    slower = 1.0
    if precision == "half":
        # The memory-efficient kernel has about half the rate of flash attention.
        slower = 2 if backend == "efficient" else 1
        slower *= _OLDER if backend != "cudnn" and call.card.capability >= _HOPPER else 1
    size_bytes = touched(*call.inputs, *call.outputs)
    kernel = attention(flops * slower, size_bytes, precision, queries / side, call.card)
    # Each score has its exponential, and under dropout a random number. Each row is set up once.
    elements = (0.12 * scores + 40 * queries) * (3 if is_backward else 1)
    yield kernel._replace(elements=elements + 0.4 * scores * bool(call.given["dropout_p"]))
    if is_backward:  # One kernel before it, and one that casts the query's gradient.
        yield Kernel("stream", 7 * query.numel(), repeats=2)


for _name, _backend in ATTENTION.items():
    rule(_name)(partial(fused_attention, _backend))


def _packed_attention(backend: str, call: Call) -> Iterator[Kernel]:
    """Their lengths are values. Equal ones take the least time."""
    given = call.given
    count = max(1, len(given["cum_seq_q" if backend == "flash" else "cu_seqlens_q"]) - 1)
    dense = {"is_causal": given.get("is_causal", given.get("custom_mask_type"))}
    for name in ("query", "key"):
        tokens, heads, width = given[name].shape[-3:]
        shape = count, heads, parts(tokens, count), width
        dense[name] = given[name].new_empty(shape, device="meta")
    return fused_attention(backend, call._replace(given=given | dense))


PACKED = {
    f"_{backend}_attention_{way}": backend
    for backend in ("flash", "efficient")
    for way in ("forward", "backward")
}
for _name, _backend in PACKED.items():
    rule(_name)(partial(_packed_attention, _backend))


@rule("_rnn", "_rnn_backward")
def _recurrence(call: Call) -> Iterator[Kernel]:
    """For each layer, one product of all its inputs, and then two kernels for each time step.

    In a narrow layer, one block of threads takes a sequence through all of its steps instead.
    """
    source, given = call.given["input"], call.given
    rows, precision = math.prod(source.shape[:-1]), precision_of(source.dtype, call)
    steps, sizes = len(given["batch_sizes"]) or len(source), sizes_of(given)
    matrices = [weight for weight in given["weights"] if weight.dim() == 2]
    for_each_layer = len(matrices) // (given["num_layers"] * (1 + given["bidirectional"]))
    for index, weight in enumerate(matrices):
        outputs, inputs = weight.shape
        size_bytes = rows * (outputs + inputs) * source.element_size()
        at_once = product(rows, outputs, inputs, 1, size_bytes + weight.nbytes, precision)
        if "above" in given:  # The weight's gradient waits for no step.
            yield at_once
        if index % for_each_layer == 0:
            yield at_once
            continue
        if (
            "above" in given and index == 1
        ):  # The other layers' run beside it, on their own streams.
            yield Kernel("stream", size_bytes, loads=rows * _LOADS_FOR_A_BIAS[sizes.gates])
        if sizes.is_persistent:
            waves = parts(sizes.batch, call.card.multiprocessors)
            yield Kernel("stream", size_bytes, loads=steps * waves * (1 + weight.numel() / 2**14))
            continue
        in_a_step = size_bytes / steps + weight.nbytes
        each = product(-(-rows // steps), outputs, inputs, 1, in_a_step, precision)
        yield each._replace(repeats=steps)
        yield Kernel("stream", 3 * size_bytes / steps, repeats=steps)
