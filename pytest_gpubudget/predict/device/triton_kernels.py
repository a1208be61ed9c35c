"""Triton's kernels without a GPU. They allocate nothing, so only their values are at stake."""

import ast
import importlib.util
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FunctionType, ModuleType
from typing import Any

import torch

from pytest_gpubudget.model.errors import CannotPredict
from pytest_gpubudget.predict.device.distributed import changing
from pytest_gpubudget.predict.device.graphs.tape import Tape
from pytest_gpubudget.predict.fake import NoData
from pytest_gpubudget.predict.tracer import Tracer
from pytest_gpubudget.system.patching import added, patched
from pytest_gpubudget.tracking.modes import unseen
from pytest_gpubudget.tracking.operators import tensors_in


def replacements() -> Iterator[tuple[Any, str, Any]]:
    """Each is an owner, a name, and what to put there."""
    if importlib.util.find_spec("triton") is None:
        return
    runtime = importlib.import_module("triton.runtime")
    yield runtime.JITFunction, "run", _launch
    yield runtime.Autotuner, "_bench", lambda *_, **__: [0.0] * 3  # The first configuration wins.
    start = runtime.Autotuner.__init__
    if "do_bench" in inspect.signature(start).parameters:  # Without one, it may ask the driver.
        yield (
            runtime.Autotuner,
            "__init__",
            changing(start, lambda given: given.update(do_bench=id)),
        )


def _launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    tensors = tensors_in((*args, *kwargs.values()))
    if Tape.current is not None and not warmup:
        Tape.current.add(partial(_launch, kernel, grid=grid, warmup=False), args, kwargs)
    if (tracer := Tracer.current) is not None and not warmup:
        tracer.doubt(name := f"the Triton kernel {kernel.fn.__name__}")
        tracer.launcher.doubt(name)
    with unseen(), torch.no_grad():
        if (fake := NoData.current) is not None and any(map(fake.lacks_data, tensors)):
            given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            written = [value for name, value in given.items() if _may_write(kernel.src, name)]
            fake.storages.forget(*tensors_in(written))
            return
        # A kernel calls others, which have to be interpreted too.
        jit = importlib.import_module("triton.runtime").JITFunction
        with patched(jit, "__call__", _call), _with_libdevice(kernel), _without_copies():
            _interpreted(kernel).run(*args, grid=grid, warmup=warmup, **kwargs)


@cache
def _may_write(source: str, parameter: str) -> bool:
    """Whether a pointer made from the parameter goes anywhere but into a `load`.

    A kernel that is skipped leaves its outputs without values. Its lengths and masks keep theirs.
    """
    nodes, pointers = list(ast.walk(ast.parse(source))), {parameter}

    def points(node: ast.AST) -> bool:
        if isinstance(node, ast.Attribute) and node.attr == "dtype":
            return False
        if isinstance(node, ast.Call) and _called(node) == "load":
            return False
        is_one = isinstance(node, ast.Name) and node.id in pointers
        return is_one or any(map(points, ast.iter_child_nodes(node)))

    for node in sorted((n for n in nodes if isinstance(n, ast.Assign)), key=lambda n: n.lineno):
        if points(node.value):
            pointers |= {n.id for t in node.targets for n in ast.walk(t) if isinstance(n, ast.Name)}
    calls = (n for n in nodes if isinstance(n, ast.Call) and _called(n) not in _ONLY_READING)
    return any(map(points, calls))


_ONLY_READING = {"load", "make_block_ptr", "make_tensor_descriptor", "advance", "multiple_of"}


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", "")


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
