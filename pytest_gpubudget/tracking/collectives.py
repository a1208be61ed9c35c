"""Reading the operators of torch.distributed: which collective one is, and what it sends."""

import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.operators import by_name

#: Assumed, as a test does not say how its ranks are spread over machines.
CARDS_IN_A_MACHINE = 8
_CALLERS = ("torch.distributed.distributed_c10d", "torch.distributed._functional_collectives")
#: By operator of `c10d`: its kind, and the position of the tensors that a rank contributes.
OPERATORS = {
    **dict.fromkeys(("allreduce_", "allreduce_coalesced_"), ("all_reduce", 0)),
    **dict.fromkeys(("allgather_", "_allgather_base_", "allgather_coalesced_"), ("all_gather", 1)),
    "allgather_into_tensor_coalesced_": ("all_gather", 1),
    **dict.fromkeys(("reduce_scatter_", "_reduce_scatter_base_"), ("reduce_scatter", 1)),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    **dict.fromkeys(("alltoall_", "alltoall_base_"), ("all_to_all", 1)),
    **dict.fromkeys(("recv_", "recv_any_source_"), ("recv", 0)),
    **dict.fromkeys(("barrier", "monitored_barrier_"), ("barrier", 0)),
    "broadcast_": ("broadcast", 0),
    "reduce_": ("reduce", 0),
    "gather_": ("gather", 1),
    "scatter_": ("scatter", 1),
    "send": ("send", 0),
}
#: Functional collectives, as DTensor uses, call those inside, where no dispatch mode sees it.
FUNCTIONAL = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor")
#: Their kinds, by how their names start. A rank contributes their first argument.
_FUNCTIONAL_KINDS = {
    **{kind: kind for kind in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all")},
    "broadcast": "broadcast",
    "isend": "send",
    "irecv": "recv",
    "shard_dim_alltoall": "all_to_all",
}


class Collective(NamedTuple):
    """One call, as this rank makes it."""

    kind: str
    #: Of the tensors that this rank contributes.
    size_bytes: int
    ranks: int
    is_root: bool
    #: Its caller goes on at once, and waits for it later.
    is_async: bool = False

    @property
    def bytes_sent(self) -> float:
        return bytes_sent(*self[:4])

    @property
    def link_bytes(self) -> float:
        """What it sends or receives, whichever is more. A link carries both at once."""
        others = self.ranks - 1
        received = {
            **dict.fromkeys(("broadcast", "reduce"), others > 0),
            "gather": others * self.is_root,
            "recv": 1,
        }
        return max(self.bytes_sent, self.size_bytes * received.get(self.kind, 0))

    @property
    def mean_bytes_sent(self) -> float:
        """Over the ranks of its group, one of which is the root."""
        by_root, by_another = (bytes_sent(*self[:3], is_root) for is_root in (True, False))
        return (by_root + (self.ranks - 1) * by_another) / self.ranks


def bytes_sent(kind: str, size_bytes: int, ranks: int, is_root: bool) -> float:
    """What one rank sends by the ring algorithm, which no other undercuts."""
    others = ranks - 1
    factors = {
        "all_reduce": 2 * others / ranks,
        "all_gather": others,
        **dict.fromkeys(("reduce_scatter", "all_to_all", "scatter"), others / ranks),
        "broadcast": is_root and others > 0,
        **dict.fromkeys(("reduce", "gather"), not is_root),
        "send": 1,
    }
    return size_bytes * factors.get(kind, 0)


def collective_of(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Collective | None:
    """None if the operator is no collective."""
    namespace, name = getattr(func, "namespace", None), func.__name__.partition(".")[0]
    if namespace == "c10d" and name in OPERATORS:
        kind, position = OPERATORS[name]
    elif namespace in FUNCTIONAL and (start := _start_of(name)):
        kind, position = _FUNCTIONAL_KINDS[start], 0
    else:
        return None
    given = by_name(func, args, kwargs)
    group = group_of(given)
    with internals.DisableTorchFunction():
        size_bytes = _size(args[position])
    root = given.get("root_rank", given.get("src"))
    options = callers_arguments() if internals.RELEASE < (2, 8) else given
    is_async = namespace == "c10d" and options.get("async_op", True)  # Sending has no such option.
    return Collective(kind, size_bytes, group.size(), root == group.rank(), is_async)


def callers_arguments() -> Mapping[str, Any]:
    """Those of the function of torch.distributed that is running, for what the operators of an
    earlier torch do not tell. DDP calls none.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") in _CALLERS:
            return frame.f_locals
    return {}


def group_of(arguments: Mapping[str, Any]) -> Any:
    """The process group among a collective's arguments, which may be given by its name."""
    group = arguments["process_group" if "process_group" in arguments else "group_name"]
    if isinstance(group, str):
        return internals.resolve_process_group(group)
    return dist.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


def _start_of(name: str) -> str | None:
    return next(filter(name.startswith, _FUNCTIONAL_KINDS), None)


def _size(value: Any) -> int:
    if not isinstance(value, torch.Tensor):
        return sum(map(_size, value))
    if value.is_sparse:
        return _size([internals.values(value), internals.indices(value)])
    return value.nbytes
