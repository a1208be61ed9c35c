"""Telling what each tensor is for, and which module and line made it."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from pytest_gpubudget import nodes
from pytest_gpubudget.census import Census, Line, Origin, Place
from pytest_gpubudget.details import Category
from pytest_gpubudget.frames import is_users
from pytest_gpubudget.measure.optimizers import around_each_step
from pytest_gpubudget.predict.operators import PLAIN, tensors_in
from pytest_gpubudget.storages import blocks_of

#: Its locals are only its arguments, so reading them keeps nothing alive for longer. Module hooks
#: would do too, but they make torch.compile warn and compile again.
_MODULE_CALL = nn.Module._wrapped_call_impl.__code__
_ENGINE = torch.autograd.graph._engine_run_backward.__code__
_TEST_RUNNER = os.path.join("_pytest", "python.py")
_COPIES = ("_to_copy", "clone")
_DETACH = torch.ops.aten.detach.default
#: Forward operators whose place is kept for their backward ones, and the user's lines in a place.
_REMEMBERED, _DEPTH = 2**14, 4


class Origins:
    def __init__(self, census: Census) -> None:
        self._census = census
        self._names: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        self._places: dict[int, Place] = {}
        #: For nodes whose operators record nothing: an `autograd.Function`, or compiled code.
        self._functions: dict[int, Place] = {}
        self._latest = Place()
        #: The graph task and the number of the node whose backward ran last.
        self._served = (-1, 0)
        self._in_optimizer = self._in_closure = False
        census.phase = self.phase

    def watching(self) -> AbstractContextManager[None]:
        return around_each_step(self._before_step, self._after_step)

    def phase(self) -> str:
        if torch._C._current_graph_task_id() != -1:
            return "backward"
        # An optimizer's step may call the forward pass, as Lightning has it do.
        is_stepping = self._in_optimizer and not (self._in_closure or torch.is_grad_enabled())
        return "optimizer" if is_stepping else "forward"

    def see(self, func: Any, args: Any, result: Any) -> tuple[Place, Category] | None:
        """Where an operator was called and what for; None for a view. Disable torch functions."""
        if getattr(func, "is_view", False) and not (func is _DETACH and self.phase() == "backward"):
            return None
        phase = self.phase()
        sources = self._origins(tensors_in(args))
        made = self._origins(tensors_in((result,)), describes=False)
        node = nodes.running() if phase == "backward" else None
        # In backward, it is a checkpoint that records a graph.
        records = torch.is_grad_enabled() and any(t.requires_grad for t, _ in sources)
        self._in_closure = self._in_optimizer and node is None and (records or self._in_closure)
        place = self._latest = self._place(node, records)
        category = "activations" if records else _category(phase, place, sources)
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in _COPIES and category == "inputs" and sources and sources[0][1].place.stack:
            source = sources[0][1].place  # A moved tensor is what its source was.
        else:
            source = place
        for tensor, origin in made:
            if origin.dtype is None:
                origin.category, origin.operator, origin.place = category, name, source
                origin.dtype, origin.shape = tensor.dtype, _shape(tensor)
                origin.is_extended = name == "cat" and any(
                    (old.operator, old.place.stack) == (name, place.stack) for _, old in sources
                )
            if records and origin.category != "parameters":
                origin.place = place if origin.tensor is None else origin.place
                origin.tensor = weakref.ref(tensor if tensor._base is None else tensor._base)
            elif type(node).__name__ == "AccumulateGrad":
                origin.category = "gradients"
        return place, category

    def _origins(
        self, tensors: Iterable[Tensor], describes: bool = True
    ) -> list[tuple[Tensor, Origin]]:
        """With `describes`, one that was made out of sight gets the shape of this first use."""
        found = []
        for tensor in tensors:
            for owner in owners_of(tensor):
                found.append((tensor, origin := self._census.origin(owner)))
                if describes and origin.dtype is None:
                    origin.dtype, origin.shape = tensor.dtype, _shape(tensor)
                if type(tensor) is nn.Parameter:
                    origin.category = "parameters"
        return found

    def _place(self, node: Any, records: bool) -> Place:
        if node is not None and not records and (known := self._places.get(node._sequence_nr())):
            self._serve(node._sequence_nr())
            return known
        place = self.place_of(sys._getframe(2), of_operator=True)
        if self.phase() == "backward":
            cause = self._functions.get(node._sequence_nr(), self._latest) if node else self._latest
            return place if place.stack else Place(place.module or cause.module, cause.stack)
        places = self._places if records else self._functions
        if len(places) >= _REMEMBERED:
            places.clear()
        # If the operator has a node, that has been made by now, with the number before this.
        is_first = places.setdefault(sequence_number() - 1, place) is place
        place.awaits_backward = records and is_first
        return place

    def line_behind_backward(self) -> Line | None:
        """In backward: the user's line that caused the operator which was seen last."""
        if (node := nodes.running()) is None:
            return self._latest.line if self.phase() == "backward" else None
        return self._places.get(node._sequence_nr(), self._latest).line

    def _serve(self, number: int) -> None:
        """With the nodes since the one before, whose backward had no operator, as that of `add`."""
        task, (last_task, last) = torch._C._current_graph_task_id(), self._served
        self._served = task, number
        for each in range(number, max(last, number + 1) if task == last_task else number + 1):
            if (place := self._places.get(each)) is not None:
                place.awaits_backward = False

    def place_of(self, frame: FrameType | None, of_operator: bool = False) -> Place:
        """An operator's stack ends where backward began, as it does on a GPU's own thread."""
        modules: list[nn.Module] = []
        stack: list[Line] = []
        name = None
        while (
            frame is not None and (whose := _whose((code := frame.f_code).co_filename)) != "pytest"
        ):
            if of_operator and code is _ENGINE:
                break
            if whose == "user" and len(stack) < _DEPTH:
                stack.append((code.co_filename, frame.f_lineno))
            elif name is None and code is _MODULE_CALL:
                modules.append(frame.f_locals["self"])
                name = self._name(modules[0])
            frame = frame.f_back
        if name is None and modules and of_operator:
            for root in reversed(modules):
                if self._name(root) is None:
                    self._register(root)
            name = self._name(modules[0])
        return Place(name, tuple(stack))

    def _name(self, module: nn.Module) -> str | None:
        reference, name = self._names.get(id(module), (None, None))
        return name if reference is not None and reference() is module else None

    def _register(self, root: nn.Module) -> None:
        if len(self._names) >= _REMEMBERED:  # Modules that are made in each step.
            self._names = {key: pair for key, pair in self._names.items() if pair[0]() is not None}
        for name, module in root.named_modules(prefix=type(root).__name__):
            self._names[id(module)] = weakref.ref(module), name
            own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
            for origin in self._claim(own, "parameters"):
                origin.place = Place(name, origin.place.stack)

    def _claim(self, tensors: Iterable[Tensor], category: Category) -> list[Origin]:
        origins = [origin for _, origin in self._origins(tensors)]
        for origin in origins:
            origin.category = category
        return origins

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._in_optimizer = True

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._in_optimizer = self._in_closure = False
        with torch._C.DisableTorchFunction():
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            self._claim(weights, "parameters")
            self._claim(tensors_in(w.grad for w in weights if w.is_leaf), "gradients")
            for state in optimizer.state.values():
                values = state.values() if isinstance(state, dict) else ()
                self._claim(tensors_in(values), "optimizer state")


@cache
def _whose(file: str) -> str:
    return "pytest" if file.endswith(_TEST_RUNNER) else "user" if is_users(file) else "library"


def _category(phase: str, place: Place, sources: list[tuple[Tensor, Origin]]) -> Category:
    if phase != "forward":
        return "temporaries"
    categories = {origin.category for _, origin in sources}
    if place.module is not None or "activations" in categories:
        return "activations"
    return "inputs" if categories <= {"inputs"} else "temporaries"


def sequence_number() -> int:
    """What this thread's next autograd node will be numbered."""
    return int(torch._C._autograd._get_sequence_nr())


def owners_of(tensor: Tensor) -> list[Any]:
    if type(tensor) in PLAIN:
        try:
            return [tensor.untyped_storage()]
        except (NotImplementedError, RuntimeError):  # It is sparse, or one of torch.func's.
            pass
    return [] if nn.parameter.is_lazy(tensor) else [block.owner for block in blocks_of(tensor)]


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(tensor.shape)
