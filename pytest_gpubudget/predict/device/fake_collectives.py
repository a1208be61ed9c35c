"""Collectives of one rank that stands for all, under `fake=True`.

torch's fake process group would copy tensors that have no data, and sum nothing. So this module
answers in its place, as if every other rank held what this one does.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pytest_gpubudget.predict.fake import NoData, lacks_data
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.collectives import (
    FUNCTIONAL,
    OPERATORS,
    Collective,
    callers_arguments,
    collective_of,
    group_of,
)
from pytest_gpubudget.tracking.modes import pushed
from pytest_gpubudget.tracking.operators import by_name, tensors_in

__tracebackhide__ = True

_NAMESPACES = {"c10d", "fsdp", *FUNCTIONAL}
#: Is handed each collective, with a function that carries it out, and returns what that does.
Observer = Callable[[Collective, Callable[[], Any]], Any]


def carried_out_alone(observer: Observer) -> AbstractContextManager[None]:
    """Teaches `NoData` collectives. A mode of their own would slow every other operator."""
    # torch has wrapped it in torch.compiler.disable, and nothing compiles here.
    any_other = inspect.unwrap(NoData.__torch_dispatch__)

    def dispatch(mode: NoData, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (namespace := getattr(func, "namespace", None)) not in _NAMESPACES:
            return any_other(mode, func, types, args, kwargs)
        kwargs = kwargs or {}
        if any(kind.__module__.startswith("torch.distributed.") for kind in types):
            return NotImplemented  # A DTensor goes first, and its collectives come here.
        if namespace != "c10d":
            # These are made of other operators, and some return their arguments without saying so.
            with pushed(mode):
                keys = internals.DispatchKeySet(internals.DispatchKey.CPU)
                return func.redispatch(keys, *args, **kwargs)
        if (found := collective_of(func, args, kwargs)) is None:
            return any_other(mode, func, types, args, kwargs)
        with pushed(mode):
            return observer(found, partial(_carry_out, found, func, args, kwargs))

    return patched(NoData, "__torch_dispatch__", dispatch)


def _carry_out(call: Collective, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    _, position = OPERATORS[func.overloadpacket.__name__]
    results, sources = tensors_in(args[:1]), tensors_in(args[position : position + 1])
    with internals.DisableTorchFunction(), torch.no_grad():
        _exchange(call, results, sources, by_name(func, args, kwargs))
    work = _finished_work(results, sources if position else [])
    # An operator returns its work, after its results if it returns those too.
    return (None, work, (args[0], work))[len(internals.schema_of(func).returns)]


def _exchange(
    call: Collective, results: list[Tensor], sources: list[Tensor], given: dict[str, Any]
) -> None:
    """Gives `results` the values that they would get, where those can be known."""
    if call.kind in ("send", "barrier") or (call.kind == "broadcast" and call.is_root):
        return
    if call.kind in ("all_reduce", "reduce"):
        for tensor in results:
            _reduce(tensor, call.ranks, given)
        return
    is_known = call.kind != "recv" and (call.is_root or "root_rank" not in given)
    if not is_known or any(map(lacks_data, (*sources, *results))):
        _forget(results)
        return
    received = _received(call, sources, given)
    if received is None or received.numel() != sum(tensor.numel() for tensor in results):
        _forget(results)
        return
    for tensor, part in zip(results, received.split([t.numel() for t in results]), strict=True):
        tensor.copy_(part.view(tensor.shape))
        if call.kind == "reduce_scatter":
            _reduce(tensor, call.ranks, given)


def _received(call: Collective, sources: list[Tensor], given: dict[str, Any]) -> Tensor | None:
    """All that comes to this rank, end to end. None if the ranks' parts differ in size."""
    if any(len(set(given.get(f"{end}_split_sizes") or ())) > 1 for end in ("input", "output")):
        return None
    rank, flat = group_of(given).rank(), [tensor.reshape(-1) for tensor in sources]
    # A coalesced call has one result for each source. Otherwise the sources are one whole.
    is_coalesced = "outputs" in given
    wholes = flat if is_coalesced else [torch.cat(flat)]
    if call.kind in ("all_gather", "gather"):
        return torch.cat([whole.repeat(call.ranks) for whole in wholes])
    if any(whole.numel() % call.ranks for whole in wholes):
        return None
    own = torch.cat([whole.tensor_split(call.ranks)[rank] for whole in wholes])
    return own.repeat(call.ranks) if call.kind == "all_to_all" else own


def _reduce(tensor: Tensor, ranks: int, given: dict[str, Any]) -> None:
    """The mean, the least and the largest of equal values are that value."""
    if lacks_data(tensor) or tensor.dtype is torch.bool:
        return
    how = _reduction(given["reduce_op"])
    if how == dist.ReduceOp.SUM:
        tensor.mul_(ranks)
    elif how == dist.ReduceOp.PRODUCT:
        tensor.pow_(ranks)
    elif how is None or how in (dist.ReduceOp.PREMUL_SUM, dist.ReduceOp.BXOR):
        _forget([tensor])


def _reduction(boxed: Any) -> Any:
    """Which it is. Before torch 2.10 only the caller's arguments tell, and DDP's own is a sum."""
    if hasattr(boxed, "op"):
        return dist.ReduceOp.RedOpType(boxed.op())
    given = callers_arguments()
    return given.get("op", getattr(dist.ReduceOp, given.get("reduceOp", "sum").upper(), None))


def _forget(tensors: list[Tensor]) -> None:
    assert NoData.current is not None
    NoData.current.storages.forget(*tensors)


class _Results(list[Tensor]):
    """A collective's results, which keep its sources alive as a real back end's work does."""

    sources: list[Tensor]


def _finished_work(results: list[Tensor], sources: list[Tensor]) -> Any:
    if sources:
        results = _Results(results)
        results.sources = sources
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(results)
    return internals.create_work_from_future(future).boxed()
