"""A number without a value. It can be summed, averaged and logged, but not decided by."""

from __future__ import annotations

import json
import math
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from pytest_gpubudget.predict.fake.reading import branches, escapes, readers
from pytest_gpubudget.predict.fake.rebinding import Pair
from pytest_gpubudget.tracking import internals

__tracebackhide__ = True

#: A NaN that is told from others by its low bits, which arithmetic keeps.
_NAN_BITS = bytes.fromhex("7ff8000067707562")
_NAN: float = struct.unpack(">d", _NAN_BITS)[0]


class Unknown(float):
    """What `.item()` gives. It passes a check for NaN, but that is what C code finds in it."""

    def __new__(cls, *_: object) -> Unknown:
        return super().__new__(cls, _NAN)

    def __format__(self, specification: str) -> str:
        return format(_NAN, specification.replace("d", "f"))

    def __repr__(self) -> str:
        return "nan"

    def __float__(self) -> float:
        return as_plain_float()

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        from pytest_gpubudget.predict.fake.reading import arrays  # It imports this module.

        return arrays.apply(ufunc, method, inputs, kwargs)

    def item(self) -> Unknown:
        """As numpy's scalars have."""
        return self

    def as_integer_ratio(self) -> tuple[int, int]:
        """`statistics` computes with these, and gives its result this type again."""
        return 1, 1

    real = property(item)
    conjugate = item
    __hash__ = float.__hash__


def as_plain_float() -> float:
    """What `float()` gives: NaN, so that it never passes for a result."""
    reader = readers.find()
    fate = escapes.fate_in(reader.frame)
    if fate.decided_at is not None:
        if reader.is_users:
            readers.refuse("a decision on float()", fate.decided_at)
        readers.name(f"the branch after {reader.place}, taken without values")
    return 1.0 if fate.is_checked_for_nan or fate.decided_at else _NAN


def _still_unknown(self: Unknown, other: object = 0) -> Any:
    return self if other is None or isinstance(other, int | float) else NotImplemented


def _comparing(name: str) -> Callable[..., Any]:
    def compare(self: Unknown, *others: Any) -> Any:
        is_itself = bool(others) and others[0] is self and name in _EQUALITIES
        if is_itself and sys._getframe(1).f_code.co_filename == json.encoder.__file__:
            return name == "__ne__"  # So that it writes NaN, which it can read again.
        plain = [1.0 if is_unknown(other) else other for other in others]
        if (guess := getattr(float, name)(1.0, *plain)) is NotImplemented:
            return guess
        if is_itself or (others and abs(plain[0]) == math.inf):
            return guess  # It is so for any finite number.
        return branches.decide("a decision on .item()", guess)

    return compare


def _counting(self: Unknown) -> int:
    readers.refuse("a decision on .item()")


_EQUALITIES = ("__eq__", "__ne__")
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Unknown, f"__{_name}__", _still_unknown)
    setattr(Unknown, f"__r{_name}__", _still_unknown)
for _name in ("neg", "pos", "abs", "round", "floor", "ceil", "trunc"):
    setattr(Unknown, f"__{_name}__", _still_unknown)
for _name in ("bool", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Unknown, f"__{_name}__", _comparing(f"__{_name}__"))
for _name in ("index", "int"):
    setattr(Unknown, f"__{_name}__", _counting)


def is_unknown(value: object) -> bool:
    """Also for the plain float that was made of an unknown one."""
    if type(value) is Unknown:
        return True
    return (
        isinstance(value, float)
        and value != value
        and struct.pack(">d", value)[1:] == _NAN_BITS[1:]
    )


def _or_else(function: Callable[..., Any], answer: Callable[[], Any]) -> Callable[..., Any]:
    @wraps(function)
    def answering(*args: Any, **kwargs: Any) -> Any:
        return answer() if any(map(is_unknown, args)) else function(*args, **kwargs)

    return answering


def _adding(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def add(numbers: Iterable[Any]) -> Any:
        numbers = list(numbers)
        return Unknown() if any(map(is_unknown, numbers)) else function(numbers)

    return add


@contextmanager
def in_math() -> Iterator[list[Pair]]:
    """Stand-ins for `math`, which reads a float's bits without asking it, as for a perplexity."""
    answers: dict[Any, Callable[[], Any]] = {
        **dict.fromkeys((math.exp, math.log, math.log2, math.log10), Unknown),
        **dict.fromkeys((math.sqrt, math.pow, math.fabs), Unknown),
        **dict.fromkeys((math.isnan, math.isinf), lambda: False),
        math.isfinite: lambda: True,
        math.isclose: lambda: branches.decide("a decision on .item()", False),
    }
    pairs: list[Pair] = [(real, _or_else(real, answer)) for real, answer in answers.items()]
    pairs.append((math.fsum, _adding(math.fsum)))
    with ExitStack() as stack:
        for real, stand_in in pairs:
            stack.enter_context(internals.known_to_torchscript(stand_in, real))
        yield pairs
