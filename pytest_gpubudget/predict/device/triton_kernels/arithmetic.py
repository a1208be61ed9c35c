"""Where Triton's interpreter computes otherwise than a card.

numpy has no bfloat16, so the interpreter holds its bits as integers, and would compute with those.
It also leaves a float argument a Python number, which has none of a tensor's methods.
"""

import importlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, partialmethod
from typing import Any

import numpy
import torch

from pytest_gpubudget.system.patching import added

_COMPUTING = ("binary_op", "unary_op", "ternary_op", "create_fma", "create_dot")


@contextmanager
def as_on_a_card() -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, value in _corrections():
            stack.enter_context(added(owner, name, value))
        yield


def _corrections() -> Iterator[tuple[Any, str, Any]]:
    interpreter = _interpreter()
    builder, reduction = interpreter.InterpreterBuilder, interpreter.ReduceScanOpInterface
    for name in _COMPUTING:
        yield builder, name, partialmethod(_compute, getattr(builder, name))
    yield builder, "cast_impl", partialmethod(_cast, builder.cast_impl)
    yield builder, "create_atomic_rmw", partialmethod(_update, builder.create_atomic_rmw)
    yield builder, "get_bf16", lambda self, value: _narrowed(self.get_fp32(value))
    yield reduction, "apply", partialmethod(_reduce, reduction.apply)
    yield interpreter, "_implicit_cvt", partial(_argument, interpreter._implicit_cvt)
    yield interpreter, "_patch_lang_tensor", partial(_with_an_index, interpreter._patch_lang_tensor)


def _with_an_index(patch: Callable[..., None], tensor: Any, *args: Any) -> None:
    """For a loop's bounds. Triton 3.6's own takes `int` of an array, which numpy 2.4 refuses."""
    patch(tensor, *args)
    tensor.__index__ = lambda self: int(self.handle.data.item())


def _compute(builder: Any, method: Callable[..., Any], *args: Any) -> Any:
    """The result is of the kind of the last operand, unless it is that of a comparison."""
    result = method(builder, *map(_widened, args))
    last = next(arg for arg in args[::-1] if isinstance(arg, _interpreter().TensorHandle))
    return _narrowed(result) if _is_narrow(last) and result.data.dtype != bool else result


def _cast(builder: Any, cast: Callable[..., Any], source: Any, kind: Any) -> Any:
    if not kind.scalar.is_bf16():
        return cast(builder, _widened(source), kind)
    return _narrowed(cast(builder, _widened(source), _interpreter().tl.float32))


def _update(builder: Any, update: Callable[..., Any], how: Any, at: Any, *rest: Any) -> Any:
    """An atomic sum. Several of its addresses may be the same."""
    value, mask = rest[:2]
    if not _is_narrow(value) or how.name != "FADD":
        return update(builder, how, at, *rest)
    before = builder.create_masked_load(at, mask, None, None, None, False)
    _, groups = numpy.unique(at.data[mask.data], return_inverse=True)
    after = _widened(before)
    after.data[mask.data] += numpy.bincount(groups, _widened(value).data[mask.data])[groups]
    builder.create_masked_store(at, _narrowed(after), mask, None, None)
    return before


def _reduce(reduction: Any, apply: Callable[..., Any], parts: Any) -> Any:
    """A lone tensor comes here again, in a tuple."""
    if not isinstance(parts, tuple) or not any(part.dtype.is_bf16() for part in parts):
        return apply(reduction, parts)
    wide = _interpreter().tl.float32
    results = apply(reduction, tuple(p.to(wide) if p.dtype.is_bf16() else p for p in parts))
    return tuple(result.to(part.dtype) for result, part in zip(results, parts, strict=True))


def _argument(convert: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, float):
        return convert(value)
    interpreter = _interpreter()
    return interpreter.tl.tensor(
        interpreter.interpreter_builder.get_fp32(value), interpreter.tl.float32
    )


def _is_narrow(value: Any) -> bool:
    return isinstance(value, _interpreter().TensorHandle) and bool(value.dtype.scalar.is_bf16())


def _widened(value: Any) -> Any:
    if not _is_narrow(value):
        return value
    return type(value)(
        (value.data.astype("uint32") << 16).view("float32"), _interpreter().tl.float32
    )


def _narrowed(value: Any) -> Any:
    rounded = torch.as_tensor(value.data.copy(), dtype=torch.bfloat16, device="cpu")
    return type(value)(rounded.view(torch.uint16).numpy(), _interpreter().tl.bfloat16)


def _interpreter() -> Any:
    return importlib.import_module("triton.runtime.interpreter")
