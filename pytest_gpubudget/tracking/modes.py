"""Putting torch's modes on and off without disturbing those of the user."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from pytest_gpubudget.system.patching import added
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
def unseen() -> Iterator[None]:
    """No mode of either kind sees what runs inside."""
    with internals.DisableTorchFunction(), internals.DisableTorchDispatch():
        yield


@contextmanager
def modes_set_aside(until: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Takes off dispatch modes, innermost first. Those by which torch itself traces stay on."""
    taken = []
    while (mode := internals.get_current_dispatch_mode()) and not (mode.is_infra_mode() or until()):
        taken.append(internals.pop_torch_dispatch_stack(None))
    try:
        yield
    finally:
        for mode in reversed(taken):
            internals.push_on_torch_dispatch_stack(mode)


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


def constructing_subclasses() -> AbstractContextManager[None]:
    """Under a dispatch mode, torch's constructor fails for a subclass, as for `CausalBias`."""
    construct = Tensor.__new__

    def construct_plainly(kind: type[Tensor], *args: Any, **kwargs: Any) -> Any:
        if kind is Tensor or not internals.len_torch_dispatch_stack():
            return construct(kind, *args, **kwargs)
        plain = construct(Tensor, *args, **kwargs)
        with internals.DisableTorchDispatch():
            return plain.as_subclass(kind)

    return added(Tensor, "__new__", staticmethod(construct_plainly))


def function_modes() -> list[TorchFunctionMode]:
    """Innermost last."""
    count = internals.len_torch_function_stack()
    return [internals.get_function_stack_at(index) for index in range(count)]
