"""Putting torch's modes on and off without disturbing those of the user."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode, enable_reentrant_dispatch

from pytest_gpubudget.system.patching import added
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.internals import TorchDispatchMode

_AUTOCAST = (internals.DispatchKey.AutocastCPU, internals.DispatchKey.AutocastCUDA)


@contextmanager
def pushed(mode: TorchDispatchMode) -> Iterator[None]:
    """Like `with mode`, without its process-wide flags, which are not safe across threads."""
    internals.push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        internals.pop_torch_dispatch_stack(None)


def following_parts(
    mode: TorchDispatchMode, func: Any, parts: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Runs a composite operator that has come to the mode whole, as under inference_mode.

    torch has turned autocast off by then. Without a mode, it would still cast for the parts.
    """
    passed = internals.dispatch_tls_local_exclude_set()
    with enable_reentrant_dispatch():
        if internals.is_any_autocast_enabled():
            still_due = [key for key in _AUTOCAST if not _has_cast_for(func, key)]
            for key in (*still_due, internals.DispatchKey.PythonTLSSnapshot):
                passed = passed.remove(key)
            with internals.ExcludeDispatchKeyGuard(passed), pushed(mode):
                return parts(*args, **kwargs)
    with pushed(mode):
        return parts(*args, **kwargs)


def _has_cast_for(func: Any, key: Any) -> bool:
    has_kernel = internals.dispatch_has_kernel_for_dispatch_key(name := func.name(), key)
    return has_kernel and not internals.dispatch_kernel_for_dispatch_key_is_fallthrough(name, key)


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
