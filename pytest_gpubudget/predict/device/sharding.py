"""Stand-ins that let device meshes and FSDP run on the predicted device.

FSDP, and the functions that distribute a tensor, are told of the card as the user's code is. So
they take their branches for CUDA, with its moves and streams. Inside an operator, where no call is
redirected, a mesh is of CPUs as its tensors are.
"""

import inspect
import sys
from collections.abc import Iterator
from functools import wraps
from typing import Any

import torch

from pytest_gpubudget.predict.device import dtensors, presence
from pytest_gpubudget.predict.device.dtensors import Replacement
from pytest_gpubudget.predict.device.redirector import ON_THE_CARD, Redirector, check_card
from pytest_gpubudget.predict.device.residence import TAGS
from pytest_gpubudget.predict.tracer import Tracer
from pytest_gpubudget.system import roles
from pytest_gpubudget.tracking import frames, internals
from pytest_gpubudget.tracking.modes import unseen

__tracebackhide__ = True

#: The device type of a mesh of cards. It is equal to "cpu", and its slices get this very object.
_CARDS = "CPU".lower()


def replacements() -> Iterator[Replacement]:
    """Each is an owner, a name, and what to put there."""
    yield from _meshes()
    yield from _fsdp()
    yield from dtensors.replacements()


def _meshes() -> Iterator[Replacement]:
    from torch.distributed.device_mesh import DeviceMesh

    start, own = DeviceMesh.__init__, vars(DeviceMesh).get("device_type")
    with unseen():
        on_the_card = torch.empty(0, device="cpu")
        TAGS.put([(on_the_card.untyped_storage(), 0)])

    @wraps(start)
    def start_on_the_cpu(mesh: Any, /, device_type: str, *args: Any, **kwargs: Any) -> None:
        # Where torch chooses for itself, it knows of no GPU.
        is_default = frames.caller((frames.OWN, inspect.getfile(DeviceMesh))).startswith(
            frames.TORCH
        )
        if device_type == "cuda" or (device_type == "cpu" and is_default and presence.is_shown()):
            device_type = _CARDS
        start(mesh, device_type, *args, **kwargs)

    def device_type(mesh: Any) -> Any:
        """What the caller would be told of a tensor on the card."""
        kind = own.fget(mesh) if own else vars(mesh)["device_type"]
        if kind != "cpu" or torch.compiler.is_compiling():
            return kind
        caller = sys._getframe(1).f_code
        # What torch shards is budgeted on the card, even over a mesh that was made for CPUs.
        is_budgeted = presence.is_shown() and caller.co_filename.startswith(frames.TORCH)
        if kind is not _CARDS and not is_budgeted:
            return kind
        # That one would gather the whole tensor on CPUs, in place of an all-to-all.
        is_told = caller.co_name == "shard_dim_alltoall" or on_the_card.is_cuda
        return "cuda" if is_told else kind

    def keep(mesh: Any, kind: str) -> None:
        """In an earlier torch it is a plain attribute."""
        vars(mesh)["device_type"] = kind

    yield DeviceMesh, "__init__", start_on_the_cpu
    yield DeviceMesh, "device_type", property(device_type, None if own else keep)


class _Cuda:
    """`torch.cuda` for FSDP, which as a part of torch would be told that there is no GPU."""

    def is_available(self) -> bool:
        return True

    def device_count(self) -> int:
        return (roles.local_place() or (0, 1))[1]

    def Event(self) -> Any:
        """FSDP waits for one only so that the host is at most two layers ahead of the card."""
        event: Any = torch.cuda.Event()
        event.synchronize = _catch_up
        return event

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda, name)


def _catch_up() -> None:
    """Blocks that other streams have used are free again. The card still has work in hand."""
    if (tracer := Tracer.current) is not None:
        tracer.settle()
        tracer.allocator.synchronize()


def _fsdp() -> Iterator[Replacement]:
    from torch.distributed.fsdp import FullyShardedDataParallel

    start = FullyShardedDataParallel.__init__
    signature = inspect.signature(start)

    @wraps(start)
    def start_on_the_card(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        check_card(call.arguments.get("device_id"))
        call.arguments["device_id"] = Redirector.cuda
        start(*call.args, **call.kwargs)

    yield FullyShardedDataParallel, "__init__", start_on_the_card
    yield *internals.place("from_device"), staticmethod(lambda device: _Cuda())
    if (2, 6) <= internals.RELEASE < (2, 9):  # This operator is told a device, and allocates there.
        copy_in = torch.ops.fsdp.all_gather_copy_in

        def copy_in_on_the_cpu(*args: Any) -> Any:
            return copy_in(*(ON_THE_CARD if type(arg) is torch.device else arg for arg in args))

        vars(copy_in_on_the_cpu)["default"] = copy_in.default
        yield torch.ops.fsdp, "all_gather_copy_in", copy_in_on_the_cpu
