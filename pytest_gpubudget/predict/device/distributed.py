"""Stand-ins for what process groups and DDP say about CUDA. On a rank, gloo does NCCL's work."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist

from pytest_gpubudget.predict.device import sharding, sync_batch_norm
from pytest_gpubudget.predict.device.redirector import CALL, cannot_stand_in, check_card
from pytest_gpubudget.system import roles
from pytest_gpubudget.system.patching import added, patched
from pytest_gpubudget.tracking import internals

__tracebackhide__ = True

Arguments = dict[str, Any]


@contextmanager
def standing_in() -> Iterator[None]:
    with ExitStack() as stack:

        def change(owner: Any, name: str, how: Callable[[Arguments], None]) -> None:
            stack.enter_context(added(owner, name, changing(getattr(owner, name), how)))

        @cache
        def change_sharding() -> None:
            """It is slow to import, and of no use without a process group."""
            for owner, name, value in list(sharding.replacements()):
                stack.enter_context(added(owner, name, value))
            stack.enter_context(sync_batch_norm.standing_in())

        def start_group(arguments: Arguments) -> None:
            change_sharding()
            _without_nccl(arguments)

        if dist.is_available():
            change(dist, "init_process_group", start_group)
            change(dist, "new_group", _without_nccl)
            change(dist, "barrier", _without_cards)
            change(torch.nn.parallel.DistributedDataParallel, "__init__", _without_cards)
            stack.enter_context(_placing_buckets())
            if roles.local_place() is not None or dist.is_initialized():
                change_sharding()
        yield


def changing(function: Callable[..., Any], change: Callable[[Arguments], None]) -> Any:
    """`function`, with its arguments first passed by name to `change`, which may edit them."""
    signature = inspect.signature(function)

    @wraps(function)
    def changed(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        change(call.arguments)
        return function(*call.args, **call.kwargs)

    return changed


def _without_nccl(arguments: Arguments) -> None:
    if "nccl" in str(arguments.get("backend")).lower():
        if roles.local_place() is None and arguments.get("world_size", 1) != 1:
            raise cannot_stand_in("NCCL on several ranks, outside profiler.spawn and torchrun")
        arguments["backend"] = "gloo"
        arguments.pop("pg_options", None)
    _without_cards(arguments)


def _without_cards(arguments: Arguments) -> None:
    cards = [arguments.pop(name, None) for name in ("device_id", "output_device")]
    for card in (*cards, *(arguments.pop("device_ids", None) or ())):
        check_card(card)


@contextmanager
def _placing_buckets() -> Iterator[None]:
    """DDP makes its buckets in C++, beside the weights. No torch function says where that is."""
    start, rebuild = internals.Reducer.__init__, internals.find("rebuild_buckets")
    #: By the id of a reducer, which takes no attributes: a weight of its model.
    weights: dict[int, weakref.ref[torch.Tensor]] = {}

    def start_beside(reducer: Any, params: list[torch.Tensor], *args: Any, **kwargs: Any) -> None:
        weights[id(reducer)] = weakref.ref(params[0])
        with patched(CALL, "args", (params[0],)):
            start(reducer, params, *args, **kwargs)

    def rebuild_beside(reducer: Any) -> Any:
        weight = weights.get(id(reducer))
        with patched(CALL, "args", (weight and weight(),)):
            return rebuild(reducer)

    with (
        added(internals.Reducer, "__init__", start_beside),
        added(*internals.place("rebuild_buckets"), rebuild_beside),
    ):
        yield
