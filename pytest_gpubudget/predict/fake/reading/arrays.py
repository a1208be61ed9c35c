"""A numpy array without values, as a library gets of predictions and losses. It takes no memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytest_gpubudget.predict.fake.reading import branches, readers
from pytest_gpubudget.predict.fake.reading.unknown import Unknown
from pytest_gpubudget.predict.fake.shapes import mapped

__tracebackhide__ = True

_FINITE = {np.isfinite: True, np.isnan: False, np.isinf: False}


class UnknownArray(np.ndarray[Any, Any]):
    """All that is computed from it is unknown too. One element stands behind all of its own."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return apply(ufunc, method, inputs, kwargs)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func is np.concatenate:
            axis = args[1] if len(args) > 1 else kwargs.get("axis", 0)
            hollow = [np.empty(np.shape(part), dtype=[]) for part in args[0]]  # Of no bytes.
            return of(np.concatenate(hollow, axis).shape, np.result_type(*map(_plain, args[0])))
        if func in (np.argmax, np.argmin):
            return args[0].argmax(*args[1:], **kwargs)
        if func in (np.allclose, np.array_equal):
            return branches.decide("a decision on an array", False)
        plain = {name: _plain(value) for name, value in kwargs.items()}
        return mapped(func(*mapped(args, UnknownArray, _plain), **plain), _NUMPYS, _like)

    def argmax(self, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
        return of(_reduced(self.shape, axis, keepdims), np.int64)

    argmin = argmax

    def mean(self, axis: Any = None, *_: Any, keepdims: bool = False, **__: Any) -> Any:  # type: ignore[override]
        return of(_reduced(self.shape, axis, keepdims), np.result_type(self.dtype, np.float16))

    def __getitem__(self, index: Any) -> Any:
        picked = super().__getitem__(index)
        return picked if isinstance(picked, np.ndarray) else Unknown()

    def __setitem__(self, index: Any, value: Any) -> None:
        """The rest of it is still unknown."""

    def item(self, *_: Any) -> Unknown:  # type: ignore[override]
        return Unknown()

    def tolist(self) -> Any:
        return (
            [each.tolist() if self.ndim > 1 else each for each in self] if self.ndim else Unknown()
        )

    def __bool__(self) -> bool:
        return branches.decide("a decision on an array", True)

    def __float__(self) -> float:
        return float(Unknown())

    def __int__(self) -> int:
        readers.refuse("a decision on an array")

    def __repr__(self) -> str:
        return f"array(..., shape={self.shape}, dtype={self.dtype})"

    __str__ = __repr__


_NUMPYS: Any = (np.ndarray, np.generic)


def of(shape: tuple[int, ...], dtype: Any) -> Any:
    """An array of this shape; without dimensions, a number."""
    if not shape:
        return Unknown()
    one = np.array(np.nan if np.issubdtype(dtype, np.inexact) else 0, dtype)
    return np.broadcast_to(one, shape).view(UnknownArray)


def apply(ufunc: Any, method: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One of numpy's elementwise functions or reductions, with an unknown among its inputs."""
    shapes = [np.shape(_plain(each)) for each in inputs]
    if method != "__call__" or ufunc.signature is not None:
        if method == "reduce":
            size = _reduced(shapes[0], kwargs.get("axis", 0), kwargs.get("keepdims", False))
            return of(size, np.int64 if inputs[0].dtype == bool else inputs[0].dtype)
        kwargs.pop("out", None)
        return _like(getattr(ufunc, method)(*map(_plain, inputs), **kwargs))
    shape = np.broadcast_shapes(*shapes)
    if ufunc in _FINITE:
        return np.broadcast_to(_FINITE[ufunc], shape)[()]
    with np.errstate(all="ignore"):
        sample = ufunc(*(_one_of(_plain(each)) for each in inputs))
    if ufunc.nout > 1:
        return tuple(of(shape, each.dtype) for each in sample)
    if not shape and sample.dtype == bool:
        return branches.decide("a decision on .item()", bool(sample))
    return of(shape, sample.dtype)


def _plain(value: Any) -> Any:
    if isinstance(value, UnknownArray):
        return value.view(np.ndarray)
    return 1.0 if isinstance(value, Unknown) else value


def _one_of(value: Any) -> Any:
    return np.ones((), np.asarray(value).dtype) if np.ndim(value) else value


def _like(value: Any) -> Any:
    return of(np.shape(value), value.dtype)


def _reduced(shape: tuple[int, ...], axis: Any, keepdims: bool) -> tuple[int, ...]:
    axes = range(len(shape)) if axis is None else [a % len(shape) for a in np.atleast_1d(axis)]
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)
