"""Letting DTensors, as of tensor parallelism, do on the predicted device what they do on CUDA."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, wraps
from typing import Any

import torch

from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.modes import modes_set_aside
from pytest_gpubudget.tracking.operators import find

__tracebackhide__ = True

#: An owner, a name, and what to put there.
Replacement = tuple[Any, str, Any]

#: Composite operators whose parts on CUDA DTensor knows how to shard.
_SHARDABLE = {"dropout", "scaled_dot_product_attention", "softmax", "log_softmax", "rms_norm"}


def replacements() -> Iterator[Replacement]:
    # It would warn that a CPU's generator cannot be split among ranks, which takes no memory.
    owner, attribute = internals.place("is_rng_supported_mesh")
    warns = getattr(owner, attribute)
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.distributed.") and vars(module).get(attribute) is warns:
            yield module, attribute, lambda mesh: False
    yield from planning_unseen()


def planning_unseen() -> Iterator[Replacement]:
    """DTensor tries each new operator on tensors of its own, which is no work of the card's."""
    owner, name = internals.place("propagate_tensor_meta_non_cached")
    if hasattr(owner, name):
        yield owner, name, _unseen(getattr(owner, name))
    name = "propagate_op_sharding_non_cached"
    yield owner, name, _unseen(_once_for_equal_tensors(getattr(owner, name)))


def _once_for_equal_tensors(plan: Callable[..., Any]) -> Callable[..., Any]:
    """torch plans an optimizer's lists in quadratic time, though the layers are mostly alike."""

    @wraps(plan)
    def plan_the_distinct(propagator: Any, call: Any) -> Any:
        args = call.args_schema
        lists = [at for at, arg in enumerate(args) if isinstance(arg, list | tuple) and arg]
        is_listed = call.op.name().startswith(("aten::_foreach_", "aten::_fused_")) and 0 in lists
        if not is_listed or len({len(args[at]) for at in lists}) > 1:
            return plan(propagator, call)
        rows: dict[tuple[Any, ...], int] = {}
        columns = (args[at] for at in lists)
        numbers = [rows.setdefault(row, len(rows)) for row in zip(*columns, strict=True)]
        fewer = list(args)
        for at, column in zip(lists, zip(*rows, strict=True), strict=True):
            fewer[at] = type(args[at])(column)
        found = plan(propagator, replace(call, args_schema=tuple(fewer)))
        if found.needs_redistribute:
            return plan(propagator, call)
        if isinstance(specs := found.output_spec, list | tuple) and specs:
            found.output_spec = type(specs)(specs[number] for number in numbers)
        return found

    return plan_the_distinct


def _unseen(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def past_the_modes(*args: Any, **kwargs: Any) -> Any:
        with modes_set_aside(), internals.DisableTorchFunction():
            return function(*args, **kwargs)

    return past_the_modes


def can_take_cudas_parts(func: Any, args: Sequence[Any]) -> bool:
    """Whether this is a composite operator on a DTensor, to be taken apart as on CUDA."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    name = func.overloadpacket.__name__
    if name not in _SHARDABLE or not isinstance(args[0], dtensor) or torch.compiler.is_compiling():
        return False
    if name == "rms_norm":
        _shard_rms_norm()
    return True


@cache
def _shard_rms_norm() -> None:
    """The prediction's twins of CUDA's fused RMSNorm get all that DTensor knows of those."""
    tables = vars(internals.find("op_dispatcher").sharding_propagator).values()
    for name in ("_fused_rms_norm", "_fused_rms_norm_backward"):
        original, twin = find(name), getattr(torch.ops.gpubudget, name).default
        for table in tables:
            if isinstance(table, dict) and original in table:
                table[twin] = table[original]
