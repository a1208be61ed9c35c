"""What code gets when it reads a tensor that has no values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pytest_gpubudget.model.errors import CannotPredict
from pytest_gpubudget.predict.fake.storages import Storages
from pytest_gpubudget.tracking import frames, internals

__tracebackhide__ = True


def refuse(what: str) -> NoReturn:
    line = frames.users_line()
    raise CannotPredict(f"fake=True gives tensors no values, but {what} needs them, at {line}")


class Unknown(float):
    """What `.item()` gives. It can be logged and averaged, but nothing can be decided by it."""

    def __new__(cls, *_: object) -> Unknown:
        return super().__new__(cls, 1.0)

    def __format__(self, specification: str) -> str:
        return format(float("nan"), specification.replace("d", "f"))

    def __repr__(self) -> str:
        return "nan"

    __hash__ = float.__hash__


def _still_unknown(self: Unknown, other: object = 0) -> Any:
    return self if other is None or isinstance(other, int | float) else NotImplemented


def _decide(name: str) -> Callable[..., Any]:
    def decide(self: Unknown, *others: object) -> Any:
        # An optimizer only picks a step size by it, as Adafactor does.
        if not frames.caller((frames.OWN,)).startswith(frames.TORCH + "optim"):
            refuse("a decision on .item()")
        return getattr(float, name)(self, *others)

    return decide


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Unknown, f"__{_name}__", _still_unknown)
    setattr(Unknown, f"__r{_name}__", _still_unknown)
for _name in ("neg", "pos", "abs", "round"):
    setattr(Unknown, f"__{_name}__", _still_unknown)
for _name in ("bool", "lt", "le", "gt", "ge", "eq", "ne", "index", "int"):
    setattr(Unknown, f"__{_name}__", _decide(f"__{_name}__"))


_FINITE = {
    **dict.fromkeys((torch.isnan, torch.isinf, Tensor.isnan, Tensor.isinf), False),
    **dict.fromkeys((torch.isfinite, Tensor.isfinite), True),
}
_READINGS: dict[Any, Callable[..., Any]] = {
    Tensor.item: Unknown,
    Tensor.__float__: lambda _: 1.0,
    Tensor.__format__: lambda _, specification: format(Unknown(), specification),
    Tensor.__repr__: lambda t, **_: f"tensor(..., size={tuple(t.shape)}, dtype={t.dtype})",
    Tensor.tolist: lambda tensor: refuse(".tolist()") if tensor.dim() else Unknown(),
    Tensor.numpy: lambda *_, **__: refuse(".numpy()"),
    Tensor.__array__: lambda *_, **__: refuse("numpy"),
    Tensor.__bool__: lambda _: refuse("a condition"),
}


class Values(TorchFunctionMode):
    """Answers the functions that read a tensor without an operator, or only to log or check it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (func in _READINGS or func in _FINITE) and args and Storages.current is not None:
            with internals.DisableTorchFunction():
                if Storages.current.lacks_data(args[0]):
                    if func in _READINGS:
                        return _READINGS[func](*args, **kwargs)
                    return torch.tensor(_FINITE[func]).expand(args[0].shape)
        return func(*args, **kwargs)
