"""Triton's kernels without a GPU. They allocate nothing, so only their values are at stake."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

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
    with _unseen():
        if (fake := NoData.current) is not None and any(map(fake.lacks_data, tensors)):
            return
        # A kernel calls others, which have to be interpreted too.
        jit = importlib.import_module("triton.runtime").JITFunction
        with patched(jit, "__call__", lambda inner, *a, **k: _interpreted(inner)(*a, **k)):
            _interpreted(kernel).run(*args, grid=grid, warmup=warmup, **kwargs)


def _interpreted(kernel: Any) -> Any:
    return importlib.import_module("triton.runtime.interpreter").InterpretedFunction(kernel.fn)


@contextmanager
def _unseen() -> Iterator[None]:
    with internals.DisableTorchFunction(), internals.DisableTorchDispatch(), torch.no_grad():
        yield
