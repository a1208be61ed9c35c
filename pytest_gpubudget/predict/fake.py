"""Tensors without data, for a model that is larger than the machine.

They are ordinary CPU tensors, so modules, optimizers and libraries treat them as usual. Their
memory is address space that nothing touches: operators on them work out shapes and do no more.
Small constants and whole numbers keep their values, since counters, masks and loaders need them.
"""

from __future__ import annotations

import mmap
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pytest_gpubudget.model.errors import CannotPredict
from pytest_gpubudget.model.units import MIB
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import frames, internals
from pytest_gpubudget.tracking.internals import TorchDispatchMode
from pytest_gpubudget.tracking.modes import function_mode, pushed
from pytest_gpubudget.tracking.operators import (
    are_ordinary,
    by_name,
    in_parts,
    is_composite,
    tensors_in,
)

__tracebackhide__ = True

#: Results up to this size are really computed, if their inputs have values.
_REAL_BYTES = MIB
_OWN_MAPPING_BYTES = 2**14
_CACHED_SHAPES = 4096
#: MAP_NORESERVE, without which Linux refuses a mapping that is larger than the machine.
_FLAGS = {"flags": mmap.MAP_PRIVATE | 0x4000} if sys.platform == "linux" else {}
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "record_stream"}
_UNSHAPED = ("_sparse_", "_to_sparse", "_pack_padded_sequence")
_NEEDS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _refuse(what: str) -> NoReturn:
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
            _refuse("a decision on .item()")
        return getattr(float, name)(self, *others)

    return decide


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Unknown, f"__{_name}__", _still_unknown)
    setattr(Unknown, f"__r{_name}__", _still_unknown)
for _name in ("neg", "pos", "abs", "round"):
    setattr(Unknown, f"__{_name}__", _still_unknown)
for _name in ("bool", "lt", "le", "gt", "ge", "eq", "ne", "index", "int"):
    setattr(Unknown, f"__{_name}__", _decide(f"__{_name}__"))


class _Shape(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(*self[:2], strict=True))
        return 0 if 0 in self.size else (last + 1) * self.dtype.itemsize


def _mapped(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return convert(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, kind, convert) for item in value)
    return value


