"""Stand-ins for what distributed code says about CUDA. On a rank, gloo does NCCL's work."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist

from pytest_gpubudget.predict.device.redirector import ON_THE_CARD, cannot_stand_in, check_card
from pytest_gpubudget.system import roles
from pytest_gpubudget.system.patching import added

__tracebackhide__ = True

Arguments = dict[str, Any]


@contextmanager
def standing_in() -> Iterator[None]:
    with ExitStack() as stack:

        def change(owner: Any, name: str, how: Callable[[Arguments], None]) -> None:
            stack.enter_context(added(owner, name, _changing(getattr(owner, name), how)))

        @cache
        def change_sharding() -> None:
            """These are slow to import, and of no use without a process group."""
            from torch.distributed.device_mesh import DeviceMesh
            from torch.distributed.fsdp import FullyShardedDataParallel

            change(DeviceMesh, "__init__", _mesh_on_the_cpu)
            change(FullyShardedDataParallel, "__init__", _on_the_predicted_device)

        def start_group(arguments: Arguments) -> None:
            change_sharding()
            _without_nccl(arguments)

        if dist.is_available():
            change(dist, "init_process_group", start_group)
            change(dist, "new_group", _without_nccl)
            change(dist, "barrier", _without_cards)
            change(torch.nn.parallel.DistributedDataParallel, "__init__", _without_cards)
            if roles.local_place() is not None or dist.is_initialized():
                change_sharding()
        yield


def _changing(function: Callable[..., Any], change: Callable[[Arguments], None]) -> Any:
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


def _mesh_on_the_cpu(arguments: Arguments) -> None:
    if arguments.get("device_type") == "cuda":
        arguments["device_type"] = "cpu"


def _on_the_predicted_device(arguments: Arguments) -> None:
    _without_cards(arguments)
    arguments["device_id"] = ON_THE_CARD
