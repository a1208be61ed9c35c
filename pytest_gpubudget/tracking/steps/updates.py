"""Seeing the steps of training that has no optimizer of torch's: Keras, fastai, a loop by hand.

Such a loop comes back to one call of `backward`, and has changed a weight in between. That shows
only afterwards, so a step ends with a backward pass, and the first has two of them.
"""

import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from pytest_gpubudget.tracking import internals

__tracebackhide__ = True

#: The nodes of a graph that are searched for weights, and the calls of `backward` that are kept.
_NODES, _CALLS = 2000, 64
#: By the id of its storage, which outlives a weight's `.data`.
WATCHED: "weakref.WeakValueDictionary[int, _Weight]" = weakref.WeakValueDictionary()


class _Weight:
    """Tells whether it has changed, and does not keep it alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = weakref.ref(tensor)
        self._stamp = self._look(tensor)
        self.was_written = False

    def _look(self, tensor: Tensor) -> tuple[int, int]:
        key = id(tensor.untyped_storage())
        WATCHED[key] = self
        return internals.version_of(tensor), key

    def has_changed(self) -> bool:
        """Since it was last asked."""
        if (tensor := self.tensor()) is None:
            return False
        before, self._stamp = self._stamp, self._look(tensor)
        was_written, self.was_written = self.was_written, False
        return was_written or self._stamp != before


def see_written(keys: Iterable[int]) -> None:
    """A write through `.data` leaves a tensor's version as it is, so the tracker tells of it."""
    for key in keys:
        if (weight := WATCHED.get(key)) is not None:
            weight.was_written = True


class Loops:
    """Calls back when a backward pass has ended a pass of a loop, with a value for that loop."""

    def __init__(self, callback: Callable[[object], None]) -> None:
        self._callback: Callable[[object], None] | None = callback
        self._by_call: dict[int, _Loop] = {}

    def stop(self) -> None:
        self._callback = None
        self._by_call.clear()

    def watching(self) -> AbstractContextManager[None]:
        run = internals.find("engine_run_backward")

        def run_and_see(roots: Any, *args: Any, **kwargs: Any) -> Any:
            result = run(roots, *args, **kwargs)
            is_outermost = internals.current_graph_task_id() == -1
            if self._callback is not None and kwargs.get("accumulate_grad") and is_outermost:
                torch.compiler.disable(self._see)(roots, self._callback)
            return result

        return internals.replaced("engine_run_backward", run_and_see)

    def _see(self, roots: Iterable[Any], callback: Callable[[object], None]) -> None:
        stack = traceback.walk_stack(sys._getframe(1))
        call = hash(tuple((id(frame.f_code), line) for frame, line in stack))
        if call not in self._by_call and len(self._by_call) >= _CALLS:
            self._by_call.clear()
        loop = self._by_call.setdefault(call, _Loop())
        with internals.DisableTorchFunction():
            has_updated = loop.has_updated(roots)
        if has_updated:
            callback(loop)


class _Loop:
    """The weights that one call of `backward` derives for."""

    def __init__(self) -> None:
        self._weights: list[_Weight] = []

    def has_updated(self, roots: Iterable[Any]) -> bool:
        if changed := next(filter(_Weight.has_changed, self._weights), None):
            self._weights = [changed]
        elif not any(weight.tensor() is not None for weight in self._weights):
            self._weights = list(map(_Weight, _leaves(roots)))
        return changed is not None


def _leaves(roots: Iterable[Any]) -> Iterator[Tensor]:
    """The nearest first."""
    waiting = deque(getattr(root, "grad_fn", None) for root in roots)
    seen: set[object] = set()
    while waiting and len(seen) < _NODES:
        if (node := waiting.popleft()) is not None and node not in seen:
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
            if type(node) is internals.AccumulateGrad and internals.has_storage(node.variable):
                yield node.variable
