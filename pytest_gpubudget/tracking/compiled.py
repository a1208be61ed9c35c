"""Keeping torch.compile at work while a dispatch mode is on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.internals import TorchDispatchMode

#: Whether this torch compiles under a mode that asks for it.
COMPILES_UNDER_MODE = hasattr(TorchDispatchMode, "ignore_compile_internals")


@contextmanager
def reporting_buffers(report: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Reports what Inductor's code allocates, which it does without the dispatcher.

    An older torch would give up on a function for good under a mode, so it is kept eager.
    """
    if not COMPILES_UNDER_MODE:
        can_pause = hasattr(torch.compiler, "set_stance")
        with torch.compiler.set_stance("force_eager") if can_pause else nullcontext():
            yield
        return

    allocate = internals.find("empty_strided_cpu")

    def allocate_and_report(*args: Any) -> torch.Tensor:
        buffer: torch.Tensor = allocate(*args)
        report(buffer)
        return buffer

    _rebind(allocate, allocate_and_report)
    try:
        with internals.replaced("empty_strided_cpu", allocate_and_report):
            yield
    finally:
        _rebind(allocate_and_report, allocate)


def _rebind(old: object, new: object) -> None:
    """Each generated module takes its own reference to the function when it is loaded."""
    if internals.is_imported("PyCodeCache"):
        for module in getattr(internals.PyCodeCache, "modules", ()):
            if vars(module).get("empty_strided_cpu") is old:
                module.empty_strided_cpu = new


def graphs() -> int:
    """How many torch.compile has made in this process."""
    return int(internals.counters["stats"]["unique_graphs"])
