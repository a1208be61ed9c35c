"""Running one operator: for real where that is cheap and possible, and else only for its shapes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.predict.fake import assumed, constants, selections
from pytest_gpubudget.predict.fake.reading import functions
from pytest_gpubudget.predict.fake.reading.readers import refuse
from pytest_gpubudget.predict.fake.shapes import Shapes, mapped
from pytest_gpubudget.predict.fake.storages import REAL_BYTES, Doubt, Shape, Storages
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.operators import by_name, tensors_in

__tracebackhide__ = True

_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "record_stream"}
_UNSHAPED = ("_sparse_", "_to_sparse", "_pack_padded_sequence")
_NEEDS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
#: They have no result, and no gradient is infinite, so GradScaler takes its step.
_CHECKS = {"_amp_foreach_non_finite_check_and_unscale_", "_assert_async", "_linalg_check_errors"}
#: torch's own checks ask these, as anomaly mode does for a NaN. Nothing is amiss.
_ALL_IS_WELL = {"_is_any_true": False, "_is_all_true": True}
#: Results of these dtypes are masks, tokens and positions, which libraries decide by.
_WHOLE = (torch.bool, torch.int32, torch.int64)
#: Routers count their choices by these, also in floats.
_COUNTING = {"scatter", "scatter_", "scatter_add", "scatter_add_", "index_put", "index_put_"}


class Operators:
    """Runs the operators of one test."""

    def __init__(self, storages: Storages) -> None:
        self._storages = storages
        self._shapes = Shapes()

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, device = func.overloadpacket.__name__, kwargs.get("device")
        if name == "lift_fresh" and args[0].untyped_storage().resizable():  # Unlike numpy's.
            self._storages.adopt(args[0], Doubt.NONE)
        if _only_describes(func, name) or (device is not None and device.type != "cpu"):
            return func(*args, **kwargs)
        inputs = tensors_in((*args, *kwargs.values()))
        # `to_empty` makes a model that was built on the meta device like this, on the CPU.
        if any(tensor.is_meta for tensor in inputs) and (device is None or name == "_to_copy"):
            return func(*args, **kwargs)
        doubt = Doubt.NONE if name in constants.LIKE else self._doubt_of(inputs)
        if doubt is Doubt.NONE:
            return self._run(func, name, args, kwargs, inputs, doubt)
        if name in _CHECKS:
            return None
        if name in _ALL_IS_WELL:
            answer = torch.tensor(_ALL_IS_WELL[name], device="cpu")
            return constants.filled(self._storages, Shape.of(answer), answer)
        if name in ("_local_scalar_dense", "equal", "allclose"):
            return functions.read_by_operator(self._storages, func, args, kwargs)
        if name == "_pack_padded_sequence" and not self._doubt_of(args[1:2]):
            return selections.packed(self._storages, *args)
        if name.startswith(_UNSHAPED):
            refuse("a sparse or packed tensor")
        if name in _COUNTING and Doubt.ASSUMED in map(self._storages.doubt, inputs):
            for tensor in inputs:
                self._storages.spell_out(tensor)
            doubt = self._doubt_of(inputs)
        return self._run(func, name, args, kwargs, inputs, doubt)

    def _doubt_of(self, tensors: Sequence[Tensor]) -> Doubt:
        return max(map(self._storages.doubt, tensors), default=Doubt.NONE)

    def _run(
        self, func: Any, name: str, args: Any, kwargs: Any, inputs: list[Tensor], doubt: Doubt
    ) -> Any:
        written = _written(func, name, args, kwargs)
        # What is only assumed is never written to memory that another test may read.
        may_compute = doubt is Doubt.NONE or (
            doubt is not Doubt.NO_DATA and all(map(self._storages.is_own, written))
        )
        if written and name != "resize_" and name.endswith("_"):
            if may_compute and _is_worth_it(func, doubt, list(map(Shape.of, written))):
                return self._compute(func, args, kwargs, inputs, written, doubt)
            self._storages.forget(*written)
            return args[0] if internals.schema_of(func).returns else None

        if name == "index":
            args = (args[0], selections.positions(self._storages, args[1]))
        if func.name() == "aten::_ctc_loss.Tensor" and not self._doubt_of(args[2:4]):
            func = func.overloadpacket.default  # Its lengths decide the size of its table.
            args = (*args[:2], *(lengths.tolist() for lengths in args[2:4]), *args[4:])
        try:
            shapes = self._shapes.of(func, args, kwargs)
        except Exception as error:
            if may_compute and doubt is not Doubt.GUESSED:
                assumed.name_if(doubt is Doubt.ASSUMED)
                return self._compute(func, args, kwargs, inputs, written, doubt)
            shapes = _without_a_meta_kernel(func, name, args, kwargs, error)
        each: list[Shape] = []
        mapped(shapes, Shape, each.append)
        if may_compute and self._fits(name, doubt, each) and _is_worth_it(func, doubt, each):
            if doubt is Doubt.ASSUMED and name == "isin":
                return assumed.none_of_them(self._storages, shapes)
            if _has_a_kernel(func):
                return self._compute(func, args, kwargs, inputs, written, doubt)
        if name.startswith(_UNSHAPED):  # Its shape alone would make it a dense one.
            refuse("a sparse or packed tensor")
        self._storages.forget(*written)
        if len(written) == len(each) and any(
            result.alias_info for result in internals.schema_of(func).returns
        ):
            return self._reshaped(written, each)
        if not written:
            for make in (constants.result, assumed.result):
                if (made := make(self._storages, func, args, kwargs, shapes)) is not None:
                    return made
        return mapped(shapes, Shape, self._storages.tensor)

    def _fits(self, name: str, doubt: Doubt, results: list[Shape]) -> bool:
        size_bytes = sum(shape.bytes for shape in results)
        if size_bytes <= REAL_BYTES:
            return True
        is_needed = all(shape.dtype in _WHOLE for shape in results) or (
            doubt is Doubt.ASSUMED and name in _COUNTING
        )
        return is_needed and self._storages.has_room_for(size_bytes)

    def _compute(
        self,
        func: Any,
        args: Any,
        kwargs: Any,
        inputs: list[Tensor],
        written: list[Tensor],
        doubt: Doubt,
    ) -> Any:
        result = func(*args, **kwargs)
        self._storages.forget(*written, doubt=doubt)
        for tensor in tensors_in((result,)):
            if not any(tensor is each for each in inputs):
                self._storages.adopt(tensor, doubt)
        return result

    def _reshaped(self, written: list[Tensor], shapes: list[Shape]) -> Any:
        """The result of `out=`, or of a resize."""
        for tensor, shape in zip(written, shapes, strict=True):
            if tuple(tensor.shape) != shape.size:
                tensor.set_(self._storages.tensor(shape))  # type: ignore[call-overload]
        return written[0] if len(written) == 1 else tuple(written)


def _only_describes(func: Any, name: str) -> bool:
    """Whether it neither reads nor writes any element."""
    return bool(
        func.is_view
        or func.namespace in ("profiler", "prim")
        or name in _UNMARKED_VIEWS
        or (torch.Tag.inplace_view in func.tags and name != "resize_")
    )


def _is_worth_it(func: Any, doubt: Doubt, results: list[Shape]) -> bool:
    """Random weights and inputs are not; a single draw, as for dropping a layer, is."""
    if doubt is Doubt.GUESSED:
        return all(shape.dtype is torch.bool for shape in results)
    return torch.Tag.nondeterministic_seeded not in func.tags or not any(
        shape.dtype.is_floating_point and shape.bytes > shape.dtype.itemsize for shape in results
    )


def _has_a_kernel(func: Any) -> bool:
    """An extension's operator may be there only for CUDA."""
    keys = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return not internals.dispatch_has_kernel(func.name()) or any(
        internals.dispatch_has_kernel_for_dispatch_key(func.name(), key)
        for key in (*keys, "CompositeImplicitAutograd")
    )


def _without_a_meta_kernel(func: Any, name: str, args: Any, kwargs: Any, error: Exception) -> Any:
    if (largest := selections.largest(name, by_name(func, args, kwargs))) is not None:
        return largest
    is_missing = isinstance(error, NotImplementedError) or "no fake impl" in str(error)
    if is_missing and not internals.schema_of(func).returns:
        return None
    if is_missing or _NEEDS_VALUES & set(func.tags) or "data-dependent" in str(error):
        refuse(func.name())
    raise error


def _written(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    is_training = name == "native_batch_norm" and args[5]
    if is_training or name == "batch_norm_gather_stats_with_counts":  # Their schemas do not say so.
        return tensors_in(args[3:5])
    if not internals.schema_of(func).is_mutable:
        return []
    given, parameters = by_name(func, args, kwargs), internals.schema_of(func).arguments
    return tensors_in(given[p.name] for p in parameters if p.alias_info and p.alias_info.is_write)
