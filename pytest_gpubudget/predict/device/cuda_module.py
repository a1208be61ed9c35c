"""Stand-ins for `torch.cuda`, which answer from the prediction."""

from __future__ import annotations

import itertools
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from pytest_gpubudget.model import cards
from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.predict.composites import attention
from pytest_gpubudget.predict.device import cuda_memory, cuda_tools, presence
from pytest_gpubudget.predict.device.redirector import Redirector, check_card
from pytest_gpubudget.predict.time.launcher import Launcher
from pytest_gpubudget.predict.tracer import STREAM, Tracer
from pytest_gpubudget.tracking import frames, internals

__tracebackhide__ = True

#: Shared memory of a multiprocessor, by compute capability.
_SHARED_KIB = {(7, 0): 96, (7, 5): 64, (8, 0): 164, (9, 0): 228, (10, 0): 228}


class _Event:
    def __init__(self, *_: object, **__: object) -> None:
        self._at = 0.0

    def record(self, stream: object = None) -> None:
        self._at = time.perf_counter()

    def elapsed_time(self, end: _Event) -> float:
        return (end._at - self._at) * 1e3

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        """All work is done when its call returns."""

    def synchronize(self) -> None:
        _synchronize()


class _Stream:
    """Each has a cache and a cuBLAS workspace of its own."""

    _numbers = itertools.count(1)

    def __init__(self, *_: object, stream_id: int | None = None, **__: object) -> None:
        self.stream_id = self.cuda_stream = next(self._numbers) if stream_id is None else stream_id
        self._outer: list[int] = []
        self.device, self.device_index, self.priority = Redirector.cuda, Redirector.cuda.index, 0

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def __enter__(self) -> _Stream:
        self._outer.append(STREAM.number)
        STREAM.number = self.stream_id
        return self

    def __exit__(self, *_: object) -> None:
        STREAM.number = self._outer.pop()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Stream) and other.stream_id == self.stream_id

    def __hash__(self) -> int:
        return self.stream_id

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event

    query, synchronize = _Event.query, _Event.synchronize
    wait_stream = wait_event = _Event.wait


class _Device(nullcontext[None]):
    def __init__(self, device: object) -> None:
        super().__init__()
        _use(device)


def _use(device: object) -> None:
    check_card(None if device == -1 else device)


def _synchronize(*_: object, **__: object) -> None:
    if Tracer.current is not None:
        Tracer.current.settle()
        Tracer.current.allocator.synchronize()
        Tracer.current.launcher.wait("synchronize", is_debugged=False)


def _record_stream(tensor: torch.Tensor, stream: _Stream) -> None:
    if Tracer.current is not None:
        with internals.DisableTorchFunction():
            Tracer.current.share_with_a_stream(tensor)


def _release_workspaces() -> None:
    if Tracer.current is not None:
        Tracer.current.release_workspaces()


def _card() -> Card:
    if Tracer.current is not None:
        return Tracer.current.card
    return presence.shown_card() or cards.find(cards.DEFAULT)


def _properties(card: Card) -> SimpleNamespace:
    shared_bytes = 1024 * _SHARED_KIB.get(card.capability, 100)
    return SimpleNamespace(
        name=f"{card.name} (predicted)",
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=card.memory_bytes,
        multi_processor_count=card.multiprocessors,
        max_threads_per_multi_processor=card.threads_per_multiprocessor,
        warp_size=32,
        L2_cache_size=card.cache_bytes,
        # Nominal, but together they give the card's bandwidth, at two transfers a clock.
        memory_bus_width=4000,
        memory_clock_rate=1000 * card.gb_per_s,
        clock_rate=1_500_000,
        pci_domain_id=0,
        pci_bus_id=Redirector.cuda.index + 1,
        pci_device_id=0,
        regs_per_multiprocessor=2**16,
        max_threads_per_block=1024,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=shared_bytes - 1024 * (card.capability >= (8, 0)),
        shared_memory_per_multiprocessor=shared_bytes,
        gcnArchName=f"{card.name} (predicted)",
        is_integrated=0,
        is_multi_gpu_board=0,
        uuid=uuid.UUID(int=Redirector.cuda.index),
    )


