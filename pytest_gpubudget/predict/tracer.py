"""Follows operators on the CPU, and requests the memory and the time of those on the card."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from pytest_gpubudget.model.cards import Card
from pytest_gpubudget.model.gpu_time import COMPILED
from pytest_gpubudget.predict import calls, fake, kernels, tuning
from pytest_gpubudget.predict.allocator import Owner
from pytest_gpubudget.predict.composites import layouts
from pytest_gpubudget.predict.composites.recipes import Composites
from pytest_gpubudget.predict.device.redirector import CALL, Redirector
from pytest_gpubudget.predict.device.residence import Owned, memory_of
from pytest_gpubudget.predict.fake import NoData
from pytest_gpubudget.predict.host import widening
from pytest_gpubudget.predict.kernels.plan import NO_PLAN
from pytest_gpubudget.predict.placement import Placement
from pytest_gpubudget.predict.requests import Request, Requests
from pytest_gpubudget.predict.time.launcher import Launcher
from pytest_gpubudget.predict.time.launches import Invocation, switch_of
from pytest_gpubudget.system import clock
from pytest_gpubudget.system.patching import patched
from pytest_gpubudget.tracking import internals
from pytest_gpubudget.tracking.ledger import Line, Storage, Use
from pytest_gpubudget.tracking.operators import (
    PLAIN,
    Known,
    Operator,
    by_name,
    tensors_in,
    works_in_place,
)
from pytest_gpubudget.tracking.tracker import Ran, Tracker

__tracebackhide__ = True

#: A DTensor's operators are those on its own part, and a nested tensor's those on its values.
_ALWAYS_OPENED = ("torch.distributed.", "torch.nested.")
_UNUSUAL = kernels.Plan(not_derived="sparse, nested and subclass tensors")


class _Stream(threading.local):
    number = 0

    def __init__(self) -> None:
        self.is_main = threading.current_thread() is threading.main_thread()


STREAM = _Stream()


class Tracer(Tracker):
    """Counts the storages that would be on the card, as blocks of its allocator."""

    follows_operators = True
    #: Of the test that is running, for code that asks the redirected device about its memory.
    current: Tracer | None = None

    def __init__(self, card: Card, holds_the_host: bool = False) -> None:
        super().__init__()
        self.card = card
        self.launcher = Launcher(card, self)
        self.add_launch, self._traffic = self.launcher.add, self.launcher.traffic
        self._traffic.is_on_a_side_stream = lambda: STREAM.number != 0
        self.requests = Requests(card, self.ledger)
        self._request = self.backlog.queue(self.requests.work_off)
        self._calls = calls.Calls()
        self.allocator = self.requests.allocator
        #: A result, and the input whose block it takes over if that is gone by then.
        self._undecided: tuple[Storage, Storage] | None = None
        self._lock = self.backlog.lock
        self.placement = placement = Placement(
            self.ledger, self.requests, self._lock, self._allocate, self.settle
        )
        placement.holds_the_host = holds_the_host
        self.has, self.was_given = placement.has, placement.was_given
        self.composites = Composites(card, placement.would_run_there)

    @staticmethod
    def at_work() -> Tracer | None:
        """None in a fixture, and in a step that is only timed."""
        residence = Redirector.current and Redirector.current.residence
        return residence if isinstance(residence, Tracer) else None

    def tune(self, settings: tuning.Tuning) -> None:
        self.backlog.catch_up()
        self.requests.tune(settings)

    def learn(self, func: Any) -> Operator:
        operator = Operator(func)
        operator.parts = self.composites.parts_of(func) or operator.parts
        kernel = widening(func, operator.kernel)
        operator.kernel = layouts.corrected(
            func, operator.name, kernel, self.placement.would_run_there
        )
        operator.rule = kernels.rule_for(func)
        operator.pricing, operator.switch = self.launcher.pricing(operator), switch_of(operator)
        operator.reads_options = calls.takes_options(operator)
        return operator

    def looks_inside(self, types: Sequence[type]) -> bool:
        """Those that wrap plain tensors, but for those that torch traces with."""
        wrappers = [kind for kind in types if hasattr(kind, "__tensor_flatten__")]
        if any(kind.__module__.startswith(_ALWAYS_OPENED) for kind in wrappers):
            return True
        if all(kind.__module__.startswith("torch._subclasses.") for kind in wrappers):
            return False
        return not fake.stands_in_for_compiled_code()  # Which would fuse what they do.

    def can_wait_for(self, inputs: list[Use]) -> bool:
        has_no_model = self.placement.assumes_the_model and self.placement.unmoved_model is None
        return has_no_model or super().can_wait_for(inputs)

    def doubt(self, what: str) -> None:
        self.requests.not_derived.add(what)

    def _see_compiled(self, counter: str, amount: int, line: Line | None) -> None:
        super()._see_compiled(counter, amount, line)
        self.launcher.doubt(COMPILED)
        if not self.work.sees_compiles:  # It runs eagerly, so none of Inductor's buffers tells.
            self.doubt(COMPILED)

    def put(self, memory: Iterable[Owned], is_inferred: bool = False) -> None:
        with self._lock:
            self.settle()
            self.placement.put(memory, is_inferred)
            self.backlog.catch_up()

    def _allocate(self, new: list[Request]) -> None:
        """For storages that come to the card by no operator of its own."""
        at = self.origins.phase(), STREAM.number, True
        self._request((Requests.carry_out, NO_PLAN, new, at))

    def receive(self, memory: Iterable[Owned]) -> None:
        """What no operator has made on the device comes there by a copy."""
        memory = list(memory)
        copied = [(owner, size) for owner, size in memory if not self.has(owner)]
        for owner, size in copied:
            self.origins.see_unmade(self.ledger.storage_of(owner, size, "cpu"))
            self.launcher.transfer("copy to the device", size)
        self.put(memory)

    def read_back(self, memory: Iterable[Owned]) -> None:
        for owner, size in memory:
            if self.has(owner):
                self.launcher.transfer("copy to the host", size)

    def empty_cache(self) -> None:
        self.settle()
        before = self.allocator.released
        self.allocator.empty_cache()
        self.launcher.flush(self.allocator.released - before)

    def reset_peaks(self) -> None:
        self.settle()
        self.requests.reset_peaks()

    def memory(self) -> list[Owned]:
        """All that the code has put on the device, in the order in which it came there."""
        self.settle()
        live = self.ledger.live
        counted = [each for each in list(self.ledger.storages.values()) if each.counted_bytes >= 0]
        counted.sort(key=lambda each: live.get(each.block, (0,))[0])
        found = [(storage(), storage.counted_bytes) for storage in counted]
        return [pair for pair in found if pair[0] is not None and self.was_given(pair[0])]

    def share_with_a_stream(self, tensor: Tensor) -> None:
        self.settle()
        for owner, _ in memory_of(tensor):
            if (storage := self.ledger.storages.get(id(owner))) and storage.block:
                storage.block.is_shared = True

    def settle(self) -> None:
        with self._lock:
            self._note_deaths()
            self.backlog.catch_up()

    def _note_deaths(self) -> None:
        if (undecided := self._undecided) is not None:
            self._undecided = None
            at = self.origins.phase(), STREAM.number, True
            self._request((Requests.decide, *undecided, undecided[1]() is None, at))
        self._request((Requests.free_all, self.ledger.take_freed()))

    @contextmanager
    def allocating_for(self, owner: Owner) -> Iterator[None]:
        self.settle()
        with patched(self.allocator, "owner", weakref.ref(owner)):
            yield
            self.settle()

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """The operators inside are those of a CUDA graph, which has their memory already."""

        def only_free(record: tuple[Any, ...]) -> None:
            if record[0] is Requests.free_all:
                request(record)

        self.settle()
        request = self._request
        with patched(self, "_request", only_free), self.launcher.replaying():
            yield
            self._undecided = None

    def release_workspaces(self) -> None:
        self.backlog.catch_up()
        self.requests.release_workspaces()

    def run(
        self, operator: Operator, args: Any, kwargs: dict[str, Any], inputs: list[Use], phase: str
    ) -> Ran:
        ledger, placement = self.ledger, self.placement
        if ledger.freed or self._undecided:
            self._note_deaths()
        if kwargs:
            inputs = inputs + ledger.look_at(kwargs.values())
        # As a rule, the code has put all of them on the card.
        is_usual = placement.has_own_weights and not placement.assumes_the_model
        on_device = is_given = is_usual and bool(inputs)
        for _, storage in inputs:
            if storage.counted_bytes != storage.size_bytes or storage.is_inferred:
                on_device = False
                break
        if not on_device or CALL.on_device is False:
            with self._lock:
                on_device, is_given = placement.place_inputs(operator, args, inputs)
        if operator.is_view:
            return operator.kernel(*args, **kwargs), inputs, 0.0, None, None, False
        began = clock.now()
        result = operator.kernel(*args, **kwargs)
        seconds = clock.now() - began
        results = (
            result if type(result) is not Tensor and isinstance(result, tuple | list) else (result,)
        )
        seen = ledger.seen
        outputs = ledger.look_at(results)
        new = []
        # A packed sequence's batch sizes stay on the host.
        for _, storage in outputs[:1] if operator.name == "_pack_padded_sequence" else outputs:
            if storage.device != "cpu":
                self.other_devices.update(filter(None, [storage.device]))
            elif on_device and storage.counted_bytes != storage.size_bytes:
                if storage.counted_bytes < 0:
                    if storage.number <= seen:
                        continue  # An input that is returned from the host stays there.
                    storage.is_inferred = not is_given
                storage.counted_bytes = storage.size_bytes
                new.append((storage, storage.size_bytes))
        price = operator.pricing
        if not on_device:
            known, price = Known(), price and self.launcher.crossing
            if placement.holds_the_host:
                placement.hold(s for _, s in outputs if s.number > seen or s.operator)
        else:
            plan = None
            if ledger.has_seen_unusual and (
                (has_unusual := _has_unusual((*args, *kwargs.values()))) or _has_unusual(results)
            ):
                known, price = Known(), price and self.launcher.launches.of_unusual
                plan = _UNUSUAL if has_unusual else None
            elif ledger.has_seen_unusual and any(is_lazy(tensor) for tensor, _ in inputs):
                known = Known()  # It has no shape yet.
            else:
                known = self._calls.find(operator, args, kwargs, inputs, outputs)
            plan = plan or known.plan or self._plan(operator, args, kwargs, results, known)
            if plan.sizes:
                new = _as_planned(plan, new, results, outputs)
            if operator.may_work_in_place and inputs and works_in_place(operator, inputs[0][0]):
                new = self._leave_undecided(new, inputs)
            self._request((Requests.carry_out, plan, new, (phase, STREAM.number, STREAM.is_main)))
        is_hosts = not (on_device and is_given)
        if price is None or not (self.work.readers or Launcher.debug_mode):
            return result, outputs, seconds, known, None, is_hosts
        if self._traffic.in_flight:
            self._traffic.need(inputs)
        if (launch := known.launch) is None or price is not self.launcher.by_shape:
            launch = price(Invocation(operator, args, kwargs, result, inputs, outputs, known))
        if Launcher.debug_mode:
            self.launcher.debug(launch)
        return result, outputs, seconds, known, launch, is_hosts

    def _plan(
        self, operator: Operator, args: Any, kwargs: Any, results: Any, known: Known
    ) -> kernels.Plan:
        rule = operator.rule
        plan = rule(by_name(operator.func, args, kwargs), results, self.card) if rule else NO_PLAN
        if rule is None or rule in kernels.STEADY:
            known.plan = plan
        return plan

    def _leave_undecided(self, new: list[Request], inputs: list[Use]) -> list[Request]:
        """The result takes the block of the first input, if that is gone by the next operator."""
        is_simple = len(new) == 1 and len(memory_of(inputs[0][0])) == 1
        if not is_simple or (source := inputs[0][1]).counted_bytes != new[0][0].counted_bytes:
            return new
        self._undecided = new[0][0], source
        return []

    def run_view(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._undecided is None and self.placement.has_own_weights:
            is_dense = type(source := args[0]) in PLAIN and internals.has_storage(source)
            storage = is_dense and self.ledger.storages.get(id(source.untyped_storage()))
            if storage and storage.counted_bytes >= 0:
                if NoData.current is None or internals.len_torch_dispatch_stack() != 1:
                    return operator.kernel(*args, **kwargs)
                with internals.DisableTorchDispatch():  # That mode would only hand a view on.
                    return operator.kernel(*args, **kwargs)
        return super().run_view(operator, args, kwargs)


def _as_planned(
    plan: kernels.Plan, new: list[Request], results: Any, outputs: list[Use]
) -> list[Request]:
    sizes = {id(t): n for i, n in plan.sizes.items() for t in tensors_in(results[i : i + 1])}
    by_storage = {storage.key: sizes[id(t)] for t, storage in outputs if id(t) in sizes}
    return [(storage, by_storage.get(storage.key, size)) for storage, size in new]


def _has_unusual(values: Iterable[Any]) -> bool:
    return any(
        type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        or tensor.layout is not torch.strided
        or tensor.is_nested
        for tensor in tensors_in(values)
    )