def _shape(tensor: Tensor) -> _Shape:
    return _Shape(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _shape(value)
    return tuple(map(_key, value)) if isinstance(value, list | tuple) else (type(value), value)


class NoData(TorchDispatchMode):
    """The mode that skips computing. Each test has one, which its fixtures and its body share."""

    supports_higher_order_operators = True
    current: NoData | None = None

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._empty: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._shapes: dict[Any, Any] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        internals.skip_code(_Values.__torch_function__.__code__)
        with (
            patched(NoData, "current", self),
            # It draws again until every value is within bounds.
            internals.replaced("no_grad_trunc_normal_", lambda t, *_, **__: _drawn(t)),
            internals.replaced("validate_args", False),
            _eagerly(),
            function_mode(_Values),
            self,
        ):
            yield

    def lacks_data(self, tensor: Tensor) -> bool:
        return internals.has_storage(tensor) and id(tensor.untyped_storage()) in self._empty

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if NoData.current is not self:
            return func(*args, **kwargs)
        if is_composite(func) and are_ordinary(args):
            with pushed(self):
                return in_parts(func, *args, **kwargs)
        with internals.DisableTorchFunction():
            return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs, device = tensors_in((*args, *kwargs.values())), kwargs.get("device")
        if (
            not isinstance(func, internals.OpOverload)
            or func.namespace == "profiler"
            or func.is_view
            or (name := func.overloadpacket.__name__) in _UNMARKED_VIEWS
            or (torch.Tag.inplace_view in func.tags and name != "resize_")
            or (device is not None and device.type != "cpu")
            or any(tensor.is_meta for tensor in inputs)
        ):
            return func(*args, **kwargs)
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return None  # No gradient is infinite, so GradScaler takes its step.
        has_values = not any(map(self.lacks_data, inputs))
        if not has_values and name.startswith(_UNSHAPED):
            _refuse("a sparse or packed tensor")
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        written = _written(func, args, kwargs)
        if written and name != "resize_" and name.endswith("_"):
            if has_values and not (is_random and any(_is_noise(_shape(t)) for t in written)):
                return func(*args, **kwargs)
            self._forget(*written)
            return args[0] if internals.schema_of(func).returns else None

        if name == "index":
            args = (args[0], [part for index in args[1] for part in self._positions(index)])
        try:
            shapes = self._shapes_of(func, args, kwargs)
        except Exception as error:
            if has_values:
                return func(*args, **kwargs)
            if not (_NEEDS_VALUES & set(func.tags) or isinstance(error, NotImplementedError)):
                raise
            _refuse("reading a number" if name == "_local_scalar_dense" else func.name())
        each: list[_Shape] = []
        _mapped(shapes, _Shape, each.append)
        is_small = sum(shape.bytes for shape in each) <= _REAL_BYTES
        if has_values and is_small and not (is_random and any(map(_is_noise, each))):
            return func(*args, **kwargs)
        self._forget(*written)
        if len(written) != len(each) or not any(
            r.alias_info for r in internals.schema_of(func).returns
        ):
            return _mapped(shapes, _Shape, self._without_data)
        for tensor, shape in zip(written, each, strict=True):  # `out=`, or a resize.
            if tuple(tensor.shape) != shape.size:
                tensor.set_(self._without_data(shape))  # type: ignore[call-overload]
        return written[0] if len(written) == 1 else tuple(written)

    def _positions(self, index: Tensor | None) -> tuple[Tensor | None, ...]:
        """A mask that has values selects a known number of elements."""
        if index is None or index.dtype is not torch.bool or self.lacks_data(index):
            return (index,)
        return index.nonzero().unbind(1)

    def _shapes_of(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if "generator" in kwargs:
            kwargs = kwargs | {"generator": None}
        key = (id(func), torch.get_default_dtype(), _key(args), _key(list(kwargs.items())))
        if key not in self._shapes:
            if len(self._shapes) >= _CACHED_SHAPES:
                self._shapes.clear()
            meta = {name: _mapped(value, Tensor, _on_meta) for name, value in kwargs.items()}
            if "device" in by_name(func, (), {}):
                meta["device"] = "meta"
            result = func(*_mapped(args, Tensor, _on_meta), **meta)
            self._shapes[key] = _mapped(result, Tensor, _shape)
        return self._shapes[key]

    def _without_data(self, shape: _Shape) -> Tensor:
        tensor = torch.empty(0, dtype=shape.dtype, device="cpu")
        if shape.bytes < _OWN_MAPPING_BYTES:
            storage = torch.zeros(shape.bytes, dtype=torch.uint8, device="cpu").untyped_storage()
        else:
            untouched = mmap.mmap(-1, shape.bytes, **_FLAGS)
            storage = torch.frombuffer(untouched, dtype=torch.uint8).untyped_storage()
        self._empty[id(storage)] = storage
        return tensor.set_(storage, 0, shape.size, shape.stride)

    def _forget(self, *tensors: Tensor) -> None:
        for storage in (t.untyped_storage() for t in tensors if internals.has_storage(t)):
            self._empty[id(storage)] = storage


@contextmanager
def _eagerly() -> Iterator[None]:
    """Compiled kernels would read the memory, and code that cannot compile once never does."""
    stance = getattr(torch.compiler, "set_stance", None)
    with stance("force_eager") if stance else nullcontext():
        yield


def stands_in_for_compiled_code() -> bool:
    """Whether the caller runs eagerly only because its tensors have no data."""
    stack = traceback.walk_stack(sys._getframe()) if NoData.current is not None else ()
    return any(frame.f_code.co_name == "compile_wrapper" for frame, _ in stack)


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if not internals.schema_of(func).is_mutable:
        return []
    given, parameters = by_name(func, args, kwargs), internals.schema_of(func).arguments
    return tensors_in(given[p.name] for p in parameters if p.alias_info and p.alias_info.is_write)


def _is_noise(shape: _Shape) -> bool:
    """Weights and inputs are; a single draw, as for dropping a layer, is not."""
    return shape.dtype.is_floating_point and shape.bytes > shape.dtype.itemsize


def _drawn(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return tensor.normal_()


_FINITE = {
    **dict.fromkeys((torch.isnan, torch.isinf, Tensor.isnan, Tensor.isinf), False),
    **dict.fromkeys((torch.isfinite, Tensor.isfinite), True),
}
_READINGS: dict[Any, Callable[..., Any]] = {
    Tensor.item: Unknown,
    Tensor.__float__: lambda _: 1.0,
    Tensor.__format__: lambda _, specification: format(Unknown(), specification),
    Tensor.__repr__: lambda t, **_: f"tensor(..., size={tuple(t.shape)}, dtype={t.dtype})",
    Tensor.tolist: lambda tensor: _refuse(".tolist()") if tensor.dim() else Unknown(),
    Tensor.numpy: lambda *_, **__: _refuse(".numpy()"),
    Tensor.__array__: lambda *_, **__: _refuse("numpy"),
    Tensor.__bool__: lambda _: _refuse("a condition"),
}


class _Values(TorchFunctionMode):
    """Answers the functions that read a tensor without an operator, or only to log or check it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (func in _READINGS or func in _FINITE) and args and NoData.current is not None:
            with internals.DisableTorchFunction():
                if NoData.current.lacks_data(args[0]):
                    if func in _READINGS:
                        return _READINGS[func](*args, **kwargs)
                    return torch.tensor(_FINITE[func]).expand(args[0].shape)
        return func(*args, **kwargs)
