"""Values that are assumed where scores without data choose something, or are compared.

A router has to send each token somewhere, and `generate` has to pick one. Whatever is computed
from such a choice carries its doubt, so that reading it is either named or refused.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.predict.fake import constants
from pytest_gpubudget.predict.fake.reading.readers import name
from pytest_gpubudget.predict.fake.storages import Doubt, Shape, Storages
from pytest_gpubudget.tracking.operators import by_name

ROUTING = "routing, assumed to spread the tokens evenly over the experts"
CHOICES = "choices by score, assumed to be spread evenly and never to end a sequence"

_CHOOSING = {
    *("aten::topk", "aten::sort", "aten::sort.stable", "aten::multinomial"),
    *("aten::argmax", "aten::argmin", "aten::max.dim", "aten::min.dim"),
}
#: What a comparison is taken to give, where nothing tells which branch needs more memory.
_GUESSES = {
    **dict.fromkeys(("gt", "ge", "lt", "le", "ne", "any"), True),
    **dict.fromkeys(("eq", "all", "isin"), False),
}


def result(storages: Storages, func: Any, args: Any, kwargs: dict[str, Any], shapes: Any) -> Any:
    """An operator's result, if values are assumed for it; else None."""
    if func.name() in _CHOOSING:
        given = by_name(func, args, kwargs)
        if isinstance(shapes, Shape):
            return _choose(storages, given, shapes)
        return storages.tensor(shapes[0]), _choose(storages, given, shapes[1])
    operator = func.overloadpacket.__name__
    if operator in _GUESSES and shapes.dtype is torch.bool:
        if operator in ("eq", "ne") and args[0] is args[1]:  # A check for NaN, which finds none.
            return constants.filled(storages, shapes, torch.tensor(operator == "eq"))
        return constants.filled(storages, shapes, torch.tensor(_GUESSES[operator]), Doubt.GUESSED)
    if operator == "_grouped_mm":
        name(ROUTING)
    return None


def _choose(storages: Storages, given: dict[str, Any], shape: Shape) -> Tensor:
    """Each row chooses the candidates after those of the row before, so all are chosen alike."""
    scores, dim = given["self"], given.get("dim", -1)
    if not scores.dim() or 0 in shape.size or not storages.has_room_for(shape.bytes):
        return storages.tensor(shape)
    if dim is None:
        scores, dim = scores.new_empty(1).expand(scores.numel()), 0
    others = list(scores.shape)
    candidates, rows = others.pop(dim), math.prod(others)
    chosen = math.prod(shape.size) // rows
    step = 1 if chosen == candidates else chosen  # Of a sorted row, the first few are taken.
    # Special tokens are at the ends of a vocabulary.
    starts = torch.arange(rows, device="cpu") * step + candidates // 2
    choices = (starts[:, None] + torch.arange(chosen, device="cpu")).remainder_(candidates)
    tensor = torch.empty_strided(shape.size, shape.stride, dtype=shape.dtype, device="cpu")
    tensor.copy_(choices.view(*others, chosen).movedim(-1, dim).reshape(shape.size))
    storages.adopt(tensor, Doubt.ASSUMED)
    return tensor


def none_of_them(storages: Storages, shape: Shape) -> Tensor:
    """`isin`, by which a chosen token is looked for among those that end a sequence."""
    return constants.filled(storages, shape, torch.tensor(False), Doubt.ASSUMED)


def name_if(shapes_depend_on_it: bool) -> None:
    if shapes_depend_on_it:
        name(ROUTING)
