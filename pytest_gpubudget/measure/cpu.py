"""Exact live tensor bytes on the CPU, from a dispatch mode and weak references to storages."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from pytest_gpubudget.measure import compiled, work
from pytest_gpubudget.measure.patching import patched
from pytest_gpubudget.measure.tensors import Block, Holding, blocks_of
from pytest_gpubudget.model import GpuStatus, Memory, Peaks

# Several times what the mode costs on current processors: it only ever excuses a slow step.
_OPERATOR_COST_S = 50e-6

# Autograd does these in place, unless a dispatch mode is on.
_IN_PLACE_IN_BACKWARD = {
    torch.ops.aten.add,
    torch.ops.aten.index_add,
    torch.ops.aten.index_put,
    torch.ops.aten.scatter,
    torch.ops.aten.scatter_add,
}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class _Entry(weakref.ref[Any]):
    __slots__ = ("key", "size_bytes")
    key: int
    size_bytes: int


class _Ledger:
    """The allocations that are alive, and their peak."""

    def __init__(self) -> None:
        self.live_bytes = 0
        self.peak_bytes = 0
        self.operators = 0
        self.counter = work.WorkCounter(compiled.COMPILES_UNDER_MODE)
        self.other_devices: set[str] = set()
        self._entries: dict[int, _Entry] = {}
        self._undecided: tuple[int, _Entry] | None = None

    def see(self, values: Iterable[Any]) -> None:
        """Enters the tensors among `values`; one made out of sight counts from its first use."""
        for value in values:
            kind = type(value)
            if kind in _PLAIN and value.is_cpu:
                try:
                    storage = value.untyped_storage()
                except NotImplementedError:  # Sparse and oneDNN tensors have none.
                    self.add(blocks_of(value))
                else:
                    if not value._is_zerotensor():
                        self._enter(storage, storage.nbytes())
            elif kind is list or kind is tuple:
                self.see(value)
            elif isinstance(value, torch.Tensor):
                with torch._C.DisableTorchFunction():
                    self.add(blocks_of(value))

    def add(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if block.device.type == "cpu":
                self._enter(block.owner, block.size_bytes)
            else:
                self.other_devices.add(block.device.type)

    def _enter(self, owner: object, size_bytes: int) -> None:
        entry = self._entries.get(id(owner))
        if entry is None:
            entry = self._entries[id(owner)] = _Entry(owner, self._release)
            entry.key, entry.size_bytes = id(owner), 0
        self.live_bytes += size_bytes - entry.size_bytes
        entry.size_bytes = size_bytes

    def _release(self, entry: Any) -> None:
        self._entries.pop(entry.key, None)
        self.live_bytes -= entry.size_bytes

    def mark_peak(self, replaces: object = None) -> None:
        """`replaces` is an input that does not count if it is gone before the next operator."""
        if self.live_bytes <= self.peak_bytes:
            return
        entry = None
        if isinstance(replaces, torch.Tensor) and torch._C._has_storage(replaces):
            entry = self._entries.get(id(replaces.untyped_storage()))
        if entry is None:
            self.peak_bytes = self.live_bytes
        else:
            self._undecided = (self.live_bytes, entry)

    def settle(self) -> None:
        if (undecided := self._undecided) is not None:
            live_bytes, entry = undecided
            self._undecided = None
            if entry() is None:
                live_bytes -= entry.size_bytes
            self.peak_bytes = max(self.peak_bytes, live_bytes)

    def close(self) -> None:
        self._entries.clear()


class _Mode(TorchDispatchMode):
    """Has no state of its own, as a thread that got it may outlive the test that started it."""

    supports_higher_order_operators = True
    ledger: _Ledger | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        ledger = _Mode.ledger
        if ledger is None:
            return func(*args, **kwargs)
        _, composite, in_place_in_backward, operator = _TRAITS.get(id(func)) or _traits(func)
        if composite and all(kind in _PLAIN for kind in types) and _is_dense(args):
            with _pushed(self):
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        ledger.settle()
        ledger.operators += 1
        ledger.see(args)
        result = func(*args, **kwargs)
        ledger.see((result,))
        in_place = in_place_in_backward and torch._C._current_graph_task_id() != -1
        ledger.mark_peak(args[0] if in_place else None)
        if operator is not None:
            ledger.counter.count(operator, args, result)
        return result


class _Traits(NamedTuple):
    #: Kept so that its id stays taken. An operator's own hash is too slow for a key.
    func: Any
    #: Made of other operators. Under inference_mode it arrives whole, hiding its temporaries.
    composite: bool
    in_place_in_backward: bool
    operator: work.Operator | None


_TRAITS: dict[int, _Traits] = {}


def _traits(func: Any) -> _Traits:
    composite = in_place = False
    if isinstance(func, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(func.name()):
        implicit, *own = (
            torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)
            for key in ("CompositeImplicitAutograd", "CPU", "CUDA", "CompositeExplicitAutograd")
        )
        composite = implicit and not any(own)
        in_place = func.overloadpacket in _IN_PLACE_IN_BACKWARD
    _TRAITS[id(func)] = _Traits(func, composite, in_place, work.describe(func))
    return _TRAITS[id(func)]


def _is_dense(args: Iterable[Any]) -> bool:
    """Other layouts may have a kernel of their own for a composite operator."""
    return all(
        arg.layout is torch.strided and not arg.is_nested and not arg.is_quantized
        for arg in args
        if isinstance(arg, torch.Tensor)
    )


@contextmanager
def _pushed(mode: _Mode) -> Iterator[None]:
    """Like `with mode`, without its process-wide flags, which are not safe across threads."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


