"""The dispatch mode that works out an operator's results without computing them."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.predict.fake import storages
from pytest_gpubudget.predict.fake.shapes import Shapes, mapped
from pytest_gpubudget.predict.fake.storages import REAL_BYTES, Shape, Storages
from pytest_gpubudget.predict.fake.values import Values, refuse
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import internals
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

_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "record_stream"}
_UNSHAPED = ("_sparse_", "_to_sparse", "_pack_padded_sequence")
_NEEDS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class NoData(TorchDispatchMode):
    """The mode that skips computing. Each test has one, which its fixtures and its body share."""

    supports_higher_order_operators = True
    current: NoData | None = None

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.storages = Storages()
        self._shapes = Shapes()

    @contextmanager
    def active(self) -> Iterator[None]:
        internals.skip_code(Values.__torch_function__.__code__)
        with (
            _making_current(self),
            storages.resizable(),
            # It draws again until every value is within bounds.
            internals.replaced("no_grad_trunc_normal_", lambda t, *_, **__: _drawn(t)),
            internals.replaced("validate_args", False),
            _eagerly(),
            function_mode(Values),
            self,
        ):
            yield

    @staticmethod
    def suspended() -> AbstractContextManager[None]:
        """Tensors that are made in this block have their data."""
        return _making_current(None)

    def lacks_data(self, tensor: Tensor) -> bool:
        return self.storages.lacks_data(tensor)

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
            refuse("a sparse or packed tensor")
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        written = _written(func, args, kwargs)
        if written and name != "resize_" and name.endswith("_"):
            if has_values and not (is_random and any(_is_noise(Shape.of(t)) for t in written)):
                return func(*args, **kwargs)
            self.storages.forget(*written)
            return args[0] if internals.schema_of(func).returns else None

        if name == "index":
            args = (args[0], [part for index in args[1] for part in self._positions(index)])
        try:
            shapes = self._shapes.of(func, args, kwargs)
        except Exception as error:
            if has_values:
                return func(*args, **kwargs)
            if not (_NEEDS_VALUES & set(func.tags) or isinstance(error, NotImplementedError)):
                raise
            refuse("reading a number" if name == "_local_scalar_dense" else func.name())
        each: list[Shape] = []
        mapped(shapes, Shape, each.append)
        is_small = sum(shape.bytes for shape in each) <= REAL_BYTES
        if has_values and is_small and not (is_random and any(map(_is_noise, each))):
            return func(*args, **kwargs)
        self.storages.forget(*written)
        if len(written) != len(each) or not any(
            r.alias_info for r in internals.schema_of(func).returns
        ):
            return mapped(shapes, Shape, self.storages.tensor)
        for tensor, shape in zip(written, each, strict=True):  # `out=`, or a resize.
            if tuple(tensor.shape) != shape.size:
                tensor.set_(self.storages.tensor(shape))  # type: ignore[call-overload]
        return written[0] if len(written) == 1 else tuple(written)

    def _positions(self, index: Tensor | None) -> tuple[Tensor | None, ...]:
        """A mask that has values selects a known number of elements."""
        if index is None or index.dtype is not torch.bool or self.lacks_data(index):
            return (index,)
        return index.nonzero().unbind(1)


@contextmanager
def _making_current(mode: NoData | None) -> Iterator[None]:
    with patched(NoData, "current", mode), patched(Storages, "current", mode and mode.storages):
        yield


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


def _is_noise(shape: Shape) -> bool:
    """Weights and inputs are; a single draw, as for dropping a layer, is not."""
    return shape.dtype.is_floating_point and shape.bytes > shape.dtype.itemsize


def _drawn(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return tensor.normal_()
