"""Following every operator through a dispatch mode. This is the hot path."""

from __future__ import annotations

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from pytest_gpubudget.system.patching import in_new_threads, patched
from pytest_gpubudget.tracking import compiled, internals
from pytest_gpubudget.tracking.backlog import Backlog
from pytest_gpubudget.tracking.internals import (
    DisableTorchFunction,
    TorchDispatchMode,
    get_sequence_nr,
    set_eval_frame,
)
from pytest_gpubudget.tracking.ledger import Ledger, Line, Use
from pytest_gpubudget.tracking.modes import constructing_subclasses, following_parts, pushed
from pytest_gpubudget.tracking.operators import PLAIN, Known, Operator, are_ordinary
from pytest_gpubudget.tracking.origins import Origins
from pytest_gpubudget.tracking.steps import updates
from pytest_gpubudget.tracking.steps.lone import LoneStep
from pytest_gpubudget.tracking.timeline import Timeline
from pytest_gpubudget.tracking.work import WorkCounter, amounts_of

__tracebackhide__ = True

_GOT_A_NUMBER = re.compile(r"of type 'Tensor' for .* found type '(bool|int|float)'")
_JUST_TENSOR = (torch.Tensor,)
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}

#: An operator's result and its tensors, the seconds of its kernel, what is known of such calls,
#: what it has launched on a predicted GPU, and whether the code has left it beside that GPU.
Ran = tuple[Any, list[Use], float, Known | None, Any, bool]