def _set_sync_debug_mode(debug_mode: int | str) -> None:
    names = ["default", "warn", "error"]
    Launcher.debug_mode = names.index(debug_mode) if isinstance(debug_mode, str) else debug_mode


def _functions() -> dict[str, Callable[..., Any]]:
    readings: dict[str, Callable[[], object]] = {
        **dict.fromkeys(("init", "ipc_collect", "set_rng_state", "set_rng_state_all"), type(None)),
        "get_sync_debug_mode": lambda: Launcher.debug_mode,
        "current_device": lambda: Redirector.cuda.index,
        "current_stream": lambda: _Stream(stream_id=STREAM.number),
        "default_stream": lambda: _Stream(stream_id=0),
        "get_device_capability": lambda: _card().capability,
        "get_device_name": lambda: _properties(_card()).name,
        "get_rng_state": torch.get_rng_state,
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "initial_seed": torch.initial_seed,
        "synchronize": _synchronize,
        **cuda_memory.readings(_card),
    }
    others: dict[str, Any] = {
        "Event": _Event,
        "ExternalStream": lambda stream_ptr, device=None: _Stream(stream_id=stream_ptr),
        "Stream": _Stream,
        "device": _Device,
        "device_index": _Device,
        "set_device": _use,
        "is_bf16_supported": lambda including_emulation=True: (
            including_emulation or _card().capability >= (8, 0)
        ),
        "set_sync_debug_mode": _set_sync_debug_mode,
        "stream": lambda stream: stream or nullcontext(),
        "set_stream": lambda stream: setattr(STREAM, "number", stream.stream_id),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }
    functions = {name: _whatever_it_is_given(read) for name, read in readings.items()}
    return functions | others | cuda_memory.FUNCTIONS


def _whatever_it_is_given(read: Callable[[], object]) -> Callable[..., object]:
    return lambda *_, **__: read()


def _outside_torch(stand_in: Callable[..., Any], truth: Callable[..., Any]) -> Callable[..., Any]:
    """torch itself is told the truth, so that it never reaches for CUDA."""
    constant = torch.compiler.assume_constant_result(lambda: stand_in())

    def either(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return constant()
        is_inside = sys._getframe(1).f_code.co_filename.startswith((frames.TORCH, frames.OWN))
        return truth(*args, **kwargs) if is_inside else stand_in()

    return either


def _can_use(backend: str, truth: Callable[..., bool]) -> Callable[..., bool]:
    def can_use(params: Any, debug: bool = False) -> bool:
        current = Redirector.current if presence.is_asked_from_outside() else None
        if current is None or not current.has(params.query):
            return truth(params, debug)
        names = ("query", "key", "value", "attn_mask", "is_causal", "enable_gqa")
        given = {name: getattr(params, name, False) for name in names}
        return backend in attention.usable(_card(), given | {"dropout_p": params.dropout})

    return can_use


def replacements() -> Iterator[tuple[Any, str, Any]]:
    """Each is an owner, a name, and what to put there."""
    cuda: Any = torch.cuda
    accelerator = getattr(torch, "accelerator", None)
    for name, function in _functions().items():
        modules = (cuda, cuda.memory, cuda.random, cuda.streams, accelerator)
        yield from ((module, name, function) for module in modules if name in vars(module or int))
    for module, name, answer in (
        (cuda, "is_initialized", lambda: True),
        (cuda, "get_device_properties", lambda: _properties(_card())),
        (accelerator, "current_device_index", lambda: Redirector.cuda.index),
    ):
        if hasattr(module, name):
            yield module, name, _outside_torch(answer, getattr(module, name))
    for backend in ("flash", "efficient", "cudnn"):
        if hasattr(torch.backends.cuda, name := f"can_use_{backend}_attention"):
            yield torch.backends.cuda, name, _can_use(backend, getattr(torch.backends.cuda, name))
    yield from cuda_tools.replacements()
    yield *internals.place("cuda_clearCublasWorkspaces"), _release_workspaces
    yield Launcher, "debug_mode", 0
    yield torch.Tensor, "record_stream", _record_stream
