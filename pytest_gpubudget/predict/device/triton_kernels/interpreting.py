"""Running a kernel in Triton's interpreter, on the tensors themselves."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import torch

from pytest_gpubudget.model.errors import CannotPredict
from pytest_gpubudget.predict.device.redirector import cannot_stand_in
from pytest_gpubudget.predict.device.triton_kernels import arithmetic
from pytest_gpubudget.system.patching import added, patched


def run(kernel: Any, *args: Any, **kwargs: Any) -> None:
    # A kernel calls others, which have to be interpreted too.
    jit = importlib.import_module("triton.runtime").JITFunction
    with (
        patched(jit, "__call__", _call),
        _with_libdevice(kernel),
        _without_copies(),
        arithmetic.as_on_a_card(),
    ):
        try:
            _interpreted(kernel).run(*args, **kwargs)
        except Exception as error:
            if (lacking := _lacking(error)) is None:
                raise
            raise cannot_stand_in(f"the Triton kernel {kernel.fn.__name__} ({lacking})") from None


def _lacking(error: BaseException | None) -> BaseException | None:
    """As for inline assembly. The interpreter wraps an error once for each function it is in."""
    while error is not None and not isinstance(error, NotImplementedError):
        error = error.__cause__
    return error


@contextmanager
def _without_copies() -> Iterator[None]:
    """The arguments are on the host already, and copying them keeps them alive in a cycle."""
    executor = importlib.import_module("triton.runtime.interpreter").GridExecutor
    with (
        added(executor, "_init_args_hst", lambda _, args, kwargs: (args, kwargs)),
        added(executor, "_restore_args_dev", lambda *_: None),
    ):
        yield


def _call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    with _with_libdevice(kernel):
        return _interpreted(kernel)(*args, **kwargs)


@contextmanager
def _with_libdevice(kernel: Any) -> Iterator[None]:
    """The interpreter lacks CUDA's library of functions such as `tanh`, so torch's stand in."""
    names = kernel.fn.__globals__
    used = {name: names[name] for name in kernel.fn.__code__.co_names if name in names}
    stand_ins = {name: _Libdevice() for name, value in used.items() if _is_libdevice(value)}
    for name, value in used.items():
        if isinstance(value, FunctionType) and value.__module__.endswith(".libdevice"):
            stand_ins[name] = getattr(_Libdevice(), value.__name__)
    names.update(stand_ins)
    try:
        yield
    finally:
        names.update({name: used[name] for name in stand_ins})


def _is_libdevice(value: object) -> bool:
    return isinstance(value, ModuleType) and value.__name__.endswith(".libdevice")


class _Libdevice:
    def __getattr__(self, name: str) -> Any:
        plain = name.removeprefix("fast_").removesuffix("f") if "fast_" in name else name
        function = getattr(torch, {"rint": "round", "nearbyint": "round"}.get(plain, plain), None)
        if function is None:
            raise CannotPredict(f"without a GPU, a Triton kernel cannot call libdevice.{name}")
        return partial(_elementwise, function)


def _elementwise(function: Any, *args: Any) -> Any:
    language = importlib.import_module("triton.language")
    like = max(
        (arg for arg in args if isinstance(arg, language.tensor)), key=lambda a: a.handle.data.size
    )
    values = (arg.handle.data.copy() if isinstance(arg, language.tensor) else arg for arg in args)
    result = function(*(torch.as_tensor(getattr(each, "value", each)) for each in values)).numpy()
    if result.dtype == bool:
        dtype = language.int1
    else:
        dtype, result = like.dtype, result.astype(like.handle.data.dtype)
    kind = language.block_type(dtype, like.type.shape) if like.type.is_block() else dtype
    return language.tensor(type(like.handle)(result, dtype), kind)


def _interpreted(kernel: Any) -> Any:
    return importlib.import_module("triton.runtime.interpreter").InterpretedFunction(kernel.fn)
