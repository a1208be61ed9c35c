"""Triton's kernels without a GPU. They allocate nothing, so only their values are at stake."""

import ast
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from pytest_gpubudget.predict.device.redirector import Redirector
from pytest_gpubudget.predict.fake import NoData
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.operators import tensors_in


def replacements() -> Iterator[tuple[Any, str, Any]]:
    """Each is an owner, a name, and what to put there."""
    if importlib.util.find_spec("triton") is None:
        return
    runtime = importlib.import_module("triton.runtime")
    yield runtime.JITFunction, "run", _launch
    yield runtime.Autotuner, "_bench", lambda *_, **__: [0.0] * 3  # The first configuration wins.


def _launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    tensors = tensors_in((*args, *kwargs.values()))
    if Redirector.current is not None and not warmup:
        Redirector.current.residence.doubt(f"the Triton kernel {kernel.fn.__name__}")
    with _unseen():
        if (fake := NoData.current) is not None and any(map(fake.lacks_data, tensors)):
            given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            written = [value for name, value in given.items() if _may_write(kernel.src, name)]
            fake.storages.forget(*tensors_in(written))
            return
        # A kernel calls others, which have to be interpreted too.
        jit = importlib.import_module("triton.runtime").JITFunction
        with patched(jit, "__call__", lambda inner, *a, **k: _interpreted(inner)(*a, **k)):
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


def _interpreted(kernel: Any) -> Any:
    return importlib.import_module("triton.runtime.interpreter").InterpretedFunction(kernel.fn)


@contextmanager
def _unseen() -> Iterator[None]:
    with internals.DisableTorchFunction(), internals.DisableTorchDispatch(), torch.no_grad():
        yield
