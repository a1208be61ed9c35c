"""Stand-ins for what distributed code says about CUDA. On a rank, gloo does NCCL's work."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

from pytest_gpubudget.predict.placement import NAMED, cannot_stand_in, check_card
from pytest_gpubudget.ranks import launched

__tracebackhide__ = True

Arguments = dict[str, Any]


def replacements() -> Iterator[tuple[Any, str, Any]]:
    """Each is an owner, a name, and what to put there."""
    if not dist.is_available():
        return
    changes: list[tuple[Any, str, Callable[[Arguments], None]]] = [
        (dist, "init_process_group", _without_nccl),
        (dist, "new_group", _without_nccl),
        (dist, "barrier", _without_cards),
        (torch.nn.parallel.DistributedDataParallel, "__init__", _without_cards),
    ]
    if launched.local_place() is not None:  # These are slow to import.
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import FullyShardedDataParallel

        changes += [
            (DeviceMesh, "__init__", _mesh_on_the_cpu),
            (FullyShardedDataParallel, "__init__", _on_the_predicted_device),
        ]
    for owner, name, change in changes:
        yield owner, name, _changing(getattr(owner, name), change)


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
        if launched.local_place() is None:
            raise cannot_stand_in("NCCL outside profiler.spawn and torchrun")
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
    arguments["device_id"] = NAMED
