"""Large tensors whose elements are all the same. They have no data, and yet a known value.

So `mask.all()` has its true answer for a mask of ones of any length.
"""

from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.predict.fake.shapes import mapped
from pytest_gpubudget.predict.fake.storages import REAL_BYTES, Doubt, Shape, Storages
from pytest_gpubudget.tracking.operators import by_name, tensors_in

#: These take no more than the shape or the dtype of their input.
LIKE = {
    *("zeros_like", "ones_like", "full_like", "empty_like", "rand_like", "randn_like"),
    *("new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided"),
}
_FILLS = {"zeros": 0, "ones": 1, "full": None}
#: Of equal elements, these give what they give of one.
_KEEPING = {"any", "all", "amax", "amin", "_to_copy", "clone"}
_OF_ALL = {"aten::max", "aten::min"}


def result(storages: Storages, func: Any, args: Any, kwargs: dict[str, Any], shape: Any) -> Any:
    """An operator's result, if it is a constant; else None."""
    if not isinstance(shape, Shape) or 0 in shape.size:
        return None
    fill = _fill(storages, func, args, kwargs, shape.dtype)
    return None if fill is None else filled(storages, shape, fill)


def filled(storages: Storages, shape: Shape, fill: Tensor, doubt: Doubt = Doubt.NONE) -> Tensor:
    if shape.bytes > REAL_BYTES:
        return storages.tensor(shape, fill if doubt is Doubt.NONE else None)
    tensor = torch.empty_strided(shape.size, shape.stride, dtype=shape.dtype, device="cpu")
    storages.adopt(tensor.fill_(fill), doubt)
    return tensor


def _fill(
    storages: Storages, func: Any, args: Any, kwargs: dict[str, Any], dtype: torch.dtype
) -> Tensor | None:
    name = func.overloadpacket.__name__
    if (factory := name.removeprefix("new_").removesuffix("_like")) in _FILLS:
        value = by_name(func, args, kwargs).get("fill_value", _FILLS[factory])
        return torch.full((), value, dtype=dtype, device="cpu")
    is_kept = torch.Tag.pointwise in func.tags or name in _KEEPING or func.name() in _OF_ALL
    if not is_kept or torch.Tag.nondeterministic_seeded in func.tags or tensors_in(kwargs.values()):
        return None

    def single(tensor: Tensor) -> Tensor | None:
        if tensor.numel() == 1 and not storages.lacks_data(tensor):
            return tensor
        fill = storages.fill_of(tensor)
        return None if fill is None else fill.reshape([1] * tensor.dim())

    if any(single(tensor) is None for tensor in tensors_in(args)):
        return None
    computed: Tensor = func(*mapped(args, Tensor, single), **kwargs)
    return computed.reshape(())
