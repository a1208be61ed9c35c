"""Operators that take functions: `torch.cond`, flex attention, and what torch.compile makes.

Inductor has no flex attention that trains on the CPU. So in its graphs each call becomes one
operator of ours, which works out the values by torch's plain mathematics, out of sight.
"""

import inspect
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.internals import DispatchKey
from pytest_gpubudget.tracking.modes import pushed

#: These only call their functions, and hand on what they return.
_CALLING = {"cond", "while_loop", "run_and_save_rng_state", "run_with_rng_state"}
#: With what their stand-ins return.
_FLEX = {
    "flex_attention": "(Tensor, Tensor, Tensor)",
    "flex_attention_backward": "(Tensor, Tensor, Tensor, Tensor?[])",
}
#: By the key in a graph: the operator and its arguments, with a `_Slot` for each that varies.
_CALLS: dict[str, tuple[Any, Any]] = {}


def parts_of(func: Any) -> Callable[..., Any] | None:
    """How to run one so that the operators inside are followed. Others show only their results."""
    if func.name() in _FLEX:
        dense: Callable[..., Any] = func.py_kernels[DispatchKey.CompositeExplicitAutograd]
        return dense
    return partial(_following_its_functions, func) if func.name() in _CALLING else None


def _following_its_functions(func: Any, *args: Any, **kwargs: Any) -> Any:
    """The operator itself refuses to run under a mode."""

    def follow(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with pushed(mode):
            return function(*args, **kwargs)

    mode = internals.pop_torch_dispatch_stack(None)
    try:
        return func(*(partial(follow, arg) if callable(arg) else arg for arg in args), **kwargs)
    finally:
        internals.push_on_torch_dispatch_stack(mode)


def fuse_flex_attention(module: fx.GraphModule) -> None:
    for name in _FLEX:
        func = getattr(torch.ops.higher_order, name)
        for node in module.graph.find_nodes(op="call_function", target=func):
            _replace(module, node, name)


class _Slot(int):
    """The position of a tensor among the stand-in's, or from -1 down that of a size."""


def _replace(module: fx.GraphModule, node: fx.Node, name: str) -> None:
    tensors, sizes = list[fx.Node](), list[fx.Node]()

    def slot_for(source: fx.Node) -> Any:
        found = attrgetter(str(source.target))(module) if source.op == "get_attr" else None
        if isinstance(found, fx.GraphModule):
            return found
        if isinstance(source.meta.get("val"), torch.SymInt):
            sizes.append(source)
            return _Slot(-len(sizes))
        tensors.append(source)
        return _Slot(len(tensors) - 1)

    _define()
    _CALLS[key := uuid.uuid4().hex] = node.target, fx.map_arg(node.args, slot_for)
    node.target = getattr(torch.ops.gpubudget, f"_{name}").default
    node.args = tensors, sizes, key
    module.graph.eliminate_dead_code(lambda each: each.op != "get_attr")
    module.recompile()


def _original(tensors: list[torch.Tensor], sizes: list[int], key: str) -> tuple[Any, Any]:
    """The operator behind a call of the stand-in, and its arguments."""
    func, args = _CALLS[key]
    given: list[Any] = [*tensors, *sizes[::-1]]
    return func, fx.node.map_aggregate(args, lambda arg: given[arg] if type(arg) is _Slot else arg)


def arguments(tensors: list[torch.Tensor], sizes: list[int], key: str) -> dict[str, Any]:
    """Those of the stand-in, by the names that torch's own operator has for them."""
    func, args = _original(tensors, sizes, key)
    return dict(zip(inspect.signature(func.__call__).parameters, args, strict=False))


def _call(tensors: list[torch.Tensor], sizes: list[int], key: str) -> Any:
    func, args = _original(tensors, sizes, key)
    with ExitStack() as stack:  # It uses vmap, which a dispatch mode has turned off.
        for name in ("DynamicLayerFrontMode", "Batched", "DynamicLayerBackMode"):
            turned_off = getattr(DispatchKey, f"FuncTorch{name}")
            stack.enter_context(internals.SetExcludeDispatchKeyGuard(turned_off, False))
        return func(*args)


@cache
def _define() -> torch.library.Library:
    library = torch.library.Library("gpubudget", "FRAGMENT")
    for name, results in _FLEX.items():
        library.define(f"_{name}(Tensor[] tensors, SymInt[] sizes, str key) -> {results}")
        library.impl(f"_{name}", _call, "CPU")
        torch.library.register_fake(f"gpubudget::_{name}", _call, lib=library)
    return library
