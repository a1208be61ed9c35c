"""A number without a value. It can be summed, averaged and logged, but not decided by."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

from pytest_gpubudget.predict.fake.reading import branches, escapes, readers
from pytest_gpubudget.system.patching import added
from pytest_gpubudget.tracking import internals

__tracebackhide__ = True

#: A NaN that is told from others by its low bits, which arithmetic keeps.
_NAN_BITS = bytes.fromhex("7ff8000067707562")
_NAN: float = struct.unpack(">d", _NAN_BITS)[0]


class Unknown(float):
    """What `.item()` gives. It prints as `nan`, and passes a check for NaN."""

    def __new__(cls, *_: object) -> Unknown:
        return super().__new__(cls, 1.0)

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
        if (guess := getattr(float, name)(self, *others)) is NotImplemented:
            return guess
        if others and (math.isinf(others[0]) or (others[0] is self and name in _EQUALITIES)):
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


@contextmanager
def in_math() -> Iterator[None]:
    """`math` reads a float's bits without asking it, as for a perplexity."""
    answers: dict[str, Callable[[], Any]] = {
        **dict.fromkeys(("exp", "log", "log2", "log10", "sqrt", "pow", "fabs"), Unknown),
        **dict.fromkeys(("isnan", "isinf"), lambda: False),
        "isfinite": lambda: True,
        "isclose": lambda: branches.decide("a decision on .item()", False),
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stand_in = _or_else(getattr(math, name), answer)
            stack.enter_context(internals.known_to_torchscript(stand_in, getattr(math, name)))
            stack.enter_context(added(math, name, stand_in))
        yield