class _Mode(TorchDispatchMode):
    """Hands operators to the current tracker. A thread may keep it for longer than a test lasts."""

    supports_higher_order_operators = True
    tracker: Tracker | None = None

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def _dispatch(mode: _Mode, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    compiler = set_eval_frame(None)  # As torch.compiler.disable does, at a tenth of the cost.
    try:
        if (tracker := _Mode.tracker) is None:
            return func(*args, **kwargs or {})
        try:
            return tracker.follow(func, types, args, kwargs or {})
        except RuntimeError as error:
            # A mode is handed a number for a tensor that was made of one, as in TorchScript.
            if not _GOT_A_NUMBER.search(str(error)):
                raise
        return tracker.follow(func, types, _with_tensors(func, args), kwargs or {})
    finally:
        if compiler is not None:
            set_eval_frame(compiler)


# In the body of the class, torch would wrap it in torch.compiler.disable.
_Mode.__torch_dispatch__ = _dispatch  # type: ignore[method-assign,assignment]


def _with_tensors(func: Any, args: Any) -> list[Any]:
    return [
        torch.tensor(arg, dtype=_NUMBERS[type(arg)], device="cpu")
        if type(arg) in _NUMBERS and isinstance(parameter.type, torch.TensorType)
        else arg
        for arg, parameter in zip(args, internals.schema_of(func).arguments, strict=False)
    ]


class Tracker(ABC):
    """Keeps the ledger, the counters and the timeline of one test. A subclass says what counts."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.backlog = Backlog()
        self.origins = Origins(self.ledger)
        self.work = WorkCounter(compiled.COMPILES_UNDER_MODE)
        self.timeline = Timeline(self.origins, self.backlog)
        self.operator_count = 0
        #: While a test's body is in its first step, which may be its only one.
        self.lone_step: LoneStep | None = None
        self.add_launch: Callable[[Any], None] = lambda _: None
        self.other_devices: set[str] = set()
        self.before_allocating: Callable[[], None] | None = None
        self.on_left_behind: Callable[[], None] = self.ledger.left_behind.clear
        #: By id, as an operator's own hash is slow.
        self._operators: dict[int, Operator] = {}
        self._mode = _Mode()  # type: ignore[no-untyped-call]

    @abstractmethod
    def learn(self, func: Any) -> Operator:
        """Called once for each operator."""

    @abstractmethod
    def run(
        self, operator: Operator, args: Any, kwargs: dict[str, Any], inputs: list[Use], phase: str
    ) -> Ran:
        """Runs one operator and accounts for its memory."""

    def run_view(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Half of all operators are views, which allocate nothing."""
        return self.run(operator, args, kwargs, self.ledger.look_at(args), self.origins.phase())[0]

    @abstractmethod
    def settle(self) -> None:
        """Brings the ledger up to date, with the storages that have died."""

    def looks_inside(self, types: Sequence[type]) -> bool:
        """Whether an operator on these kinds of tensor is followed through what they do for it."""
        return False

    def can_wait_for(self, inputs: list[Use]) -> bool:
        """Beside a GPU, reading a tensor of the host's is no sync."""
        return any(storage.counted_bytes >= 0 for _, storage in inputs)

    @contextmanager
    def following(self) -> Iterator[None]:
        internals.skip_code(_dispatch.__code__)
        with (
            self.origins.watching(),
            compiled.reporting_calls(self._see_compiled),
            self.ledger.garbage.watching(),
            constructing_subclasses(),
            patched(_Mode, "tracker", self),
            in_new_threads(lambda: pushed(_Mode())),  # type: ignore[no-untyped-call]
            self._mode,
        ):
            yield

    def _see_compiled(self, counter: str, amount: int, line: Line | None) -> None:
        if amount and self.work.readers:
            line = line or self.origins.site_of(sys._getframe(1)).line
            self.work.by_line[counter, line] += amount

    @property
    def is_innermost(self) -> bool:
        return internals.get_current_dispatch_mode() is self._mode

    def follow(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (operator := self._operators.get(id(func))) is None:
            operator = self._operators[id(func)] = self.learn(func)
        is_plain = not types or types == _JUST_TENSOR or all(kind in PLAIN for kind in types)
        if not is_plain and self.looks_inside(types):
            return NotImplemented  # The subclass goes first, and its own operators come here.
        if operator.parts and is_plain and are_ordinary(args):
            if operator.is_composite:
                return following_parts(self._mode, func, operator.parts, args, kwargs)
            with pushed(self._mode):
                return operator.parts(*args, **kwargs)
        self.operator_count += 1
        if self.before_allocating is not None:
            self.before_allocating()
        with DisableTorchFunction():  # Or each look at a tensor would pass the modes.
            if not operator.is_view:
                result = self._follow_work(operator, args, kwargs)
            else:
                line = self.origins.see_view(args[0]) if operator.is_partial_view else None
                result = self.run_view(operator, args, kwargs)
                if operator.label is None:
                    self.origins.see_detached(args)
                elif self.work.readers:
                    self.work.count(operator, line or self.origins.line_behind_backward())
        if self.ledger.left_behind:
            self.on_left_behind()
        return result

    def _follow_work(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        timeline, backlog = self.timeline, self.backlog
        # An operator that moves no data counts as time between the others.
        gap = timeline.gap() if timeline.readers and operator.reads_from is not None else None
        inputs, phase = self.ledger.look_at(args), self.origins.phase()
        # If the operator has a node, that has been made by now. Its kernel may make others.
        number = get_sequence_nr() - 1
        ran = self.run(operator, args, kwargs, inputs, phase)
        result, outputs, seconds, known, launch, is_hosts = ran
        site, category, phase, line = self.origins.see(
            operator.name, inputs, outputs, phase, number
        )
        if operator.writes and updates.WATCHED:
            updates.see_written(storage.key for _, storage in self.ledger.look_at(args[:1]))
        counts = self.lone_step is None or self.lone_step.includes(site, phase)
        if counts and operator.label is not None and self.work.readers:
            if known is None or (amounts := known.amounts) is None:
                plain = None if self.ledger.has_seen_unusual else inputs + outputs
                amounts = amounts_of(operator, args, result, plain)
                if amounts[2] and not self.can_wait_for(inputs):
                    amounts = *amounts[:2], 0
                if known is not None:
                    known.amounts = amounts
            self.work.count(operator, line or (None if operator.syncs else site.line), amounts)
            if is_hosts:
                self.work.count_on_host(line or site.line, amounts)
        if counts and launch is not None:
            self.add_launch((launch, line or site.line, site.module, phase))
        backlog.operators += 1
        if backlog.operators > backlog.limit:
            backlog.catch_up()
        if gap is not None:
            timeline.add((gap, operator, seconds, site, category, phase))
            timeline.resume()
        return result