class CpuBackend:
    device = torch.device("cpu")
    slows_steps = True

    def __init__(self) -> None:
        self._ledger = _Ledger()
        self._mode = _Mode()  # type: ignore[no-untyped-call]
        self._hooks = ExitStack()
        self._fixture_bytes: dict[str, int] = {}

    @contextmanager
    def tracking(self, holdings: Sequence[Holding]) -> Iterator[None]:
        # Restarts the collector's counts, so that earlier tests do not decide when it runs.
        gc.collect(1)
        self._ledger = _Ledger()
        self._fixture_bytes = self._count(holdings)
        del holdings
        self._install()
        try:
            yield
        finally:
            self._hooks.close()
            self._ledger.close()

    def _count(self, holdings: Sequence[Holding]) -> dict[str, int]:
        """What earlier tests added is left out, and so counts only if this test uses it."""
        sizes = {}
        for holding in holdings:
            before = self._ledger.live_bytes
            self._ledger.add(holding.blocks)
            if self._ledger.live_bytes > before:
                sizes[holding.name] = self._ledger.live_bytes - before
        return sizes

    def _install(self) -> None:
        start_thread = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

        def start_tracked_thread(thread: threading.Thread) -> None:
            with _pushed(_Mode()):  # type: ignore[no-untyped-call]
                start_thread(thread)

        self._hooks.enter_context(compiled.reporting_buffers(self._see_buffer))
        self._hooks.enter_context(patched(_Mode, "ledger", self._ledger))
        self._hooks.enter_context(
            patched(threading.Thread, "_bootstrap_inner", start_tracked_thread)
        )
        self._hooks.enter_context(self._mode)

    def _see_buffer(self, buffer: torch.Tensor) -> None:
        self._ledger.settle()
        self._ledger.see((buffer,))
        self._ledger.mark_peak()

    @contextmanager
    def pause(self) -> Iterator[None]:
        if _get_current_dispatch_mode() is not self._mode:  # The user's own mode lies on top.
            yield
            return
        self._hooks.close()
        try:
            yield
        finally:
            self._install()

    def peaks(self) -> Peaks:
        self._ledger.settle()
        return Peaks(self._ledger.peak_bytes)

    def reset_peaks(self) -> None:
        self._ledger.settle()
        self._ledger.peak_bytes = self._ledger.live_bytes

    def live_bytes(self) -> int:
        return self._ledger.live_bytes

    def describe(self, peaks: Peaks) -> Memory:
        unavailable = {
            "reserved": "a CPU has no caching allocator",
            "process": "there is no GPU process memory on a CPU",
        }
        incomplete = None
        if others := " and ".join(sorted(self._ledger.other_devices)):
            incomplete = f"the test has tensors on {others}, and only the CPU's were counted"
        if not peaks.peak_allocated_bytes:
            unavailable["allocated"] = incomplete or "no tensor was seen on the CPU"
        return Memory(
            peak_allocated_bytes=peaks.peak_allocated_bytes or None,
            source="cpu",
            unavailable=unavailable,
            incomplete=incomplete,
            fixture_bytes=self._fixture_bytes,
        )

    def counter(self) -> work.WorkCounter | None:
        return self._ledger.counter

    def overhead_s(self) -> float:
        return self._ledger.operators * _OPERATOR_COST_S

    def synchronize(self) -> None:
        """CPU operators return only when they are done."""

    def status(self) -> GpuStatus | None:
        return None
