"""The staging buffer of a CUDA reduction that needs several thread blocks for each output.

It follows the launch configuration in ATen/native/cuda/Reduce.cuh.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from pytest_gpubudget.model.cards import Card

_WARP, _BLOCK_THREADS, _VECTOR = 32, 512, 4
_LEAST_PER_THREAD, _MOST_PER_THREAD = 16, 256
_LARGEST_OFFSET = 2**31 - 1

#: A size and a stride, in elements.
Axis = tuple[int, int]


class Staging(NamedTuple):
    #: The running totals in the buffer, and the counters of blocks that have finished.
    totals: int
    semaphores: int
    #: How many totals each thread of the last block then reads.
    last_loads: int


def of_tensor(source: Tensor, dims: Any, card: Card) -> Staging | None:
    """For reducing `source` over `dims`, or over all."""
    dims = [dims] if isinstance(dims, int) else dims or range(source.dim())
    if not source.dim():
        return None
    axes = tuple(zip(source.shape, source.stride(), strict=True))
    return _staging(axes, tuple(dim % source.dim() for dim in dims), source.element_size(), card)


@lru_cache(maxsize=1024)
def _staging(
    axes: tuple[Axis, ...], dims: tuple[int, ...], item_bytes: int, card: Card
) -> Staging | None:
    axes = _first_launch(axes, item_bytes)
    reduced = merged(sorted((axes[dim] for dim in dims), key=lambda axis: axis[1]))
    kept = merged([axis for dim, axis in enumerate(axes) if dim not in dims][::-1])
    inputs, outputs = (math.prod(size for size, _ in part) for part in (reduced, kept))
    if not reduced or not inputs * outputs:
        return None

    along_rows = not kept or reduced[0][1] < kept[0][1]
    across, down, vector = (inputs, outputs, 1) if along_rows else (outputs, inputs, 1)
    if along_rows and reduced[0][1] == 1 and len(reduced) == 1 and inputs >= 128:
        across //= _VECTOR
    elif not along_rows and kept[0][1] == 1:
        vector = math.gcd(_VECTOR, kept[0][0], *(stride for _, stride in reduced + kept[1:]))
        across //= vector

    most = _BLOCK_THREADS // vector
    height = min(power_of_two(down), most // min(power_of_two(across), _WARP))
    width = min(power_of_two(across), most // height)
    per_thread = math.ceil(inputs / (width * height if along_rows else height))
    grid = math.ceil(outputs // vector / (1 if along_rows else width))
    full_grid = card.multiprocessors * (card.threads_per_multiprocessor // (width * height))
    if per_thread < _MOST_PER_THREAD or grid > full_grid:
        return None
    blocks = max(
        min(math.ceil(full_grid / grid), math.ceil(per_thread / _LEAST_PER_THREAD)),
        math.ceil(per_thread / _MOST_PER_THREAD),
    )
    if blocks == 1:
        return None
    totals = outputs * blocks * (1 if along_rows else width * vector)
    return Staging(totals, grid, math.ceil(blocks / (width * height if along_rows else height)))


def _first_launch(axes: tuple[Axis, ...], item_bytes: int) -> tuple[Axis, ...]:
    """An input that 32 bits cannot index is halved along its longest extent until they can."""
    parts = list(axes)
    while sum((size - 1) * stride for size, stride in parts) * item_bytes >= _LARGEST_OFFSET:
        dim = max(range(len(parts)), key=lambda dim: (parts[dim][0] - 1) * parts[dim][1])
        parts[dim] = ((parts[dim][0] + 1) // 2, parts[dim][1])
    return tuple(parts)


def merged(axes: Sequence[Axis]) -> list[Axis]:
    """Joins each axis that goes on where the one before it ends. The innermost comes first."""
    joined: list[Axis] = []
    for size, stride in axes:
        if joined and joined[-1][0] * joined[-1][1] == stride:
            joined[-1] = (joined[-1][0] * size, joined[-1][1])
        elif size != 1:
            joined.append((size, stride))
    return joined


def power_of_two(number: int) -> int:
    """The largest that is no larger."""
    return 1 << max(number, 1).bit_length() - 1
