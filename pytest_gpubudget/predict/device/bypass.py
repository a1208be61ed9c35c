"""Letting torch's own optimizers pass the redirection where it has nothing to do.

They make most of a small step's calls, and name no device. What redirecting those costs would be
part of every step, and would make a slowdown look smaller.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from torch.optim import Optimizer

from pytest_gpubudget.predict.device.intercepting import is_innermost
from pytest_gpubudget.predict.device.redirector import Redirector
from pytest_gpubudget.system.patching import added
from pytest_gpubudget.tracking import internals

__tracebackhide__ = True


@contextmanager
def for_optimizers(while_predicting: bool = False) -> Iterator[None]:
    """Only for the parts that call no code of the user's, and only once the state is made.

    A prediction needs to know the device of what the update itself makes, so that is left out.
    """
    with ExitStack() as stack:
        for owner, name, makes_state in _parts(while_predicting) if Redirector.current else ():
            stack.enter_context(added(owner, name, _passing(getattr(owner, name), makes_state)))
        yield


def _parts(while_predicting: bool) -> Iterator[tuple[Any, str, Callable[..., bool]]]:
    _, chooser = internals.place("default_to_fused_or_foreach")
    _, method = internals.place("init_group")
    yield Optimizer, "zero_grad", _never
    for kind in vars(torch.optim).values():
        if isinstance(kind, type) and issubclass(kind, Optimizer):
            module, name = sys.modules[kind.__module__], kind.__module__.rpartition(".")[2]
            if name in vars(module) and not while_predicting:
                yield module, name, _lacks_a_buffer
            if chooser in vars(module):
                yield module, chooser, _never
            if method in vars(kind):
                yield kind, method, _lacks_state


def _never(*args: Any, **kwargs: Any) -> bool:
    return False


def _lacks_a_buffer(*args: Any, **kwargs: Any) -> bool:
    return any(each is None for arg in args if type(arg) is list for each in arg)


def _lacks_state(optimizer: Optimizer, group: Any, *args: Any, **kwargs: Any) -> bool:
    has_none = isinstance(optimizer, torch.optim.SGD) and not group["momentum"]
    return not has_none and not all(weight in optimizer.state for weight in group["params"])


def _passing(function: Callable[..., Any], makes_state: Callable[..., bool]) -> Callable[..., Any]:
    @wraps(function)
    def past_the_mode(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not is_innermost() or makes_state(*args, **kwargs):
            return function(*args, **kwargs)
        mode = internals.pop_torch_function_stack()
        try:
            return function(*args, **kwargs)
        finally:
            internals.push_on_torch_function_stack(mode)

    return past_the_mode
