"""Handing every torch call to a `Redirector`, also from threads, hooks and compiled code."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Proxy
from torch.overrides import TorchFunctionMode

from pytest_gpubudget.predict import warned
from pytest_gpubudget.predict.device.redirector import (
    ON_THE_CARD,
    Redirector,
    Where,
    check_card,
    meaning,
)
from pytest_gpubudget.system.patching import added, in_new_threads, patched
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.internals import set_eval_frame
from pytest_gpubudget.tracking.modes import function_mode, function_modes, unseen

__tracebackhide__ = True


#: Most calls of a small step are these, which run no operator and tell nothing of devices.
_PLAIN_QUESTIONS = frozenset(
    {
        *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "grad_fn")),
        *(getattr(Tensor, name).__get__ for name in ("requires_grad", "is_sparse", "is_leaf")),
        *(Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point, torch.is_complex),
        Tensor.grad.__set__,  # type: ignore[union-attr]
    }
)


class _Mode(TorchFunctionMode):
    """Has no state of its own, as a thread that got it may outlive the test that started it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return _in_a_graph(func, args, kwargs)
        if (redirector := Redirector.current) is None or func in _PLAIN_QUESTIONS:
            return func(*args, **kwargs)
        if types and any(issubclass(kind, Proxy) for kind in types):
            return func(*args, **kwargs)  # torch.fx only notes the call.
        compiler = set_eval_frame(None)  # As torch.compiler.disable does, at a tenth of the cost.
        try:
            return redirector.call(func, args, kwargs)
        finally:
            set_eval_frame(compiler)


def is_innermost() -> bool:
    """Whether the redirection is this thread's innermost mode."""
    return Redirector.current is not None and any(
        isinstance(m, _Mode) for m in function_modes()[-1:]
    )


def _in_a_graph(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """All of redirection that torch.compile can trace."""
    if func is Tensor.cuda:
        return args[0].to(ON_THE_CARD)
    if func is Tensor.get_device and args[0].is_cuda:
        return args[0].device.index
    if func is Tensor.type and len(args) == 1 and not kwargs and args[0].is_cuda:
        return func(args[0]).replace("torch.", "torch.cuda.")
    if func is Tensor.type and len(args) == 2 and isinstance(args[1], str) and "cuda" in args[1]:
        return func(args[0], args[1].replace("cuda.", "")).to(ON_THE_CARD)
    if func is Tensor.unflatten:  # Before 2.14, the compiler cannot follow it from inside a mode.
        return torch.unflatten(*args, **kwargs)
    if func is Tensor.to and len(args) > 1 and _is_cuda(args[1]):
        args = (args[0], ON_THE_CARD, *args[2:])
    if _is_cuda(kwargs.get("device")):
        kwargs = {**kwargs, "device": ON_THE_CARD}
    return func(*args, **kwargs)


def _is_cuda(value: object) -> bool:
    if isinstance(value, torch.device):
        return value.type == "cuda"
    return type(value) is int or (isinstance(value, str) and value.startswith("cuda"))


@contextmanager
def redirected_by(redirector: Redirector) -> Iterator[None]:
    """Hands the calls to `redirector`, in place of an outer one."""
    with ExitStack() as stack:
        if Redirector.current is None:
            # Compiled code may inline the mode, but must not take its handler for code to compile.
            internals.skip_code(_Mode.__torch_function__.__code__)
            stack.enter_context(in_new_threads(partial(function_mode, _Mode)))
            stack.enter_context(_inside_torch())
        stack.enter_context(patched(Redirector, "current", redirector))
        stack.enter_context(function_mode(_Mode))
        stack.enter_context(warned.at_their_callers())
        yield


@contextmanager
def _inside_torch() -> Iterator[None]:
    """A mode is off while torch handles a call, and so in the user's code that torch calls back."""
    hook_up, find_restore = saved_tensors_hooks.__init__, internals.find("get_restore_location")
    tag = torch.serialization.location_tag

    def hook_up_placing(self: Any, pack_hook: Any, unpack_hook: Any) -> None:
        hooks = (pack_hook, unpack_hook)
        is_offloading = type(self).__module__ != "torch.utils.checkpoint"
        hook_up(self, *(_placed(h) if is_offloading and inspect.isroutine(h) else h for h in hooks))

    def tag_placed(storage: Any) -> str:
        redirector = Redirector.current
        if redirector is not None and redirector.residence.was_given(storage.untyped()):
            redirector.residence.read_back([(storage.untyped(), storage.nbytes())])
            return str(Redirector.cuda)
        return str(tag(storage))

    def find_restore_placing(map_location: Any) -> Any:
        def restore(storage: Any, location: str) -> Any:
            target = location if map_location is None else map_location
            target = target.get(location, location) if isinstance(target, dict) else target
            redirector = Redirector.current
            if redirector is None or (where := meaning(target)) is None:
                return usual(storage, location)
            if where is Where.DEVICE:
                redirector.residence.receive([(storage.untyped(), storage.nbytes())])
            return storage

        usual = find_restore(map_location)
        return usual if callable(map_location) else restore

    def move(storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
        """As in `map_location=lambda storage, _: storage.cuda()`."""
        check_card(device)
        if (redirector := Redirector.current) is None or redirector.residence.was_given(storage):
            return storage
        with unseen():
            copy = storage.clone()
        redirector.residence.receive([(copy, copy.nbytes())])
        return copy

    with (
        added(torch.UntypedStorage, "cuda", move),
        internals.replaced("engine_run_backward", _placed(internals.find("engine_run_backward"))),
        patched(saved_tensors_hooks, "__init__", hook_up_placing),
        patched(torch.serialization, "location_tag", tag_placed),
        internals.replaced("get_restore_location", find_restore_placing),
    ):
        yield


def _placed(function: Callable[..., Any]) -> Callable[..., Any]:
    def with_the_mode(*args: Any, **kwargs: Any) -> Any:
        with function_mode(_Mode):
            return function(*args, **kwargs)

    return with_the_mode
