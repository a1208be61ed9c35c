"""Putting torch's modes on and off without disturbing those of the user."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.overrides import TorchFunctionMode

from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.internals import TorchDispatchMode


@contextmanager
def pushed(mode: TorchDispatchMode) -> Iterator[None]:
    """Like `with mode`, without its process-wide flags, which are not safe across threads."""
    internals.push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        internals.pop_torch_dispatch_stack(None)


@contextmanager
def function_mode(kind: type[TorchFunctionMode]) -> Iterator[None]:
    """Has one mode of this kind on. Modes that were entered since, and are still on, stay on."""
    if any(isinstance(mode, kind) for mode in function_modes()):
        yield
        return
    own = kind()
    internals.push_on_torch_function_stack(own)
    try:
        yield
    finally:
        for mode in [internals.pop_torch_function_stack() for _ in function_modes()][::-1]:
            if mode is not own:
                internals.push_on_torch_function_stack(mode)


def function_modes() -> list[TorchFunctionMode]:
    """Innermost last."""
    count = internals.len_torch_function_stack()
    return [internals.get_function_stack_at(index) for index in range(count)]


def eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, at a tenth of its cost, for a kernel that is called from C++."""

    def without_compiling(*args: Any, **kwargs: Any) -> Any:
        compiler = internals.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            internals.set_eval_frame(compiler)

    internals.skip_code(without_compiling.__code__)
    return without_compiling
