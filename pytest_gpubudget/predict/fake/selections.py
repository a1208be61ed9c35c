"""Operators whose values decide how many elements they give, such as indexing by a mask.

Where the values are not known, a library is given every element, which needs the most memory.
The user's own code is refused.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.predict.fake import assumed
from pytest_gpubudget.predict.fake.reading import readers
from pytest_gpubudget.predict.fake.storages import Doubt, Shape, Storages

__tracebackhide__ = True


def positions(storages: Storages, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The indices, with each mask as the positions that it selects."""
    found: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype is not torch.bool:
            found.append(index)
        elif (doubt := storages.doubt(index)) <= Doubt.ASSUMED:
            assumed.name_if(doubt is Doubt.ASSUMED)
            found += index.nonzero().unbind(1)
        else:
            if (fill := storages.fill_of(index)) is None:
                _selecting_all("selecting by a mask")
            count = index.numel() if fill is None or fill else 0
            found += [storages.tensor(_dense(torch.int64, count))] * index.dim()
    return found


def largest(operator: str, given: dict[str, Any]) -> Any:
    """The shapes of the largest result that it could give; None if there is no such bound."""
    source: Any = given.get("self")
    if operator == "nonzero":
        shapes: Any = Shape((source.numel(), source.dim()), (1, source.numel()), torch.int64)
    elif operator == "masked_select":
        count = torch.broadcast_shapes(source.shape, given["mask"].shape).numel()
        shapes = _dense(source.dtype, count)
    elif operator in ("_unique2", "unique_consecutive") and given.get("dim") is None:
        shapes = (
            _dense(source.dtype, source.numel()),
            _dense(torch.int64, *(source.shape if given["return_inverse"] else (0,))),
            _dense(torch.int64, source.numel() if given["return_counts"] else 0),
        )
    else:
        return None
    _selecting_all(f"aten::{operator}")
    return shapes


def packed(storages: Storages, source: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    """A packed sequence and its batch sizes, which follow from the lengths alone."""
    outline = torch.zeros(source.shape[:2], device="cpu")
    rows, sizes = torch.ops.aten._pack_padded_sequence(outline, lengths, batch_first)
    storages.adopt(sizes, Doubt.NONE)
    return storages.tensor(_dense(source.dtype, len(rows), *source.shape[2:])), sizes


def _selecting_all(what: str) -> None:
    if (reader := readers.find()).is_users:
        readers.refuse(what)
    readers.name(f"the selection at {reader.place}, assumed to take every element")


def _dense(dtype: torch.dtype, *size: int) -> Shape:
    return Shape.of(torch.empty(size, dtype=dtype, device="meta"))
