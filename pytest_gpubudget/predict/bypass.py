"""Letting torch's own optimizers pass the redirection while steps are timed.

They make most of a small step's calls, and name no device. What redirecting those costs would be
part of every step, and would make a slowdown look smaller.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch.optim import Optimizer

from pytest_gpubudget.patching import added
from pytest_gpubudget.predict.intercepting import is_only_marking
from pytest_gpubudget.predict.placement import Placer

__tracebackhide__ = True


@contextmanager
def for_optimizers() -> Iterator[None]:
    """Only for the parts that call no code of the user's, and only once the state is made."""
    with ExitStack() as stack:
        for owner, name, makes_state in _parts() if Placer.current else ():
            stack.enter_context(added(owner, name, _passing(getattr(owner, name), makes_state)))
        yield


def _parts() -> Iterator[tuple[Any, str, Callable[..., bool]]]:
    yield Optimizer, "zero_grad", lambda *args, **kwargs: False
    for kind in vars(torch.optim).values():
        if isinstance(kind, type) and issubclass(kind, Optimizer):
            module, name = sys.modules[kind.__module__], kind.__module__.rpartition(".")[2]
            if name in vars(module):
                yield module, name, _lacks_a_buffer
            if "_init_group" in vars(kind):
                yield kind, "_init_group", _lacks_state


def _lacks_a_buffer(*args: Any, **kwargs: Any) -> bool:
    return any(each is None for arg in args if type(arg) is list for each in arg)


def _lacks_state(optimizer: Optimizer, group: Any, *args: Any, **kwargs: Any) -> bool:
    return not all(weight in optimizer.state for weight in group["params"])


def _passing(function: Callable[..., Any], makes_state: Callable[..., bool]) -> Callable[..., Any]:
    @wraps(function)
    def past_the_mode(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not is_only_marking() or makes_state(*args, **kwargs):
            return function(*args, **kwargs)
        mode = torch._C._pop_torch_function_stack()
        try:
            return function(*args, **kwargs)
        finally:
            torch._C._push_on_torch_function_stack(mode)

    return past_the_mode
