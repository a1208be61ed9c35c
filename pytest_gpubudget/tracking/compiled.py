"""Keeping torch.compile at work while a dispatch mode is on."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import FrameType, ModuleType
from typing import Any

import torch

from pytest_gpubudget.system.patching import added
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.frames import is_users

#: Whether this torch compiles under a mode that asks for it. 2.9 does, but again at every call.
COMPILES_UNDER_MODE = internals.RELEASE >= (2, 10)
_RESUMED = re.compile(r"torch_dynamo_resume_in_.*_at_([0-9]+)")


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


@contextmanager
def reporting_kernels(report: Callable[[Any, tuple[Any, ...]], object]) -> Iterator[None]:
    """Reports each kernel that Inductor has generated, which is no operator, with its arguments."""
    done: set[ModuleType] = set()

    def run(kernel: Any, wrapper: Callable[..., Any], *args: Any) -> Any:
        report(kernel, args)
        return wrapper(*args)

    def wrap_the_new() -> None:
        for module in set(_generated()) - done:
            done.add(module)
            for name, found in list(vars(module).items()):
                if name.startswith("cpp_"):
                    kernel = found.args[0] if isinstance(found, partial) else found
                    wrapped.enter_context(added(module, name, partial(run, kernel, found)))

    @contextmanager
    def wrapping_afterwards() -> Iterator[None]:
        yield
        wrap_the_new()

    with ExitStack() as wrapped, around_each_compile(wrapping_afterwards):
        wrap_the_new()
        yield


def around_each_compile(
    context: Callable[[], AbstractContextManager[None]],
) -> AbstractContextManager[None]:
    """Of a function, or later of its backward pass. `torch.compiler.reset()` drops callbacks."""
    if not COMPILES_UNDER_MODE:
        return nullcontext()
    install = internals.find("install_callbacks")

    @contextmanager
    def install_inside(*args: Any) -> Iterator[None]:
        with context(), install(*args):
            yield

    return added(*internals.place("install_callbacks"), install_inside)


@contextmanager
def reporting_calls(report: Callable[[str, int, tuple[str, int] | None], None]) -> Iterator[None]:
    """Reports `recompiles` around each compiled call, and `graph_breaks` as they are passed.

    torch counts a break only when it compiles, which an earlier test may have done. So what is
    counted is each graph that runs in the rest of a broken function, with the break's line.
    """
    switch, known = internals.find("maybe_set_eval_frame"), graphs()

    def report_then_switch(callback: Any) -> Any:
        nonlocal known
        wrapper = sys._getframe(1)
        if is_the_wrapper(wrapper):
            before, known = known, graphs()
            report("recompiles", max(0, known - before), None)
        elif callback is not None and wrapper.f_back:  # A graph has run, and the compiler is back.
            file, name = wrapper.f_back.f_code.co_filename, wrapper.f_back.f_code.co_name
            if resumed := _RESUMED.fullmatch(name):
                report("graph_breaks", 1, (file, int(resumed[1])) if is_users(file) else None)
        return switch(callback)

    internals.skip_code(report_then_switch.__code__)
    with internals.replaced("maybe_set_eval_frame", report_then_switch):
        yield


def is_the_wrapper(frame: FrameType) -> bool:
    """Of a compiled function. That of `torch.compiler.disable` has the same name before torch 2.8,
    but no callback, or in 2.5 one that is None.
    """
    code = frame.f_code
    is_one = code.co_name in ("compile_wrapper", "_fn") and "callback" in code.co_freevars
    return is_one and (internals.RELEASE >= (2, 6) or frame.f_locals["callback"] is not None)


def _rebind(old: object, new: object) -> None:
    """Each generated module takes its own reference to the function when it is loaded."""
    for module in _generated():
        if vars(module).get("empty_strided_cpu") is old:
            vars(module)["empty_strided_cpu"] = new


def _generated() -> list[ModuleType]:
    is_loaded = internals.is_imported("PyCodeCache")
    return list(getattr(internals.PyCodeCache, "modules", ())) if is_loaded else []


def graphs() -> int:
    """How many torch.compile has made in this process."""
    return int(internals.counters["stats"]["unique_graphs"])
