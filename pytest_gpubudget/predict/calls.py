"""Knowing a call again, so that its memory, time and work are worked out once."""

import re
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.ledger import Use
from pytest_gpubudget.tracking.operators import Known, Operator

_REMEMBERED = 4096
_OPERAND = re.compile(r"(List\[|Optional\[)*(Tensor|number)\]*")
_OPTIONS = frozenset({bool, int, float, str, type(None), torch.dtype, torch.memory_format})


class Calls:
    """Two calls are equal if their operator, shapes, strides, dtypes and options are."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Known] = {}

    def find(
        self, operator: Operator, args: Any, kwargs: Any, inputs: list[Use], outputs: list[Use]
    ) -> Known:
        parts: list[Any] = [operator, operator.switch and operator.switch()]
        if operator.reads_options:
            parts += _options(args)
            if kwargs:
                parts += (*kwargs, *_options(kwargs.values()))
        for tensor, _ in inputs:
            parts += tensor.shape, tensor.stride(), tensor.dtype
        for tensor, _ in outputs:
            parts += tensor.shape, tensor.dtype
        if (known := self._known.get(key := tuple(parts))) is None:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            known = self._known[key] = Known()
        return known


def takes_options(operator: Operator) -> bool:
    """Whether it has arguments besides operands. A factor, say, changes no kernel."""
    arguments = internals.schema_of(operator.func).arguments if operator.label else ()
    return not all(_OPERAND.fullmatch(str(each.type)) for each in arguments)


def _options(values: Iterable[Any]) -> list[Hashable]:
    """A tensor, and whatever else must not be kept, leaves only its place."""
    found: list[Hashable] = []
    for value in values:
        if (kind := type(value)) is list or kind is tuple:
            found.append(tuple(_options(value)))
        else:
            found.append(value if kind in _OPTIONS else ...)
    return found
