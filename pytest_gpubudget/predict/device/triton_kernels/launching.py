"""Taking over the launch of a kernel: it is named, and run unless its tensors have no data."""

import ast
import importlib.util
import inspect
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch

from pytest_gpubudget.predict.device.distributed import changing
from pytest_gpubudget.predict.device.graphs.tape import Tape
from pytest_gpubudget.predict.device.triton_kernels import interpreting
from pytest_gpubudget.predict.fake import NoData
from pytest_gpubudget.predict.tracer import Tracer
from pytest_gpubudget.tracking.modes import unseen
from pytest_gpubudget.tracking.operators import tensors_in


def replacements() -> Iterator[tuple[Any, str, Any]]:
    """Each is an owner, a name, and what to put there."""
    if importlib.util.find_spec("triton") is None:
        return
    runtime = importlib.import_module("triton.runtime")
    yield runtime.JITFunction, "run", torch.compiler.disable(_launch)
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
            written = [value for name, value in given.items() if may_write(kernel.src, name)]
            fake.storages.forget(*tensors_in(written))
            return
        interpreting.run(kernel, *args, grid=grid, warmup=warmup, **kwargs)


@cache
def may_write(source: str, parameter: str) -> bool:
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
