"""Telling what each tensor is for, and which module and line made it."""

import sys
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import Parameter, is_lazy

from pytest_gpubudget.model.details import Category
from pytest_gpubudget.tracking import internals, nodes
from pytest_gpubudget.tracking.frames import AUTHORS, line_behind
from pytest_gpubudget.tracking.internals import (
    AccumulateGrad,
    base_of,
    current_graph_task_id,
    get_sequence_nr,
)
from pytest_gpubudget.tracking.ledger import CallSite, Ledger, Line, Storage, Use
from pytest_gpubudget.tracking.steps.optimizers import around_each_step

#: Its locals are only its arguments, so reading them keeps nothing alive for longer. Module hooks
#: would do too, but they make torch.compile warn and compile again.
_MODULE_CALL = internals.wrapped_call_impl.__code__
_ENGINE = internals.engine_run_backward.__code__
_COPIES = ("_to_copy", "clone")
#: Forward operators whose site is kept for their backward ones, and the user's lines in a site.
_REMEMBERED, _DEPTH = 2**14, 4


class Origins:
    """Writes into the ledger what each new storage is for, and where it was made."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._names: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        #: By the number of an autograd node: where its forward operator was called.
        self._sites: dict[int, CallSite] = {}
        #: For nodes whose operators record nothing: an `autograd.Function`, or compiled code.
        self._functions: dict[int, CallSite] = {}
        self._latest = CallSite()
        #: Where an operator was captured, while a CUDA graph replays it.
        self.fixed: CallSite | None = None
        #: The graph task and the number of the node whose backward ran last.
        self._served = (-1, 0)
        self._in_optimizer = self._in_closure = False
        ledger.phase = self.phase

    def watching(self) -> AbstractContextManager[None]:
        return around_each_step(self._before_step, self._after_step)

    def phase(self) -> str:
        if current_graph_task_id() != -1:
            return "backward"
        # An optimizer's step may call the forward pass, as Lightning has it do.
        is_stepping = self._in_optimizer and not (self._in_closure or torch.is_grad_enabled())
        return "optimizer" if is_stepping else "forward"

    def see(
        self, name: str, inputs: list[Use], outputs: list[Use], phase: str, number: int
    ) -> tuple[CallSite, Category, str, Line | None]:
        """Where an operator was called, what for, in which phase, and backward's line."""
        records = False
        for tensor, storage in inputs:
            if storage.dtype is None:
                self._describe(tensor, storage)
            elif type(tensor) is Parameter:
                storage.category = "parameters"
        if torch.is_grad_enabled():  # In backward, it is a checkpoint that records a graph.
            for tensor, _ in inputs:
                records = records or tensor.requires_grad
        cause = node = None
        if phase == "backward":
            node, number = nodes.running()
            known = self._sites.get(number)
            if known is None or records:
                site = self._site_in_backward(node, number)
            elif (site := known).awaits_backward or number != self._served[1]:
                self._serve(number)
            cause = (known or site).line
        else:
            site = self._site_in_forward(records, number)
        self._latest = source = site
        if self._in_optimizer:
            self._in_closure = node is None and (records or self._in_closure)
            phase = self.phase()
        category: Category = "temporaries"
        if records:
            category = "activations"
        elif phase == "forward":
            category = _category(site, inputs)
            if category == "inputs" and name in _COPIES and inputs and inputs[0][1].site.stack:
                source = inputs[0][1].site  # A moved tensor is what its source was.
        is_accumulating = type(node) is AccumulateGrad
        for tensor, storage in outputs:
            if type(tensor) is Parameter:
                storage.category = "parameters"
            if storage.dtype is None:
                storage.category, storage.operator, storage.site = category, name, source
                storage.dtype = tensor.dtype
                storage.shape = _shape(tensor) if self._ledger.has_seen_unusual else tensor.shape
                if name == "cat":
                    sources = ((old.operator, old.site.stack) for _, old in inputs)
                    storage.is_extended = (name, site.stack) in sources
            if records and storage.category != "parameters":
                storage.site = site if storage.tensor is None else storage.site
                base = base_of(tensor)
                storage.tensor = weakref.ref(tensor if base is None else base)
            elif is_accumulating:
                storage.category = "gradients"
        return site, category, phase, cause

    def see_view(self, source: Tensor) -> Line | None:
        """Keeps the site of a view for its derivative. Returns its line, if it has a derivative."""
        if not (source.requires_grad and torch.is_grad_enabled()) or current_graph_task_id() != -1:
            return None
        return self._site_in_forward(True, get_sequence_nr() - 1).line

    def see_detached(self, args: Any) -> None:
        """A gradient that is kept is not copied, so no other operator tells of it."""
        if type(nodes.running()[0]) is AccumulateGrad:
            self._claim(args, "gradients")

    def see_unmade(self, storage: Storage) -> None:
        """One that no operator makes, as when it is loaded from a file, comes from this line."""
        if not storage.site.stack:
            storage.site = self.site_of(sys._getframe(1))

    def see_buffer(self, buffer: Tensor) -> None:
        """Compiled code has made it for a result."""
        category: Category = "activations" if self.phase() == "forward" else "temporaries"
        for _, storage in self._claim([buffer], category):
            self.see_unmade(storage)

    def _describe(self, tensor: Tensor, storage: Storage) -> None:
        """One that was made out of sight gets the shape of this first use."""
        if storage.dtype is None:
            storage.dtype, storage.shape = tensor.dtype, _shape(tensor)
        if type(tensor) is Parameter:
            storage.category = "parameters"

    def _site_in_forward(self, records: bool, number: int) -> CallSite:
        site = self.site_of(sys._getframe(4), of_operator=True)
        # One that makes no node, as `ones_like` for backward, leaves a function its own.
        sites = self._sites if records and number not in self._functions else self._functions
        if len(sites) >= _REMEMBERED:
            sites.clear()
        is_first = sites.setdefault(number, site) is site
        site.awaits_backward = records and is_first
        return site

    def _site_in_backward(self, node: Any, number: int) -> CallSite:
        site = self.site_of(sys._getframe(4), of_operator=True)
        if site.stack:
            return site
        cause = self._functions.get(number, self._latest) if node else self._latest
        return CallSite(site.module or cause.module, cause.stack, cause.line)

    def line_behind_backward(self) -> Line | None:
        """In backward: the user's line that caused the operator which is running."""
        if current_graph_task_id() == -1:
            return None
        return self._sites.get(nodes.running()[1], self._latest).line

    def _serve(self, number: int) -> None:
        """With the nodes since the one before, whose backward had no operator, as that of `add`."""
        task, (last_task, last) = current_graph_task_id(), self._served
        if task != last_task or number != last:
            self._served = task, number
            for each in range(number, last if task == last_task and last > number else number + 1):
                if (site := self._sites.get(each)) is not None:
                    site.awaits_backward = False

    def site_of(self, frame: FrameType | None, of_operator: bool = False) -> CallSite:
        """An operator's stack ends where backward began, as it does on a GPU's own thread."""
        if self.fixed is not None:
            return self.fixed
        modules: list[nn.Module] = []
        stack: tuple[Line, ...] = ()
        name = None
        while frame is not None:
            code = frame.f_code
            if (author := AUTHORS[code.co_filename]) is None:
                if code is _MODULE_CALL and name is None:
                    modules.append(frame.f_locals["self"])
                    name = self._name(modules[0])
                elif code is _ENGINE and of_operator:
                    break
            elif author == "pytest":
                break
            elif author == "inductor":
                stack += (line,) if (line := line_behind(frame)) else ()
            elif len(stack) < _DEPTH:
                stack += ((code.co_filename, frame.f_lineno),)
                if name is not None and len(stack) == _DEPTH:
                    break
            frame = frame.f_back
        if name is None and modules and of_operator:
            for root in reversed(modules):
                if self._name(root) is None:
                    self._register(root)
            name = self._name(modules[0])
        return CallSite(name, stack, stack[0] if stack else None)

    def _name(self, module: nn.Module) -> str | None:
        reference, name = self._names.get(id(module), (None, None))
        return name if reference is not None and reference() is module else None

    def _register(self, root: nn.Module) -> None:
        if len(self._names) >= _REMEMBERED:  # Modules that are made in each step.
            self._names = {key: pair for key, pair in self._names.items() if pair[0]() is not None}
        for name, module in root.named_modules(prefix=type(root).__name__):
            self._names[id(module)] = weakref.ref(module), name
            own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
            for _, storage in self._claim(own, "parameters"):
                storage.site = CallSite(name, storage.site.stack, storage.site.line)

    def _claim(self, values: Iterable[object], category: Category) -> list[Use]:
        for tensor, storage in (uses := self._ledger.look_at(values)):
            if storage.dtype is None:
                self._describe(tensor, storage)
            storage.category = category
        return uses

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._in_optimizer = True

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._in_optimizer = self._in_closure = False
        with internals.DisableTorchFunction():
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            self._claim(weights, "parameters")
            self._claim([weight.grad for weight in weights if weight.is_leaf], "gradients")
            states = (state for state in optimizer.state.values() if isinstance(state, dict))
            self._claim([value for state in states for value in state.values()], "optimizer state")


def _category(site: CallSite, inputs: list[Use]) -> Category:
    """Of the results of a forward operator that records no graph."""
    if site.module is not None:
        return "activations"
    categories = {storage.category for _, storage in inputs}
    if "activations" in categories:
        return "activations"
    return "inputs" if categories <= {"inputs"} else "temporaries"


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested or is_lazy(tensor) else tensor.shape
