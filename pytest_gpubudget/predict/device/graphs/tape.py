"""What is launched while a CUDA graph is captured, kept so that it can be run again.

A card runs nothing during a capture. Here it does run, for its shapes, and is then undone.
"""

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.predict import host
from pytest_gpubudget.predict.device.graphs.memory import Memory, Place
from pytest_gpubudget.predict.device.redirector import CALL, Redirector, cannot_stand_in
from pytest_gpubudget.predict.device.residence import TAGS
from pytest_gpubudget.predict.fake import lacks_data
from pytest_gpubudget.predict.tracer import Tracer
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import compiled, internals
from pytest_gpubudget.tracking.internals import TorchDispatchMode
from pytest_gpubudget.tracking.ledger import CallSite, Ledger
from pytest_gpubudget.tracking.modes import pushed, unseen
from pytest_gpubudget.tracking.operators import Operator, tensors_in
from pytest_gpubudget.tracking.origins import Origins
from pytest_gpubudget.tracking.steps import optimizers

__tracebackhide__ = True

#: The values of so small a tensor outlive it, as those of a number on the host do in a graph.
_CONSTANT_BYTES = 4096


@dataclass
class _Call:
    function: Callable[..., Any]
    #: With a `Place` for each tensor.
    args: Any
    kwargs: dict[str, Any]
    site: CallSite
    #: By their position among its results: those that are no argument's memory.
    results: dict[int, Place] = field(default_factory=dict)
    #: What no later call needs.
    spent: list[Memory] = field(default_factory=list)


class Tape:
    #: The one that is being recorded.
    current: "Tape | None" = None

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._last_use: dict[Memory, _Call] = {}
        self._constants: set[Memory] = set()
        #: The bytes that each storage had before the capture.
        self._before: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()
        self._origins = Origins(Ledger())
        self._captured_in = weakref.WeakSet(filter(None, [Tracer.at_work()]))

    @contextmanager
    def recording(self) -> Iterator[None]:
        def note_hooks(is_after: bool, optimizer: torch.optim.Optimizer) -> None:
            self.add(partial(optimizers.tell_again, weakref.ref(optimizer), is_after), (), {})

        try:
            with (
                patched(Tape, "current", self),
                compiled.reporting_kernels(
                    lambda run, args: self.add(partial(_fused, run), args, {})
                ),
                optimizers.around_each_step(partial(note_hooks, False), partial(note_hooks, True)),
                pushed(_Recording()),  # type: ignore[no-untyped-call]
            ):
                yield
        finally:
            with unseen():
                for storage, before in self._before.items():
                    now = _bytes_of(storage)[: len(before)]
                    if not torch.equal(now, before):  # A mapped file may be read-only.
                        now.copy_(before[: len(now)])
            self._before.clear()
            for memory, call in self._last_use.items():
                if memory not in self._constants:
                    call.spent.append(memory)

    def add(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> _Call:
        """A call that is about to be made, and that may write into any of its arguments."""
        tracer = Tracer.at_work()
        origins, frame = tracer.origins if tracer else self._origins, sys._getframe(1)
        site = origins.site_of(frame, of_operator=True)
        line = site.line or origins.line_behind_backward() or origins.site_of(frame).line
        call = _Call(function, (), {}, replace(site, line=line, stack=(line,) if line else ()))
        with unseen():
            call.args, values = _mapped(
                Tensor, partial(self._use, call), (args, [*kwargs.values()])
            )
        call.kwargs = dict(zip(kwargs, values, strict=True))
        self._calls.append(call)
        return call

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Records an operator."""
        operator, inputs = Operator(func), tensors_in((*args, *kwargs.values()))
        if operator.label is None or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func.namespace == "c10d":
            raise cannot_stand_in("a collective in a CUDA graph")
        if operator.syncs and Redirector.current and Redirector.current.has(*inputs):
            raise RuntimeError(f"{operator.label} waits for the card, which no CUDA graph can do")
        call = self.add(partial(_operator, func), args, kwargs)
        result = _operator(func, *args, **kwargs)
        with unseen():
            given = {Place.of(tensor).memory for tensor in inputs}  # `out=` may have grown.
            for position, tensor in enumerate(tensors_in((result,))):
                if Place.of(tensor).memory not in given:
                    call.results[position] = self._use(call, tensor, is_new=True)
            if operator.writes and "out" in call.kwargs:
                call.kwargs["out"] = _mapped(Tensor, Place.of, kwargs["out"])
        if not (call.results or operator.writes):  # Such as a view.
            call.function = _nothing
            call.args, call.kwargs = (), {}
        return result

    def _use(self, call: _Call, tensor: Tensor, is_new: bool = False) -> Place:
        place = Place.of(tensor)
        if (memory := place.memory) not in self._last_use:
            memory.graphs += 1
            if not (is_new or lacks_data(tensor)):
                storage = tensor.untyped_storage()
                self._before[storage] = before = _bytes_of(storage).clone()
                if len(before) <= _CONSTANT_BYTES and memory.substitute is None:
                    memory.substitute = before
                    self._constants.add(memory)
        self._last_use[memory] = call
        return place

    def replay(self) -> None:
        tracer = Tracer.at_work()
        if tracer is not None:
            if tracer not in self._captured_in:
                tracer.doubt("pools of CUDA graphs from before the test")
            alive = [each.original() for each in self._last_use]
            tracer.put((each, each.nbytes()) for each in alive if each and TAGS.has(each))
        with (
            tracer.replaying() if tracer else nullcontext(),
            internals.DisableTorchFunction(),
            internals.DisableAutocast(),
            torch.no_grad(),
        ):
            for call in self._calls:
                if call.function is not _nothing:
                    _repeat(call, tracer)
                for memory in call.spent:
                    if memory.graphs == 1:
                        memory.substitute = memory.layout = None


def _repeat(call: _Call, tracer: Tracer | None) -> None:
    with internals.DisableTorchDispatch():
        args, values = _mapped(Place, Place.read, (call.args, [*call.kwargs.values()]))
    kwargs = dict(zip(call.kwargs, values, strict=True))
    if tracer is None:
        result = call.function(*args, **kwargs)
    else:
        with patched(tracer.origins, "fixed", call.site), patched(CALL, "on_device", True):
            result = call.function(*args, **kwargs)
    results = tensors_in((result,))
    with internals.DisableTorchDispatch():
        for position, place in call.results.items():
            place.write(results[position])


class _Recording(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass goes first, and its own operators come here.
        if isinstance(func, internals.HigherOrderOperator):
            raise cannot_stand_in(f"{func.name()} in a CUDA graph")
        assert Tape.current is not None
        with internals.DisableTorchFunction():
            return Tape.current.run(func, args, kwargs or {})


def _operator(func: Any, *args: Any, **kwargs: Any) -> Any:
    kernel = func if internals.len_torch_dispatch_stack() else host.kernel_for(func)
    return kernel(*args, **kwargs)


def _fused(kernel: Callable[..., Any], *args: Any) -> None:
    if (tracer := Tracer.at_work()) is not None:
        tracer.launcher.fused(kernel, args)
    kernel(*args)


def _nothing() -> None:
    """Stands for a call that launches no kernel."""


def _mapped(kind: type, change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([_mapped(kind, change, each) for each in value])
    return value


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(storage)
