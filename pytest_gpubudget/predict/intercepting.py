"""Handing every torch call to a `Placer`, also from threads, hooks and compiled code."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from pytest_gpubudget.modes import function_mode, function_modes, hide_from_dynamo
from pytest_gpubudget.patching import in_new_threads, patched
from pytest_gpubudget.predict.placement import Placer, Where, meaning

__tracebackhide__ = True


class _Mode(TorchFunctionMode):
    """Has no state of its own, as a thread that got it may outlive the test that started it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return _in_a_graph(func, args, kwargs)
        if (placer := Placer.current) is None:
            return func(*args, **kwargs)
        compiler = set_eval_frame(None)  # As torch.compiler.disable does, at a tenth of the cost.
        try:
            return placer.call(func, args, kwargs)
        finally:
            set_eval_frame(compiler)


def is_only_marking() -> bool:
    """Whether this thread's innermost mode is the redirection, and no peak is being predicted."""
    placer, modes = Placer.current, function_modes()
    is_innermost = bool(modes) and isinstance(modes[-1], _Mode)
    return is_innermost and placer is not None and not placer.places.follows_operators


def _in_a_graph(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """All of redirection that torch.compile can trace."""
    if func is Tensor.cuda:
        return args[0]
    if func is Tensor.to and len(args) > 1 and _is_cuda(args[1]):
        args = (args[0], "cpu", *args[2:])
    if _is_cuda(kwargs.get("device")):
        kwargs = {**kwargs, "device": "cpu"}
    return func(*args, **kwargs)


def _is_cuda(value: object) -> bool:
    if isinstance(value, torch.device):
        return value.type == "cuda"
    return isinstance(value, str) and value.startswith("cuda")


@contextmanager
def placing(placer: Placer) -> Iterator[None]:
    """Hands the calls to `placer`, in place of an outer one."""
    with ExitStack() as stack:
        if Placer.current is None:
            hide_from_dynamo(_Mode)
            stack.enter_context(in_new_threads(partial(function_mode, _Mode)))
            stack.enter_context(_inside_torch())
        stack.enter_context(patched(Placer, "current", placer))
        stack.enter_context(function_mode(_Mode))
        yield


@contextmanager
def _inside_torch() -> Iterator[None]:
    """A mode is off while torch handles a call, and so in the user's code that torch calls back."""
    autograd: Any = torch.autograd
    hook_up, find_restore = saved_tensors_hooks.__init__, torch.serialization._get_restore_location
    tag = torch.serialization.location_tag

    def hook_up_placing(self: Any, pack_hook: Any, unpack_hook: Any) -> None:
        hooks = (pack_hook, unpack_hook)
        is_offloading = type(self).__module__ != "torch.utils.checkpoint"
        hook_up(self, *(_placed(h) if is_offloading and inspect.isroutine(h) else h for h in hooks))

    def tag_placed(storage: Any) -> str:
        placer = Placer.current
        if placer is not None and placer.places.was_given(storage.untyped()):
            return str(Placer.cuda)
        return str(tag(storage))

    def find_restore_placing(map_location: Any) -> Any:
        def restore(storage: Any, location: str) -> Any:
            target = location if map_location is None else map_location
            target = target.get(location, location) if isinstance(target, dict) else target
            placer = Placer.current
            if placer is None or (where := meaning(target)) is None:
                return usual(storage, location)
            if where is Where.DEVICE:
                placer.places.put([(storage.untyped(), storage.nbytes())])
            return storage

        usual = find_restore(map_location)  # type: ignore[no-untyped-call]
        return usual if callable(map_location) else restore

    with (
        patched(autograd, "_engine_run_backward", _placed(autograd._engine_run_backward)),
        patched(saved_tensors_hooks, "__init__", hook_up_placing),
        patched(torch.serialization, "location_tag", tag_placed),
        patched(torch.serialization, "_get_restore_location", find_restore_placing),
    ):
        yield


def _placed(function: Callable[..., Any]) -> Callable[..., Any]:
    def with_the_mode(*args: Any, **kwargs: Any) -> Any:
        with function_mode(_Mode):
            return function(*args, **kwargs)

    return with_the_mode
