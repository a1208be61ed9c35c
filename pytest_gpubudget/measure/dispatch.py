"""Seeing every operator, through a dispatch mode: what the two back ends on a CPU share."""

from __future__ import annotations

import gc
import re
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from pytest_gpubudget.census import Census, was_built
from pytest_gpubudget.measure import clock, compiled, kept, work
from pytest_gpubudget.measure.card_queue import is_capturing
from pytest_gpubudget.measure.origins import Origins
from pytest_gpubudget.measure.tensors import Holding
from pytest_gpubudget.measure.timeline import Timeline
from pytest_gpubudget.measure.timing import Stopwatch
from pytest_gpubudget.model import GpuStatus
from pytest_gpubudget.modes import pushed
from pytest_gpubudget.patching import in_new_threads, patched
from pytest_gpubudget.predict.operators import PLAIN, are_ordinary, in_parts, is_composite

__tracebackhide__ = True

#: By the operator's id, as its own hash is too slow. The entry keeps the id taken.
_WORK: dict[int, tuple[Any, work.Operator | None]] = {}
_GOT_A_NUMBER = re.compile(r"of type 'Tensor' for .* found type '(bool|int|float)'")
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


class _Mode(TorchDispatchMode):
    """Has no state of its own, as a thread that got it may outlive the test that started it."""

    supports_higher_order_operators = True
    backend: DispatchBackend | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            return self._follow(func, types, args, kwargs or {})
        except RuntimeError as error:
            # A mode is handed a number for a tensor that was made of one, as in TorchScript.
            if not _GOT_A_NUMBER.search(str(error)):
                raise
        return self._follow(func, types, _with_tensors(func, args), kwargs or {})

    def _follow(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        backend = _Mode.backend
        if backend is None:
            return func(*args, **kwargs)
        if types and backend.looks_inside(types):
            return NotImplemented  # The subclass goes first, and its own operators come here.
        parts = backend.parts_of(func)
        if parts is not None and all(kind in PLAIN for kind in types) and are_ordinary(args):
            with pushed(self):
                return parts(*args, **kwargs)
        backend.operators += 1
        if backend.before_allocating is not None:
            backend.before_allocating()
        _, operator = _WORK.get(id(func)) or _WORK.setdefault(id(func), (func, work.describe(func)))
        # An operator that moves no data counts as time between the others.
        is_timed = operator is not None and operator.reads_from is not None
        gap = backend.timeline.gap() if is_timed else None
        result = backend.run(func, args, kwargs)
        with torch._C.DisableTorchFunction():  # Or each look at a tensor would pass the modes.
            use = backend.origins.see(func, args, result)
            if operator is not None:
                backend.work.count(operator, args, result, backend.origins.line_behind_backward())
                if gap is not None:
                    timed = operator.name, backend.kernel_s, operator.syncs
                    backend.timeline.add(gap, timed, use)
        if backend.census.left_behind:
            backend.count_the_rest()
        return result


def _with_tensors(func: Any, args: Any) -> list[Any]:
    return [
        torch.tensor(arg, dtype=_NUMBERS[type(arg)], device="cpu")
        if type(arg) in _NUMBERS and isinstance(parameter.type, torch.TensorType)
        else arg
        for arg, parameter in zip(args, func._schema.arguments, strict=False)
    ]


class DispatchBackend(ABC):
    device = torch.device("cpu")
    slows_steps = True
    others = ()

    def __init__(self) -> None:
        self.operators = 0
        self.before_allocating: Callable[[], None] | None = None
        #: Of the latest operator, without what following it took.
        self.kernel_s = 0.0
        self._start_afresh()
        self._mode = _Mode()  # type: ignore[no-untyped-call]
        self._hooks = ExitStack()
        self._fixture_bytes: dict[str, int] = {}

    def _start_afresh(self) -> None:
        self.work = work.WorkCounter(compiled.COMPILES_UNDER_MODE)
        self.census = Census()
        self.origins = Origins(self.census)
        self.timeline = Timeline(self.origins)
        self._wholes: dict[int, list[list[weakref.ref[Any]]]] | None = None
        self._rest_bytes = 0

    def count_the_rest(self) -> None:
        """Of what the test has come upon: run alone, it would have built that whole."""
        found = self.census.left_behind
        with torch._C._DisableTorchDispatch():
            self._wholes = kept.wholes() if self._wholes is None else self._wholes
        owners = [
            each() for owner in found for whole in self._wholes.pop(id(owner), ()) for each in whole
        ]
        before = self.live_bytes()
        self._hold([o for o in owners if was_built(o) and self.census.known(o) is None])
        self._rest_bytes += max(0, self.live_bytes() - before)
        found.clear()

    @abstractmethod
    def _hold(self, storages: Sequence[Any]) -> None: ...

    @abstractmethod
    def live_bytes(self) -> int: ...

    def collected_bytes(self) -> int:
        return self.census.garbage.collected_bytes

    @abstractmethod
    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs one operator, and accounts for its memory."""

    @abstractmethod
    def _begin(self, holdings: Sequence[Holding]) -> dict[str, int]:
        """Starts afresh, with what the fixtures hold. Returns that, by fixture."""

    @abstractmethod
    def _end(self) -> None: ...

    @abstractmethod
    def _see_buffer(self, buffer: torch.Tensor) -> None:
        """Compiled code has allocated this."""

    @abstractmethod
    def _see_resized(self, storage: torch.UntypedStorage) -> None: ...

    def _watch_resizing(self) -> None:
        """FSDP frees and refills its gathered weights this way, which is no operator."""
        resize = torch.UntypedStorage.resize_

        def resize_and_see(storage: torch.UntypedStorage, size: int) -> Any:
            if self.before_allocating is not None:
                self.before_allocating()
            result = resize(storage, size)
            self._see_resized(storage)
            return result

        self._hooks.enter_context(patched(torch.UntypedStorage, "resize_", resize_and_see))

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        began = clock.now()
        result = func(*args, **kwargs)
        if self.device.type == "cuda" and not is_capturing(self.device):
            torch.cuda.synchronize(self.device)
        self.kernel_s = clock.now() - began
        return result

    def looks_inside(self, types: Sequence[type]) -> bool:
        """Whether an operator on these kinds of tensor is followed through what they do for it."""
        return False

    def parts_of(self, func: Any) -> Callable[..., Any] | None:
        """How to run an operator so that the operators it is made of are seen."""
        return partial(in_parts, func) if is_composite(func) else None

    @contextmanager
    def tracking(self, holdings: Sequence[Holding]) -> Iterator[None]:
        # Restarts the collector's counts, so that earlier tests do not decide when it runs.
        gc.collect(1)
        self._start_afresh()
        self._fixture_bytes = self._begin(holdings)
        self.census.left_behind.clear()
        del holdings
        try:
            self._install()
            yield
        finally:
            self._hooks.close()
            self._end()

    def _install(self) -> None:
        self._hooks.enter_context(compiled.reporting_buffers(self._see_buffer))
        self._hooks.enter_context(self.origins.watching())
        self._hooks.enter_context(self.census.garbage.watching())
        self._watch_resizing()
        self._hooks.enter_context(patched(_Mode, "backend", self))
        self._hooks.enter_context(in_new_threads(lambda: pushed(_Mode())))  # type: ignore[no-untyped-call]
        self._hooks.enter_context(self._mode)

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

    def counter(self) -> work.WorkCounter | None:
        return self.work

    def live_allocations(self) -> int | None:
        return len(self.census.live)

    def earlier_bytes(self) -> int:
        return 0

    @abstractmethod
    def synchronize(self) -> None: ...

    def stopwatch(self, with_reference: bool, block: int) -> Stopwatch:
        return Stopwatch(self.synchronize, with_reference)

    def status(self) -> GpuStatus | None:
        return None


def on_other_devices(kinds: set[str]) -> str | None:
    others = " and ".join(sorted(kinds))
    return f"the test has tensors on {others}, and only the CPU's were counted" if others else None
