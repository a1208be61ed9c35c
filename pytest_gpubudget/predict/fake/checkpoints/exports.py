"""Exporting a model to TorchScript, ONNX or `torch.export`'s archive.

These formats have no stub, so such a file would pass for a real model with weights of zero.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch

from pytest_gpubudget.predict.fake.reading.readers import refuse
from pytest_gpubudget.predict.fake.storages import Storages
from pytest_gpubudget.system import after_import
from pytest_gpubudget.system.patching import added

__tracebackhide__ = True


@contextmanager
def refused() -> Iterator[list[tuple[object, object]]]:
    """Gives the stand-ins for the functions that export."""

    def refuse_onnx() -> None:
        stack.enter_context(added(torch.onnx, "export", _refusing(torch.onnx.export)))

    with ExitStack() as stack:
        for kind in (torch.jit.ScriptModule, *torch.jit.ScriptModule.__subclasses__()):
            for name in {"save", "save_to_buffer"} & {*vars(kind)}:
                stack.enter_context(added(kind, name, _refusing(vars(kind)[name])))
        stack.enter_context(after_import.watching("torch.onnx", refuse_onnx))
        yield [(save, _refusing(save)) for save in (torch.jit.save, torch.export.save)]


def _refusing(export: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(export)
    def export_with_data(*args: Any, **kwargs: Any) -> Any:
        if Storages.current is not None:
            refuse("exporting a model")
        return export(*args, **kwargs)

    return export_with_data
