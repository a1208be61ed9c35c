"""Asking the real kernel how it lays out its results, on inputs of two elements a side.

A meta kernel is often made of other operators, whose layout is not that of the kernel itself.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.predict.fake.storages import Shape
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.operators import tensors_in

_MOST_DIMENSIONS = 10


def can_tell(func: Any, inputs: list[Tensor]) -> bool:
    """Whether the layout is in question, and no argument is a size that would have to shrink."""
    schema = internals.schema_of(func)
    if (
        func.namespace != "aten"
        or schema.is_mutable
        or torch.Tag.nondeterministic_seeded in func.tags
    ):
        return False
    if all(map(_is_plain, inputs)) or not all(map(_can_shrink, inputs)):
        return False
    return torch.Tag.pointwise in func.tags or all(
        "int" not in str(each.real_type).lower() or each.name in ("dim", "dims", "reduction")
        for each in schema.arguments
    )


def _can_shrink(tensor: Tensor) -> bool:
    return tensor.dim() == 1 or (tensor.numel() > 0 and tensor.dim() <= _MOST_DIMENSIONS)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.stride() == _strides(tensor.shape, range(tensor.dim())[::-1])


def of(tensor: Tensor) -> Tensor:
    """Zeros, whose dimensions lie in the same order, with the same gaps and repetitions."""
    sizes, strides = [min(size, 2) for size in tensor.shape], [0] * tensor.dim()
    end = small_end = 1
    for dim in sorted(range(tensor.dim()), key=lambda d: (tensor.stride(d), tensor.size(d))):
        if stride := tensor.stride(dim):
            strides[dim] = small_end + (stride > end)
            if sizes[dim] > 1:
                end, small_end = stride * tensor.size(dim), strides[dim] * 2
    return torch.zeros(small_end, dtype=tensor.dtype, device="cpu").as_strided(sizes, strides)


def laid_out_as(shapes: Any, miniatures: Any) -> Any:
    """The shapes, each with the layout of its miniature."""
    if not isinstance(shapes, Shape):
        is_several = isinstance(shapes, tuple | list)
        return type(shapes)(map(laid_out_as, shapes, miniatures)) if is_several else shapes
    if not tensors_in((miniatures,)) or _ones(miniatures.shape) != _ones(shapes.size):
        return shapes
    if shapes.bytes != math.prod(shapes.size) * shapes.dtype.itemsize:  # It is padded.
        return shapes
    order = sorted(
        range(miniatures.dim()), key=lambda d: (miniatures.stride(d), miniatures.size(d))
    )
    return shapes._replace(stride=_strides(shapes.size, order))


def _ones(sizes: Any) -> list[int]:
    return [min(size, 2) for size in sizes]


def _strides(sizes: Any, innermost_first: Any) -> tuple[int, ...]:
    strides, step = [0] * len(sizes), 1
    for dim in innermost_first:
        strides[dim], step = step, step * max(sizes[dim], 1)
    return tuple(strides)
